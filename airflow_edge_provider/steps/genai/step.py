"""Build a language model for ONNX Runtime GenAI on the worker, and check INT4 against FP32."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, ClassVar

from airflow_edge_provider.accuracy.gate import describe_accuracy
from airflow_edge_provider.engine.step import DeviceView, Step
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import InputError, RejectedError
from airflow_edge_provider.records import Artifact, Build
from airflow_edge_provider.records.damage import as_files
from airflow_edge_provider.records.details import GenaiBuilt
from airflow_edge_provider.runtimes.catalog import GENAI
from airflow_edge_provider.runtimes.genai.gate import answers, judge, limits_for
from airflow_edge_provider.steps import artifacts
from airflow_edge_provider.steps.commits import commit_of
from airflow_edge_provider.steps.genai import builder, check
from airflow_edge_provider.steps.genai.options import GenaiOptions
from airflow_edge_provider.steps.genai.source import FolderSource, HubSource, identify, text_model
from airflow_edge_provider.steps.genai.texts import BuildTexts, build_texts
from airflow_edge_provider.steps.measure.subjects import UNVERIFIED

_TUNING_VERSION = 1  # raise it when cached models must be rounded again


class GenaiStep(GenaiOptions, Step):
    """Build a language model for ONNX Runtime GenAI. An INT4 build is checked against FP32."""

    uses_device: ClassVar[bool] = False

    def plan(self, work: Workspace, device: DeviceView) -> Artifact:
        # Unusable text is refused now, not after the build.
        texts = build_texts(work, self)
        source = identify(work, self)
        if commit := commit_of(self.model):
            work.labels = work.labels.model_copy(update={"found_commit": commit})
        name = work.labels.name or source.name
        if source.is_ready():
            if self.builder_options:
                raise InputError(f"{self.model} is already built", "leave builder_options out")
            return self._take(work, source.fetch(), self.precision, model=name, details=self._origin(source))
        built = self._build(work, source, name, texts.calibration)
        return self._checked(work, built["int4"], built["fp32"], texts) if "int4" in built else built["fp32"]

    def _origin(self, source: FolderSource | HubSource) -> GenaiBuilt:
        return {"repository": self.model, "revision": source.revision} if source.revision else {}

    def _take(self, work: Workspace, folder: Path, precision: str | None, **fields: Any) -> Artifact:
        blob, facts = artifacts.take_file(work, str(folder))
        if precision not in (None, facts.precision):
            raise InputError(
                f"{self.model} holds an {facts.precision} model, but precision is {precision}",
                f"give the unquantized checkpoint; or for a ready folder, ask only for {facts.precision}",
            )
        return artifacts.add_artifact(work, blob, facts, format=GENAI.name, **fields)

    def _build(
        self, work: Workspace, source: FolderSource | HubSource, name: str, calibration: list[str]
    ) -> dict[str, Artifact]:
        """By precision. FP32 is always built: it is the parent of INT4, and its reference."""
        wanted: dict[str, dict[str, Any]] = {"fp32": {}}
        if self.precision != "fp32":
            wanted["int4"] = self.builder_options
        tools = dict(zip(("onnxruntime-genai", "onnxruntime"), check.runtime_versions(), strict=True))
        tools |= builder.tool_versions()
        inputs = [source.identity(work), self.trust_remote_code, tools]
        keys = {
            precision: cache_key("genai", 2, inputs, precision, wanted[precision]) for precision in wanted
        }
        if self.tunes:
            keys["int4"] = cache_key(keys["int4"], _TUNING_VERSION, calibration)
        folder = work.folder()
        if lacking := [
            precision for precision in wanted if not artifacts.recall_artifact(work, keys[precision])
        ]:
            options = {precision: wanted[precision] for precision in lacking}
            builder.build(text_model(source.fetch()), options, self.trust_remote_code, folder)
        built: dict[str, Artifact] = {}
        for precision, key in keys.items():
            recorded = {
                "precision": precision,
                "revision": source.revision,
                "builder_options": wanted[precision],
            }
            build: Build = {
                "step": "genai",
                "options": recorded | {"trust_remote_code": self.trust_remote_code},
            }
            fields: dict[str, Any] = {
                "model": name,
                "parents": [parent.id for parent in built.values()],
                "build": build,
                "accuracy": None,
                "coded_warnings": [],
            }
            if not (artifact := artifacts.cached_artifact(work, key, **fields)):
                if precision == "int4" and self.tunes:
                    (texts := folder / "calibration.json").write_text(json.dumps(calibration))
                    builder.tune(work.path(built["fp32"].files["model"]).parent, folder / precision, texts)
                details = {**self._origin(source), "tools": tools}
                artifact = self._take(work, folder / precision, precision, details=details, **fields)
            # Without the answers of an earlier check.
            artifact = work.keep(artifact.model_copy(update={"files": {"model": artifact.files["model"]}}))
            built[precision] = artifacts.remember_artifact(work, key, artifact)
        return built

    def _checked(self, work: Workspace, model: Artifact, reference: Artifact, texts: BuildTexts) -> Artifact:
        # A cached build may have been checked on other text.
        details = model.details.copy()
        details.pop("held_out", None)
        if texts.held_out:
            details["held_out"] = texts.held_out
        model = model.model_copy(update={"details": details})
        if not (validation := texts.validation):
            return work.keep(model.with_warnings([UNVERIFIED]))
        scores, expected = (
            check.scores_on_worker(work, built, validation.file) for built in (model, reference)
        )
        accuracy = judge(
            scores,
            expected,
            limits_for(model.precision, self.min_agreement, self.max_perplexity_rise),
            model.details["vocab_size"],
            verified=True,
        )
        if not accuracy.passed:
            remedy = "give more typical calibration text" if self.tunes else "leave algo_config out"
            raise RejectedError(
                f"{model.model} in INT4 does not match FP32: {'; '.join(accuracy.reasons)} "
                f"({describe_accuracy(accuracy)})",
                f"{remedy}, try block_size=16 in builder_options, use fp32, or ease the limit that it missed",
                files=as_files(answers(scores, expected)),
            )
        files = model.files | check.answers_file(work, answers(scores, expected))
        return work.keep(
            model.model_copy(update={"accuracy": accuracy, "files": files}).with_warnings(texts.warnings)
        )
