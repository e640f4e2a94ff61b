"""Export where the source is ONNX already: taken byte for byte, or converted to the opset asked for."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import Any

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
from airflow_edge_provider.records import Artifact, Blob, Build, ModelFacts, is_quantized
from airflow_edge_provider.records.details import Exported
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.runtimes.onnxruntime.session import run_batches
from airflow_edge_provider.steps import artifacts
from airflow_edge_provider.steps.artifacts import take_libraries
from airflow_edge_provider.steps.export.check import (
    DIFFERS_FROM_SOURCE,
    MAX_CHECK_RUNS,
    Case,
    Checked,
    check_model,
    resized_cases,
)
from airflow_edge_provider.steps.export.options import ExportOptions
from airflow_edge_provider.steps.export.source import ModelSource

log = logging.getLogger(__name__)

_FRAMEWORK_OPTIONS = ("input_names", "output_names", "compare_speed", "dynamic_axes")


def export_onnx(work: Workspace, step: ExportOptions, source: ModelSource) -> Artifact:
    _refuse_framework_options(step)
    parent, blob, facts = _take(work, step, source)
    names: dict[str, Any] = {
        "model": source.name or (parent.model if parent else ""),
        "parents": [parent.id] if parent else [],
    }
    data, no_data = _examples(work, step, facts)
    libraries = take_libraries(work, step.custom_ops)
    tools = [onnx.__version__, onnxruntime.__version__, *(library.sha256 for library in libraries)]
    # A file that arrives quantized is not a lossy build of ours, and cannot be verified against itself.
    came_quantized = is_quantized(facts.precision) and not (parent and parent.build)
    verified = _is_real(data) and not came_quantized and (parent is None or parent.verified)
    key = cache_key("export", 1, blob.sha256, step.build(), data and data.sha256, verified, tools)
    if cached := artifacts.cached_artifact(work, key, None, **names):
        return cached

    with worker_lock():
        path = work.path(blob)
        rewritten = _rewrite(path, work.folder() / "model.onnx", step, facts)
        if parent and not rewritten:
            return parent
        if rewritten and no_data:
            raise InputError(f"the converted model cannot be checked: {no_data.cause}", no_data.remedy)
        result, result_facts = (
            artifacts.take_file(work, str(rewritten), "onnx") if rewritten else (blob, facts)
        )
        checked = Checked()
        if data is not None:
            custom_ops = list(map(work.path, libraries))
            checked = _check(
                step, path, work.path(result), facts, data, verified, custom_ops, strict=bool(rewritten)
            )
            checked.warnings += data.warnings
    checked.details.update(_origin(source, blob, facts, data))
    details = {**_kept_from(parent), **result_facts.details, **checked.details}
    fields: dict[str, Any] = {
        **names,
        **vars(checked),
        "details": details,
        "build": Build() if came_quantized else step.build(),
    }
    return artifacts.remember_artifact(
        work, key, artifacts.add_artifact(work, result, result_facts, format="onnx", **fields)
    )


def _refuse_framework_options(step: ExportOptions) -> None:
    for option in _FRAMEWORK_OPTIONS:
        if getattr(step, option) != type(step).model_fields[option].default:
            raise InputError(
                f"{option} does not apply to a model that is ONNX already", f"leave {option} out"
            )


def _take(
    work: Workspace, step: ExportOptions, source: ModelSource
) -> tuple[Artifact | None, Blob, ModelFacts]:
    """With its record, if it has one."""
    assert step.model is not None
    if not source.stored:
        return None, *artifacts.take_file(work, str(step.model), "onnx")
    parent = artifacts.resolve(work, step.model, ["onnx"])
    return (
        parent,
        parent.files["model"],
        load_runtime("onnxruntime").read_model(work.path(parent.files["model"])),
    )


def _examples(
    work: Workspace, step: ExportOptions, facts: ModelFacts
) -> tuple[Dataset | None, InputError | None]:
    """The user's inputs or random ones; or else why there can be none."""
    specs, hints = facts.input_specs, hints_for(facts, step.batch_axes)
    check_shapes(specs, step.shapes)
    if step.inputs:
        return load_dataset(work, step.inputs, specs, options=step, shapes=step.shapes, hints=hints), None
    try:
        return random_dataset(specs, shapes=step.shapes, hints=hints), None
    except InputError as error:
        return None, error


def _is_real(data: Dataset | None) -> bool:
    return data is not None and not data.synthetic


def _origin(source: ModelSource, blob: Blob, facts: ModelFacts, data: Dataset | None) -> Exported:
    name = {} if source.stored else {"name": source.label}
    details = Exported(
        source={"framework": "onnx", "sha256": blob.sha256, "opset": facts.details["opset"], **name},
        tools={"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__},
    )
    if used := describe_data(inputs=data):
        details["data"] = used
    return details


def _kept_from(parent: Artifact | None) -> dict[str, object]:
    details = parent.details.items() if parent else ()
    return {key: value for key, value in details if key not in ("only_for_comparison", "data")}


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
            result,
            names,
            [*cases, *resized],
            tolerance,
            verified=verified,
            custom_ops=custom_ops,
            difference=DIFFERS_FROM_SOURCE if strict else "two runs on one input differ",
        )
    except EdgebenchError as error:
        if strict:
            raise
        return Checked(warnings=[f"not checked: {error.cause}"])
    log.info("Checked: %s", describe_equivalence(accuracy))
    second_sizes = [case.shapes for case in resized]
    return Checked(accuracy, warnings, {"tolerance": tolerance, "second_sizes": second_sizes})
