"""Quantize an ONNX model to INT8, and hand it on only if it keeps its accuracy."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from airflow_edge_provider.accuracy.gate import GATE_VERSION, name_of
from airflow_edge_provider.agent.drivers.onnxruntime.driver import is_ort_format
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.run import MODEL, OUTPUTS, REFERENCE, run_model
from airflow_edge_provider.data.files import locate
from airflow_edge_provider.data.functions import load_function
from airflow_edge_provider.data.load import add_batches, describe_data, known_by_bytes
from airflow_edge_provider.data.options import Use
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.step import DeviceView, Plan, SavedNotes, Step
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import InputError, RejectedError, agent_errors
from airflow_edge_provider.jobs import Item, JobResult
from airflow_edge_provider.records import (
    Accuracy,
    Artifact,
    Blob,
    DeviceInfo,
    Value,
    is_quantized,
)
from airflow_edge_provider.records.details import Quantized
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.runtimes.onnxruntime.session import run_batches, worker_version
from airflow_edge_provider.steps import artifacts
from airflow_edge_provider.steps.artifacts import take_libraries
from airflow_edge_provider.steps.quantize import placement
from airflow_edge_provider.steps.quantize.messages import no_gain, rejection, warnings_for
from airflow_edge_provider.steps.quantize.options import USES, QuantizeOptions

if TYPE_CHECKING:
    from airflow_edge_provider.accuracy.compare import GateResult
    from airflow_edge_provider.steps.held_out import Split

log = logging.getLogger(__name__)

MAX_MODEL_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes that are added
_METHOD_VERSION = 3  # raise it when cached models must be built again
_ITEM = "quantize"
_RUNTIME = "onnxruntime"
_TOOLS = ("onnxruntime", "onnx")
_SEARCH_DETAILS = ("recipe", "tried", "worst_layers", "worker_speedup", "search_s", "out_of_time")


class _Notes(Value):
    source: str  # a record id
    key: str
    data: str  # its hash
    details: Quantized
    device: DeviceInfo
    reused: bool  # the job only checks a cached model again


class QuantizeStep(QuantizeOptions, Step):
    """Quantize an ONNX model to INT8 or INT4, and check its accuracy."""

    @property
    def works_in_plan(self) -> bool:
        return True

    def plan(self, work: Workspace, device: DeviceView) -> Plan | Artifact:
        build = _Build(work, artifacts.resolve(work, self.model, ["onnx"]), self)
        return build.plan_job(device) if device.remote else build.on_worker(device)

    def read(
        self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult
    ) -> Plan | Artifact:
        saved = _Notes.model_validate(notes)
        return _Build(work, work.get(saved.source, Artifact), self).read_job(device, saved, result)


def quantize_on_worker(work: Workspace, source: Artifact, step: QuantizeOptions) -> Artifact:
    """Quantize in this process, for another step that needs an INT8 model as its input."""
    return _Build(work, source, step).on_worker(None)


@dataclass
class _Build:
    work: Workspace
    source: Artifact
    step: QuantizeOptions

    def __post_init__(self) -> None:
        _check_source(self.source)
        self.build = self.step.build()
        self._metric_name = self.step.metric and name_of(self.step.metric)
        if isinstance(self.step.metric, str):
            self.step = self.step.model_copy(update={"metric": load_function(self.step.metric)})

    def on_worker(self, device: DeviceView | None) -> Artifact:
        versions = [worker_version(name) for name in _TOOLS]
        key = self._key(versions)
        earlier = self._recall(key)
        if earlier and not self.step.runs_user_code:
            return self._reuse(key)

        from airflow_edge_provider.steps.quantize import trials, worker
        from airflow_edge_provider.steps.quantize.checkpoint import kept_checkpoint

        source, custom_ops = self._source_file(), [self.work.path(blob) for blob in self._libraries]
        data = self._data  # loaded before the lock is taken
        with worker_lock(), agent_errors():
            if earlier:
                folder, verified = self.work.folder(), data.verified
                validator = trials.Validator(
                    source, data.validation, self.step, folder, custom_ops, verified=verified
                )
                model, kind = self.work.path(earlier.files["model"]), earlier.details["recipe"]["kind"]
                accuracy = validator.check(partial(run_model, model, kind, custom_ops=custom_ops)).accuracy
                if reused := self._reuse_checked(key, earlier, accuracy):
                    return reused
            any_budget = None if self.step.runs_user_code else self._key(versions, time_budget_s=None)
            with kept_checkpoint(self.work, any_budget) as checkpoint:
                trial, details = worker.build(
                    self.step, source, data, self.work.folder(), custom_ops, checkpoint
                )
                path, check = trial.path, trial.check
        details |= {"recipe": trial.recipe.to_dict(), "int8_layers": trial.int8_layers}
        details["tools"] = dict(zip(_TOOLS, versions, strict=True))
        self._judge(key, check, details, "the worker", searched=self.step.searches)
        info = device.describe(_RUNTIME) if device else None
        return self._record(key, path, check.accuracy, details, info)

    def plan_job(self, device: DeviceView, *, anew: bool = False) -> Plan | Artifact:
        info = device.describe(_RUNTIME)
        installed = load_runtime(_RUNTIME).installed(info)
        if not installed.details.get("onnx"):
            raise InputError(
                f"{info.name} lacks the onnx package, which quantizing needs",
                "on the device: python3 -m pip install onnx; or quantize on local and run the result there",
            )
        # Kernels differ between processors, so the accuracy holds for this kind of device only.
        hardware = [info.hardware.get(name) for name in ("machine", "cpu")]
        key = self._key([info.name, hardware, installed.version, installed.details["onnx"]])
        earlier = None if anew else self._recall(key)
        if earlier and not self.step.runs_user_code:
            return self._reuse(key)

        self._check_labels()
        details = earlier.details if earlier else self._choose_recipe()
        calibrates = not earlier and Recipe.from_dict(details["recipe"]).calibrates
        files = {
            "model": self.source.files["model"],
            "built": earlier.files["model"] if earlier else None,
            "calibration": add_batches(self.work, self._data.calibration.batches()) if calibrates else None,
            "validation": add_batches(self.work, self._data.validation.batches()),
        }
        args = {name: blob and blob.ref for name, blob in files.items()}
        settings = {"recipe": details["recipe"], "custom_ops": [blob.ref for blob in self._libraries]}
        return Plan(
            items=[
                Item(name=_ITEM, runner="drivers.onnxruntime.quantize.run:quantize", args=args | settings)
            ],
            files=[blob for blob in files.values() if blob] + self._libraries,
            notes=_Notes(
                source=self.source.id,
                key=key,
                data=self._data.sha256,
                details=details,
                device=info,
                reused=bool(earlier),
            ),
        )

    def read_job(self, device: DeviceView, notes: _Notes, result: JobResult) -> Plan | Artifact:
        from airflow_edge_provider.accuracy.compare import check_outputs
        from airflow_edge_provider.agent.batches import Batches

        outcome, data = result.require(_ITEM), self._data
        if data.sha256 != notes.data:
            raise InputError(
                "the calibration or validation data changed while the job ran",
                "run the step again; a function must give the same data each time",
            )
        reference, outputs = (
            data.validation.trim(Batches(outcome.folder / name)) for name in (REFERENCE, OUTPUTS)
        )
        check = check_outputs(reference, outputs, self.step, data=data.validation, verified=data.verified)
        accuracy = check.accuracy
        key, details = notes.key, notes.details | cast(Quantized, outcome.value)
        if notes.reused:
            earlier = artifacts.recall_artifact(self.work, key)
            reused = earlier and self._reuse_checked(key, earlier, accuracy)
            return reused or self.plan_job(device, anew=True)
        self._judge(key, check, details, result.device, searched=False)
        return self._record(key, outcome.folder / MODEL, accuracy, details, notes.device)

    @cached_property
    def _data(self) -> Split:
        from airflow_edge_provider.steps.quantize.data import load_data

        return load_data(self.work, self.step, self.source)

    @cached_property
    def _libraries(self) -> list[Blob]:
        return take_libraries(self.work, self.step.custom_ops)

    def _source_file(self) -> Path:
        path = self.work.path(self.source.files["model"])
        if is_ort_format(path):
            raise InputError(
                f"{self.source.model} is in ONNX Runtime's .ort format, which cannot be quantized",
                "give the ONNX model that it was made from",
            )
        return path

    def _check_labels(self) -> None:
        """Refuse labels that do not fit now, because starting a job stores the model and the data."""
        from airflow_edge_provider.accuracy.compare import check_labels

        source, data = self._source_file(), self._data.validation
        if data.label_kind:
            outputs = run_batches(source, data.batches(), [self.work.path(blob) for blob in self._libraries])
            check_labels(data, next(data.trim(outputs)), self.step)

    @cached_property
    def _data_hashes(self) -> list[str | None]:
        return [self._hash(use) if getattr(self.step, use) else None for use in USES]

    def _hash(self, use: Use) -> str | None:
        """A file of arrays is known by its bytes, so that a cache hit needs no numpy."""
        found = locate(self.work, getattr(self.step, use))
        if isinstance(found, Path) and known_by_bytes(self.step, found):
            return self.work.hash(found)
        from airflow_edge_provider.steps.quantize.data import load_given

        data = load_given(self.work, self.step, self.source, use)
        return data.sha256 if data else None

    def _key(self, tools: Any, **replaced: object) -> str:
        options = self.build["options"] | {
            "calibration": None,
            "validation": None,
            "metric": self._metric_name,
            **replaced,
        }
        if self._libraries:
            options["custom_ops"] = [blob.sha256 for blob in self._libraries]
        if self.step.target == "qnn":
            tools = [tools, placement.compiler_version()]
        return cache_key(
            "quantize", _METHOD_VERSION, GATE_VERSION, self.source.sha256, self._data_hashes, options, tools
        )

    def _reuse_checked(self, key: str, earlier: Artifact, accuracy: Accuracy) -> Artifact | None:
        """The user's code is in no cache key, so it judges a cached model again."""
        if not _acceptable(accuracy):
            return None
        warnings = earlier.warned(*accuracy.coded_warnings).coded_warnings
        return self._reuse(key, accuracy=accuracy, coded_warnings=warnings)

    def _reuse(self, key: str, **fields: Any) -> Artifact:
        log.info("%s is unchanged; its quantized model comes from the cache", self.source.model)
        artifact = artifacts.cached_artifact(self.work, key, self.source, build=self.build, **fields)
        assert artifact
        return artifact

    def _choose_recipe(self) -> Quantized:
        """The search runs on the worker, once for any number of devices."""
        if not self.step.searches:
            return {"recipe": self.step.first_recipe().to_dict()}
        found = dict(self.on_worker(None).details)
        return cast(Quantized, {name: found[name] for name in _SEARCH_DETAILS if name in found})

    def _recall(self, key: str) -> Artifact | None:
        if entry := self.work.recall(cache_key("rejected", key)):
            log.info("%s is unchanged since it was rejected", self.source.model)
            raise RejectedError(entry["cause"], entry["remedy"], entry.get("files"))
        return artifacts.recall_artifact(self.work, key)

    def _judge(self, key: str, check: GateResult, details: Quantized, where: str, searched: bool) -> None:
        from airflow_edge_provider.records.damage import as_files

        if _acceptable(check.accuracy):
            return
        error = rejection(self.source, check.accuracy, details, where, searched)
        error.files = as_files(check.damage())
        # The rejection is cached, unless more time or a change in the user's code could give another answer.
        if not (self.step.runs_user_code or details.get("out_of_time")):
            entry = {"cause": error.cause, "remedy": error.remedy, "files": error.files}
            self.work.remember(cache_key("rejected", key), entry)
        raise error

    def _record(
        self, key: str, path: Path, accuracy: Accuracy, details: Quantized, device: DeviceInfo | None
    ) -> Artifact:
        runtime, data = load_runtime(_RUNTIME), self._data
        recipe = Recipe.from_dict(details["recipe"])
        calibrated = recipe.calibrates
        details = details | {"calibration_samples": len(data.calibration) if calibrated else 0}
        calibration = data.calibration if calibrated else None
        details["data"] = describe_data(calibration=calibration, validation=data.validation)
        warnings = list(data.warnings) + warnings_for(
            self.step, accuracy, details, calibrated and data.calibration.synthetic
        )
        size = path.stat().st_size / self.source.size_bytes
        warnings += no_gain(recipe.precision, details.get("worker_speedup"), size)
        if self.step.target == "qnn":
            libraries = [self.work.path(blob) for blob in self._libraries]
            details["placement"], about_placement = placement.place(path, self.work.folder(), libraries)
            warnings += about_placement
        if data.held_out:
            details["held_out"] = data.held_out
        artifact = artifacts.add_artifact(
            self.work,
            self.work.add_file(path, MODEL),
            runtime.read_model(path),
            model=self.source.model,
            format="onnx",
            parents=[self.source.id],
            device=device,
            accuracy=accuracy,
            warnings=warnings,
            build=self.build,
            details=details,
        )
        return artifacts.remember_artifact(self.work, key, artifact)


def _acceptable(accuracy: Accuracy) -> bool:
    return accuracy.passed or not accuracy.verified


def _check_source(source: Artifact) -> None:
    if is_quantized(source.precision):
        raise InputError(f"{source.model} is already quantized", "give the FP32 model that it was made from")
    if source.precision == "fp16":
        raise InputError(
            f"{source.model} is a float16 model; ONNX Runtime would quantize it to a file that does not load",
            "export the model in float32 and quantize that",
        )
    if source.size_bytes > MAX_MODEL_BYTES:
        raise InputError(
            f"{source.model} has {source.size_bytes / 2**30:.2f} GiB; quantizing takes up to "
            f"{MAX_MODEL_BYTES / 2**30:.2f} GiB",
            "split the model, or quantize it with a tool made for large models",
        )
