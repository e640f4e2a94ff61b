"""Documents of earlier releases read as today's, and no code depends on how a sentence is worded."""

import json
from pathlib import Path

import numpy as np
import pytest

from airflow_edge_provider.records import Code, parse_record
from airflow_edge_provider.records.migrate import migrated_record
from airflow_edge_provider.store.baselines import Promotion
from airflow_edge_provider.store.rows import summarize
from tests.accuracy import test_corpus as corpus
from tests.support import versions
from tests.support.cells import QUICK, night

TESTS = Path(__file__).parents[1]
ACTED_ON = {Code.NEAR_CHANCE, Code.UNVERIFIED}


def stored(kind):
    return [json.loads(path.read_text()) for path in sorted(TESTS.glob(f"**/records/**/{kind}-*.json"))]


def test_every_sentence_of_the_gate_gets_the_code_that_it_has_today():
    seen = set()
    logits, labels = corpus.sound_outputs()["logits"]
    blank, nan = ([{"y": np.full((8, 3), value, "f")}] for value in (0, np.nan))
    more = [
        ("chance", [corpus.batches(logits)] * 2, np.sort(labels)),
        ("blank", (blank, blank), None),
        ("no finite value", (nan, nan), None),
        ("missing", (corpus.batches(logits)[:1], blank), None),
    ]
    for name, runs, labels in [*corpus.cases(), *more]:
        today = corpus.compare_outputs(*runs, corpus.AccuracyOptions(), labels=labels)
        old = {
            key: value for key, value in today.to_dict().items() if not key.startswith(("coded_", "unsure"))
        }
        read = type(today).model_validate(
            migrated_record({"kind": "invocation", "accuracy": old})["accuracy"]
        )
        assert [reason.code for reason in read.coded_reasons] == [
            reason.code for reason in today.coded_reasons
        ], name
        assert (read.codes & ACTED_ON, read.unsure) == (today.codes & ACTED_ON, today.unsure), name
        assert (read.reasons, read.warnings) == (today.reasons, today.warnings)
        seen |= read.codes
    assert seen == set(Code) - {
        "labels",
        "no_gain",
        "unproven",
        "unverified",
        "unknown_task",
        "random_operators",
        "finding",
    }


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("unverified: this model's accuracy was never checked on real data", "unverified"),
        ("unverified_set.npz holds arrays, which reach the model without preprocess", "note"),
        ("left out of no better than chance.npz: 'y'", "note"),
        (
            "the model has an mAP of 0.001 on the labels, no better than chance, so the check is unverified",
            "near_chance",
        ),
    ],
)
def test_a_stored_warning_gets_its_code(text, code):
    record = parse_record(stored("profile")[0] | {"warnings": [text]})
    assert [(warning.code, warning.text) for warning in record.coded_warnings] == [(code, text)]
    assert parse_record(record.to_dict()) == record


@pytest.mark.parametrize("name", ["unverified_set.npz", "no better than chance.npz"])
def test_a_files_name_decides_nothing(store, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    np.savez(name, **np.load(versions.validation(tmp_path / "a.npz")))
    (cell,) = night(
        store, versions.classifier(tmp_path / "a.onnx", 0), validation=name, preprocess="yolo", **QUICK
    ).cells
    assert cell.verified and [found.kind for found in cell.findings if name in found.detail] == ["note"]


def test_a_stored_finding_is_about_its_class_or_limit():
    old = stored("night")[0]
    details = {
        "less_accurate": "the AP of 'cat' fell from 0.8 to 0",
        "budget": "size_mb is 3, over its budget of 2",
    }
    old["cells"][0]["findings"] = [
        {"kind": kind, "severity": "error", "detail": text} for kind, text in details.items()
    ]
    assert summarize(old)["cells"][0][-2] == ["less_accurate cat", "budget size_mb"]


def test_stored_promotions_say_whether_a_night_made_them():
    read = [Promotion.model_validate_json(path.read_text()) for path in TESTS.glob("**/baselines/*/*.json")]
    assert {(found.by_night, found.reason.split()[0]) for found in read} == {
        (True, "first"),
        (False, "promoted"),
        (False, "took"),
    }


@pytest.mark.parametrize(
    ("version", "more", "rebuilt"),
    [("8.5.2", {}, True), ("8.5.2", {"rewrites": []}, False), ("10.3.0", {}, False)],
)
def test_an_engine_that_an_old_parser_may_have_misread_is_built_again(version, more, rebuilt):
    old = stored("artifact")[0] | {"details": {"built_for": {"version": version}, **more}}
    assert bool(parse_record(old).details.get("needs_rebuild")) == rebuilt
