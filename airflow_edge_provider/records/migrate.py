"""The one place that knows what earlier releases stored. Other code sees today's records only.

A migration adds what is missing as a document is read. It changes no stored value, and rewrites no file.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from airflow_edge_provider.errors import as_utf8
from airflow_edge_provider.records.base import Code

Document = Mapping[str, Any]

# Up to 0.1, reasons and warnings were only sentences. The first pattern that is found gives the code.
_REASONS = {
    r"^there was nothing to compare": Code.NOTHING_COMPARED,
    r"holds no finite value, even in the reference$": Code.NO_FINITE_VALUE,
    r"NaN or infinite$": Code.NOT_FINITE,
    r"min_agreement|^agreement on the next token": Code.AGREEMENT,
    r"max_accuracy_drop [\d.e-]+$|^(its )?perplexity ": Code.SCORE,
    r"min_cosine|max_relative_error|, and tolerance |differs in \d+ of": Code.VALUES,
    r"": Code.INCOMPARABLE,
}
_WARNINGS = {
    r"^the (reference itself|model) has .* on the labels, no better than chance": Code.NEAR_CHANCE,
    r"^unverified: |^this [^:]* never checked on real data$": Code.UNVERIFIED,
    r"draws random values, so two runs differ; export the model": Code.RANDOM_OPERATORS,
    r"": Code.NOTE,
}
# What a finding was about stood only in its sentence.
_SUBJECTS = {"less_accurate": r"^the \w+ of ['\"](.*)['\"] fell from", "budget": r"^(\w+) (?:is|has) "}
# Airflow names a run for its type and its time, unless the user names it.
_TIME_IN_RUN_ID = re.compile(r"[a-z_]+__(\d{4}-\d\d-\d\dT[\d:.]+[+-]\d\d:\d\d)")
_TRUSTED_TENSORRT = 10


def migrated_record(stored: Document) -> Document:
    """A damaged document is left for the schema to refuse."""
    if "coded_warnings" in stored:
        return stored
    try:
        return _record(stored)
    except (AttributeError, KeyError, TypeError, ValueError):
        return stored


def _record(stored: Document) -> Document:
    record = {**stored, "coded_warnings": _coded(stored.get("warnings", []), _WARNINGS)}
    if record.get("accuracy"):
        record["accuracy"] = _accuracy(record["accuracy"])
    if (contrast := record.get("comparison")) and contrast.get("accuracy"):
        record["comparison"] = {**contrast, "accuracy": _accuracy(contrast["accuracy"])}
    if record["kind"] == "artifact":
        record["details"] = _details(record.get("details", {}))
    if record["kind"] == "night":
        record["cells"] = [_cell(cell, record["cells"]) for cell in record["cells"]]
        if named := _TIME_IN_RUN_ID.match(record.get("run_id") or ""):
            record.setdefault("run_after", named[1].replace("+00:00", "Z"))
    return record


def _coded(sentences: list[str], codes: Mapping[str, Code]) -> list[dict[str, str]]:
    return [
        {
            "code": next(code.value for pattern, code in codes.items() if re.search(pattern, text)),
            "text": text,
        }
        for text in sentences
    ]


def _accuracy(stored: Document) -> Document:
    return {
        "agreement": stored.get("top1_agreement"),
        **stored,
        "unsure": (stored.get("inferred") or "").startswith("unsure"),
        "coded_reasons": _coded(stored.get("reasons", []), _REASONS),
        "coded_warnings": _coded(stored.get("warnings", []), _WARNINGS),
    }


def _details(stored: Document) -> Document:
    details = dict(stored)
    if stored.get("yardstick"):
        details["only_for_comparison"] = True
    # An old parser may have misread a graph that was neither rewritten for it nor checked afterwards.
    if (target := stored.get("built_for")) and not {"rewrites", "checked_by"} & stored.keys():
        details["needs_rebuild"] = int(target["version"].partition(".")[0]) < _TRUSTED_TENSORRT
    return details


def _cell(stored: Document, cells: list[Document]) -> Document:
    cell = {"agreement": stored.get("top1_agreement"), **stored}
    cell["findings"] = list(map(_finding, stored.get("findings", [])))
    if stored.get("loss"):
        cell["loss"] = _loss(stored["loss"])
    if "promote_id" not in stored:  # a cell that ran the changed source names it
        sources = (
            other.get("artifact_id")
            for other in cells
            if other["model"] == stored["model"]
            and other.get("sha256") == stored.get("source_sha256") != other.get("baseline_sha256")
        )
        cell["promote_id"] = next(sources, None)
    return cell


def _finding(stored: Document) -> Document:
    pattern = _SUBJECTS.get(stored["kind"])
    named = re.search(pattern, stored["detail"]) if pattern else None
    return {"about": named[1] if named else None, **stored}


def _loss(stored: Document) -> Document:
    falls = stored.get("accuracy", {})
    renamed = {"agreement": falls["top1_agreement"]} if "top1_agreement" in falls else {}
    return {**stored, "accuracy": renamed | falls}


def migrated_promotion(stored: Document) -> Document:
    by_night = str(stored.get("reason")).startswith("first good artifact")
    return {"by_night": by_night, **stored, "loss": _loss(stored.get("loss", {}))}


def migrated_tags(stored: Mapping[str, str | None]) -> dict[str, str | None]:
    """Some were stored with bytes that are not UTF-8."""
    return {as_utf8(key): value and as_utf8(value) for key, value in stored.items()}


def old_mlflow_queue(experiment: str, dag_id: str | None) -> str:
    """The key in the store's cache under which 0.1 listed the ``nights`` that MLflow had missed."""
    return hashlib.sha256(json.dumps(["mlflow-pending", experiment, dag_id]).encode()).hexdigest()
