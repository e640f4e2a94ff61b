"""Export where the source is ONNX already: taken byte for byte, or converted to the opset asked for."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path

import onnx
import onnxruntime

from airflow_edge_provider.accuracy.equivalence import default_tolerance, describe_equivalence
from airflow_edge_provider.data.axes import hints_for
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.load import describe_data, load_dataset
from airflow_edge_provider.data.shapes import check_shapes
from airflow_edge_provider.data.synthetic import random_dataset
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.onnx_graph import graph, writing
from airflow_edge_provider.onnx_graph.opsets import with_opset
from airflow_edge_provider.records import Artifact, Build, Details, ModelFacts, is_quantized
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.runtimes.onnxruntime.session import run_batches
from airflow_edge_provider.steps import artifacts
from airflow_edge_provider.steps.custom_ops import take_libraries
from airflow_edge_provider.steps.export.check import MAX_CHECK_RUNS, Case, Checked, check_model, resized_cases
from airflow_edge_provider.steps.export.options import ExportOptions
from airflow_edge_provider.steps.export.source import ModelSource

log = logging.getLogger(__name__)

_FRAMEWORK_OPTIONS = ("input_names", "output_names", "compare_speed", "dynamic_axes")


def export_onnx(work: Workspace, step: ExportOptions, source: ModelSource) -> Artifact:
    for option in _FRAMEWORK_OPTIONS:
        if getattr(step, option) != type(step).model_fields[option].default:
            raise InputError(
                f"{option} does not apply to a model that is ONNX already", f"leave {option} out"
            )
    assert step.model is not None
    parent = None
    if source.stored:
        parent = artifacts.resolve(work, step.model, ["onnx"])
        blob = parent.files["model"]
        facts = load_runtime("onnxruntime").read_model(work.path(blob))
    else:
        blob, facts = artifacts.take_file(work, str(step.model), "onnx")
    name, parents = source.name or (parent.model if parent else ""), [parent.id] if parent else []
    specs, hints = facts.input_specs, hints_for(facts, step.batch_axes)
    check_shapes(specs, step.shapes)
    data = (
        load_dataset(work, step.inputs, specs, options=step, shapes=step.shapes, hints=hints)
        if step.inputs
        else None
    )
    try:
        data = data or random_dataset(specs, shapes=step.shapes, hints=hints)
    except InputError as error:
        no_data = error
    libraries = take_libraries(work, step.custom_ops)
    tools = [onnx.__version__, onnxruntime.__version__, *(library.sha256 for library in libraries)]
    verified = data is not None and not data.synthetic and (parent is None or parent.verified)
    verified &= not is_quantized(facts.precision) or bool(parent and parent.build)  # not against itself
    key = cache_key("export", 1, blob.sha256, step.build(), data and data.sha256, verified, tools)
    if cached := artifacts.cached_artifact(work, key, model=name, parents=parents):
        return cached

    with worker_lock():
        path = work.path(blob)
        rewritten = _rewrite(path, work.folder() / "model.onnx", step, facts)
        if parent and not rewritten:
            return parent
        result, result_facts = (
            artifacts.take_file(work, str(rewritten), "onnx") if rewritten else (blob, facts)
        )
        checked = Checked()
        if data is not None:
            custom_ops = [work.path(library) for library in libraries]
            checked = _check(
                step, path, work.path(result), facts, data, verified, custom_ops, strict=bool(rewritten)
            )
            checked.warnings += data.warnings
        elif rewritten:
            raise InputError(f"the converted model cannot be checked: {no_data.cause}", no_data.remedy)
    details = (parent.details if parent else Details()) | result_facts.details
    details.pop("yardstick", None)
    details["source"] = {"framework": "onnx", "sha256": blob.sha256, "opset": facts.details["opset"]}
    details.pop("data", None)
    details["tools"] = {"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__}
    if not source.stored:
        details["source"] = {**details["source"], "name": source.label}
    if used := describe_data(inputs=data):
        details["data"] = used
    checked.details = details | checked.details
    # A file that arrives quantized is not a lossy build of ours, so we do not call it unverified.
    build = Build() if is_quantized(facts.precision) and not (parent and parent.build) else step.build()
    artifact = artifacts.add_artifact(
        work, result, result_facts, model=name, format="onnx", parents=parents, build=build, **vars(checked)
    )
    return artifacts.remember_artifact(work, key, artifact)


def _rewrite(path: Path, target: Path, step: ExportOptions, facts: ModelFacts) -> Path | None:
    """``None`` where the file is what was asked for already."""
    split = step.external_weights and not facts.companions
    if step.opset is None and not split:
        return None
    if step.opset == facts.details["opset"] and not split:
        model = graph.load_graph(path)
        before = (model.ir_version, len(model.opset_import))
        writing.make_portable(model)
        if model.ir_version >= before[0] and len(model.opset_import) == before[1]:
            return None
    log.info("Rewriting the model, from opset %s", facts.details["opset"])
    model = writing.load_with_weights(path)
    if step.opset is not None:
        model = with_opset(model, step.opset)
    writing.make_portable(model)
    writing.save(model, target, external_weights=step.external_weights or bool(facts.companions))
    return target


def _check(
    step: ExportOptions,
    source: Path,
    result: Path,
    facts: ModelFacts,
    data: Dataset,
    verified: bool,
    custom_ops: list[Path],
    *,
    strict: bool,
) -> Checked:
    """An unchanged file that fails gets only a warning: it may use operators that only a device has."""
    run = partial(run_batches, source, custom_ops=custom_ops)
    tolerance = default_tolerance(facts.precision) if step.tolerance is None else step.tolerance
    feeds = [data.example(), *data.batches()[1:MAX_CHECK_RUNS]]
    try:
        cases = [Case(*pair) for pair in zip(feeds, run(feeds), strict=True)]
    except EdgebenchError as error:
        cause = f"the model does not run on {data.name} {error.cause}"
        if strict:
            raise InputError(f"{cause}; so its conversion cannot be checked", error.remedy) from error
        return Checked(warnings=[f"not checked: {cause}"])
    resized, warnings = resized_cases(feeds[0], facts.input_specs, lambda feed: next(run([feed])))
    names = [spec.name for spec in facts.input_specs]
    try:
        accuracy = check_model(
            result, names, [*cases, *resized], tolerance, verified=verified, custom_ops=custom_ops
        )
    except EdgebenchError as error:
        if strict:
            raise
        found = error.cause.replace("the ONNX model differs from its source", "two runs on one input differ")
        return Checked(warnings=[f"not checked: {found}"])
    log.info("Checked: %s", describe_equivalence(accuracy))
    second_sizes = [case.shapes for case in resized]
    return Checked(accuracy, warnings, {"tolerance": tolerance, "second_sizes": second_sizes})
