"""Constant folding, fusion and dead-node removal, checked against the source."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from airflow_edge_provider.agent.drivers.onnxruntime import optimize
from airflow_edge_provider.agent.drivers.onnxruntime.driver import SessionArgs, run_batches
from airflow_edge_provider.agent.drivers.onnxruntime.optimize import MODEL_FILE, OptimizeArgs
from airflow_edge_provider.data.axes import hints_for
from airflow_edge_provider.data.load import add_batches, describe_data, load_dataset
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.step import Data, DeviceView, ModelRef, Plan, SavedNotes, Step
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import InputError, RejectedError, agent_errors
from airflow_edge_provider.jobs import Item, JobResult
from airflow_edge_provider.options import InputShapes
from airflow_edge_provider.records import (
    AS_WRITTEN,
    Artifact,
    Blob,
    Build,
    DataUsed,
    DeviceInfo,
    Value,
    is_quantized,
)
from airflow_edge_provider.records.details import Optimized
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.runtimes.onnxruntime.runtime import optimized_for
from airflow_edge_provider.steps import artifacts
from airflow_edge_provider.steps.artifacts import take_libraries
from airflow_edge_provider.steps.builds import record_build
from airflow_edge_provider.steps.onnx_model import OnnxModelOptions, Tolerance, remedy_in_source

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed

log = logging.getLogger(__name__)


class _Notes(Value):
    source: Artifact
    key: str
    verified: bool
    warnings: list[str] = []
    device: DeviceInfo | None = None  # only at level all
    data: Annotated[dict[str, DataUsed], AS_WRITTEN] = {}


class OptimizeStep(OnnxModelOptions, Step):
    """Optimize an ONNX graph, and check every output against the source."""

    model: ModelRef = Field(
        description="An ONNX model: a task's output, a path or URL, a record id, or latest."
    )
    level: Literal["basic", "extended", "all"] = Field(
        "basic",
        description="basic gives standard ONNX, and extended a graph for ONNX Runtime on any CPU; both run "
        "on the worker. all runs on the device, and its result only on such a device.",
    )
    inputs: Data | None = Field(None, description="Samples for the check. Default: random data.")
    shapes: InputShapes = Field({}, description="Sizes for inputs with dynamic dimensions.")
    tolerance: Tolerance = None

    @property
    def works_in_plan(self) -> bool:
        return True

    def plan(self, work: Workspace, device: DeviceView) -> Plan | Artifact:
        from importlib.metadata import version

        import onnxruntime

        from airflow_edge_provider.data.synthetic import random_dataset

        source = artifacts.resolve(work, self.model, ["onnx"])
        if "tied_to" in source.details:
            raise InputError(
                f"{source.model} is fully optimized already", "pass the model that it was built from"
            )
        if source.precision == "fp16" and self.level != "all":
            raise InputError(
                f"{source.model} is float16, which the optimizer would turn into float32 for the CPU",
                "optimize the float32 model and convert it afterwards, or use level all on the device",
            )
        hints = hints_for(source, self.batch_axes)
        if self.inputs:
            data = load_dataset(
                work, self.inputs, source.input_specs, options=self, shapes=self.shapes, hints=hints
            )
        else:
            data = random_dataset(source.input_specs, shapes=self.shapes, hints=hints, samples=2)
        info = device.describe("onnxruntime") if self.level == "all" else None
        if info:
            load_runtime("onnxruntime").installed(info)
        tools = optimized_for(info) if info else [onnxruntime.__version__, version("onnx")]
        verified = source.verified and not data.synthetic
        libraries = take_libraries(work, self.custom_ops)
        options = self.build()["options"]
        if libraries:
            options["custom_ops"] = [blob.sha256 for blob in libraries]
        key = cache_key("optimize", 1, source.sha256, options, data.sha256, verified, tools)
        if cached := artifacts.cached_artifact(work, key, source, device=info):
            return cached

        from airflow_edge_provider.steps.export.check import MAX_CHECK_RUNS

        feeds = [data.example(), *data.batches()[1:MAX_CHECK_RUNS]]
        notes = _Notes(
            source=source,
            key=key,
            verified=verified,
            warnings=data.warnings,
            device=info,
            data=describe_data(inputs=data),
        )
        if info:
            return self._on_device(work, feeds, libraries, notes)
        with worker_lock(), agent_errors():
            return self._on_worker(work, feeds, libraries, notes)

    def read(self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult) -> Artifact:
        from airflow_edge_provider.agent.batches import Batches

        folder = result.require("optimize").folder
        pairs = zip(Batches(folder / "expected.npz"), Batches(folder / "actual.npz"), strict=True)
        return self._record(work, folder / MODEL_FILE, pairs, _Notes.model_validate(notes), [])

    def build(self) -> Build:
        return record_build("optimize", self, ["inputs"])

    def _on_device(self, work: Workspace, feeds: list[Feed], libraries: list[Blob], notes: _Notes) -> Plan:
        model, inputs = notes.source.files["model"], add_batches(work, feeds)
        pruned = _pruned(work, model)
        args: OptimizeArgs = {
            "runtime": "onnxruntime",
            "model": model.ref,
            "as_written": _runs_as_written(notes.source),
            "pruned": pruned.ref,
            "inputs": inputs.ref,
            "custom_ops": [blob.ref for blob in libraries],
            "level": self.level,
            "external_weights": len(model.parts) > 1,
        }
        item = Item(name="optimize", runner="drivers.onnxruntime.optimize:optimize", args=dict(args))
        files = [model, inputs, *libraries, *([] if pruned is model else [pruned])]
        return Plan(items=[item], files=files, notes=notes)

    def _on_worker(
        self, work: Workspace, feeds: list[Feed], libraries: list[Blob], notes: _Notes
    ) -> Artifact:
        from airflow_edge_provider.onnx_graph import graph, writing
        from airflow_edge_provider.steps.export.check import resized_cases

        log.info("Optimizing on the worker: level %s is the same for every device", self.level)
        source = notes.source
        path = work.path(source.files["model"])
        external = len(source.files["model"].parts) > 1
        raw, result = work.folder() / MODEL_FILE, work.folder() / MODEL_FILE
        custom_ops = [str(work.path(blob)) for blob in libraries]
        optimized: SessionArgs = {"model": str(result), "custom_ops": custom_ops}
        run_source = partial(
            run_batches, optimized | {"model": str(path), "as_written": _runs_as_written(source)}
        )
        pruned = work.path(_pruned(work, source.files["model"]))
        optimize.save_optimized(str(pruned), str(raw), self.level, external, custom_ops)
        model = writing.load_with_weights(raw)
        if self.level == "basic" and (
            added := graph.domains(model) - graph.domains(graph.load_graph(path)) - {"ai.onnx"}
        ):
            raise InputError(
                f"at level basic, ONNX Runtime put its own operators ({', '.join(sorted(added))}) "
                f"into {source.model}, which other runtimes lack",
                "use level extended if the model is for ONNX Runtime alone",
            )
        writing.make_portable(model)
        writing.save(model, result, external_weights=external)
        resized, warnings = resized_cases(feeds[0], source.input_specs, lambda feed: next(run_source([feed])))
        feeds = [*feeds, *(case.feed for case in resized)]
        pairs = zip(run_source(feeds), run_batches(optimized, feeds), strict=True)
        return self._record(work, result, pairs, notes, warnings)

    def _record(
        self,
        work: Workspace,
        path: Path,
        pairs: Iterable[tuple[Feed, Feed]],
        notes: _Notes,
        warnings: list[str],
    ) -> Artifact:
        import onnxruntime

        from airflow_edge_provider.accuracy import equivalence
        from airflow_edge_provider.onnx_graph.graph import read_facts

        source = notes.source
        tolerance = (
            equivalence.default_tolerance(source.precision) if self.tolerance is None else self.tolerance
        )
        accuracy = equivalence.check_equivalence(pairs, tolerance, verified=notes.verified)
        figures = equivalence.describe_equivalence(accuracy)
        if not accuracy.passed:
            if remedy := remedy_in_source(accuracy, source.details.get("random_operators", [])):
                raise RejectedError(
                    f"the optimized model cannot be checked: {'; '.join(accuracy.reasons)}", remedy
                )
            lower = "" if self.level == "basic" else "use a lower level; "
            raise RejectedError(
                f"the optimized model differs from its source: {'; '.join(accuracy.reasons)} ({figures})",
                f"{lower}raise tolerance if it is rounding; or use the model as it is",
            )
        facts = read_facts(path)
        before, after = source.details["nodes"], facts.details["nodes"]
        log.info("%d nodes before, %d after; %s", before, after, figures)
        used = notes.device.runtimes["onnxruntime"].version if notes.device else onnxruntime.__version__
        details = Optimized(
            level=self.level,
            nodes_before=before,
            nodes_after=after,
            tolerance=tolerance,
            tools={"onnxruntime": used},
        )
        if notes.data:
            details["data"] = notes.data
        if notes.device:
            details["tied_to"] = optimized_for(notes.device)
        artifact = artifacts.add_artifact(
            work,
            work.add_file(path, MODEL_FILE, facts.companions),
            facts,
            model=source.model,
            format="onnx",
            precision=source.precision,
            parents=[source.id],
            device=notes.device,
            accuracy=accuracy,
            warnings=notes.warnings + warnings,
            build=self.build(),
            details=details,
        )
        return artifacts.remember_artifact(work, notes.key, artifact)


def _pruned(work: Workspace, model: Blob) -> Blob:
    """Without dead nodes, which can keep the optimizer from fusing the nodes that they read from."""
    from airflow_edge_provider.onnx_graph import canonical, graph, writing

    if not canonical.prune(graph.load_graph(work.path(model)).graph):
        return model
    proto, path = writing.load_with_weights(work.path(model)), work.folder() / MODEL_FILE
    canonical.prune(proto.graph)
    writing.save(proto, path, external_weights=len(model.parts) > 1)
    return work.add_file(path, path.name, graph.read_facts(path).companions)


def _runs_as_written(source: Artifact) -> bool:
    """The source runs unoptimized, or a faulty fusion would be on both sides of the check.

    A quantized model is the exception: unfused, it is simulated in float and rounds differently by design.
    """
    return not is_quantized(source.precision)
