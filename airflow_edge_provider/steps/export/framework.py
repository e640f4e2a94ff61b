"""Export from PyTorch or TensorFlow: try the framework's exporters until one result passes the check."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from airflow_edge_provider.accuracy.equivalence import default_tolerance, describe_equivalence
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.data.axes import hints_for
from airflow_edge_provider.data.images.recipe import Recipe, departure
from airflow_edge_provider.data.load import describe_data
from airflow_edge_provider.data.shapes import is_batch, show
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import EdgebenchError, InputError, RejectedError
from airflow_edge_provider.onnx_graph import canonical, graph, writing
from airflow_edge_provider.onnx_graph.metadata import HUB_ID
from airflow_edge_provider.onnx_graph.opsets import check_opset, with_opset
from airflow_edge_provider.records import Artifact, ModelFacts, TensorSpec
from airflow_edge_provider.records.details import Exported
from airflow_edge_provider.steps import artifacts
from airflow_edge_provider.steps.artifacts import take_libraries
from airflow_edge_provider.steps.export.audio import ENCODER_ONLY, own_audio, token_metadata
from airflow_edge_provider.steps.export.check import (
    Case,
    Checked,
    accepted,
    check_model,
    fixed_length_warning,
    resized_cases,
    with_random_floats,
)
from airflow_edge_provider.steps.export.exporters.exporter import Exporter
from airflow_edge_provider.steps.export.inputs import (
    Examples,
    Signature,
    choose_examples,
    own_recipe,
    stated_image_size,
)
from airflow_edge_provider.steps.export.options import DEFAULT_OPSET, ExportOptions
from airflow_edge_provider.steps.export.output_axes import name_output_axes
from airflow_edge_provider.steps.export.process import (
    ExporterClient,
    FrameworkError,
    exporter_process,
    search_path,
)
from airflow_edge_provider.steps.export.source import ModelSource
from airflow_edge_provider.steps.export.speed import compare_speed

log = logging.getLogger(__name__)


def export_framework(work: Workspace, step: ExportOptions, source: ModelSource) -> Artifact:
    check_opset(step.opset or DEFAULT_OPSET)
    recipe = own_recipe(work, source.place) if source.kind == "huggingface" else Recipe()
    if recipe.resize == "shortest" and not stated_image_size(step.shapes) and step.dynamic_axes is None:
        try:
            return _export_source(work, step, source, recipe, any_size=True)
        except (InputError, RejectedError) as error:
            log.info("Height and width must be fixed, since with dynamic ones: %s", error.cause)
    return _export_source(work, step, source, recipe, any_size=False)


def _export_source(
    work: Workspace, step: ExportOptions, source: ModelSource, recipe: Recipe, *, any_size: bool
) -> Artifact:
    """``recipe`` is a Hugging Face model's own, and ``any_size`` leaves its images' size dynamic."""
    here = nullcontext(ExporterClient(Exporter().call, None))  # a factory exists only in this process
    opened = here if source.kind == "factory" else exporter_process(step.python, work.folder())
    with worker_lock(), opened as exporter:
        log.info("Loading %s", source.label)
        model = _Model(work, exporter, step, source, recipe, any_size)
        examples = choose_examples(work, step, model.signature)
        versions = exporter.call("versions") | {"onnxruntime": onnxruntime.__version__}
        tools = versions | {"onnx here": onnx.__version__}
        libraries = take_libraries(work, step.custom_ops)
        tools |= {library.parts[0].name: library.sha256 for library in libraries}
        custom_ops = [work.path(library) for library in libraries]
        content = source.content_hash()
        cacheable = content and not step.compare_speed
        key = cache_key("export", 3, content, any_size, step.build(), examples.sha256, tools)
        if cacheable and (cached := artifacts.cached_artifact(work, key, model=source.name)):
            return cached
        path, facts, checked = _first_that_passes(work, step, model, examples, custom_ops)
        hints_for(facts, step.batch_axes)  # only now are the outputs' names known
        checked.details["source"] = {**checked.details["source"], "name": source.label, "sha256": content}
        checked.details["tools"] = versions
        if model.signature.tokenizer:
            checked.details["tokenizer"] = model.signature.tokenizer
        if examples.data:
            checked.details["data"] = describe_data(inputs=examples.data)
            checked.warnings += examples.data.warnings
        checked.warnings += [text for text in _departures(recipe, facts) if text not in checked.warnings]
        if model.about.get("part") == "encoder":
            checked.warnings.append(ENCODER_ONLY)
        if step.dynamic_axes is None and model.signature.specs is None:
            checked.warnings += fixed_length_warning(examples.feeds[0], facts.input_specs, model.run)
        if step.compare_speed:
            feed = examples.feeds[0]
            used = {spec.name: feed[spec.name] for spec in facts.input_specs}
            with model.explaining("failed while it was timed", "leave compare_speed out"):
                speed, warnings = compare_speed(
                    lambda seconds: model.time(feed, seconds), path, used, custom_ops
                )
            checked.details["speed"] = speed
            checked.warnings += warnings
    blob = work.add_file(path, "model.onnx", facts.companions)
    artifact = artifacts.add_artifact(
        work, blob, facts, model=source.name, format="onnx", build=step.build(), **vars(checked)
    )
    return artifacts.remember_artifact(work, key, artifact) if cacheable else artifact


def _departures(recipe: Recipe, facts: ModelFacts) -> Iterator[str]:
    for spec in facts.input_specs:
        match spec.shape:
            case [_, _, int(height), int(width)] if text := departure(recipe, (height, width)):
                yield text


class _Model:
    """The loaded source, addressed by the input and output names that the ONNX file will have."""

    def __init__(
        self,
        work: Workspace,
        exporter: ExporterClient,
        step: ExportOptions,
        source: ModelSource,
        recipe: Recipe,
        any_size: bool,
    ) -> None:
        self._exporter, self._step, self.label = exporter, step, source.label
        audio = own_audio(work, step, source.place) if source.kind == "huggingface" else None
        with self.explaining("cannot be loaded", "check that it loads under the interpreter that exports"):
            if source.kind == "factory":
                loaded = exporter.call("load_factory", factory=step.model_factory)
            elif source.kind == "function":
                loaded = exporter.call("load_function", name=step.model, search_path=search_path())
            elif source.kind == "huggingface":
                size = stated_image_size(step.shapes) or recipe.default_size
                loaded = exporter.call(
                    "load_huggingface", name=source.place, size=size, any_size=any_size, audio=audio
                )
            else:
                loaded = exporter.call("load_file", kind=source.kind, path=str(source.path))
        self.methods: list[str] = exporter.call("methods", opset=step.opset or DEFAULT_OPSET)
        self.about = {
            "framework": loaded["framework"],
            "version": loaded["version"],
            **loaded.get("about", {}),
        }
        self.metadata: dict[str, str] = loaded.get("metadata", {})
        if source.kind == "huggingface" and not source.path:  # so that a copy of the file knows it too
            self.metadata[HUB_ID] = source.label
        if audio:
            self.metadata |= token_metadata(work, source.place)
        specs = None if loaded["specs"] is None else [TensorSpec(**spec) for spec in loaded["specs"]]
        own = Signature(specs, loaded["example"], loaded["parameters"], loaded["frozen"])
        names = _chosen(own.names, step.input_names, "input") if own.names else []
        renamed = dict(zip(own.names, names, strict=True))
        self._own_names = dict(zip(names, own.names, strict=True))
        self.signature = Signature(
            specs and [spec.model_copy(update={"name": renamed[spec.name]}) for spec in specs],
            own.example and {renamed.get(name, name): array for name, array in own.example.items()},
            own.parameters,
            own.frozen,
            source.lasting_place if source.kind == "huggingface" else None,
        )

    @contextmanager
    def explaining(self, what: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except FrameworkError as error:
            raise InputError(f"{self.label} {what}: {error}", remedy) from error

    def run(self, feed: Feed) -> Feed:
        outputs = self._exporter.call("outputs", feed=self._own(feed))
        if not outputs:
            raise InputError(f"{self.label} returns no tensor", "return tensors, or a tuple or dict of them")
        names = _chosen([name for name, _ in outputs], self._step.output_names, "output")
        result: Feed = {}
        for name, (_, array) in zip(names, outputs, strict=True):
            while name in feed or name in result:  # ONNX has one namespace
                name += "_out"
            result[name] = array
        return result

    def export(
        self, method: str, path: Path, case: Case, layout: list[TensorSpec], opset: int
    ) -> dict[str, str]:
        axes = {
            spec.name: [size if isinstance(size, str) else None for size in spec.shape or ()]
            for spec in layout
        }
        arguments = {"feed": self._own(case.feed), "axes": axes, "outputs": list(case.expected)}
        return self._exporter.call("export", method=method, path=str(path), opset=opset, **arguments)

    def time(self, feed: Feed, seconds: float) -> list[float]:
        return self._exporter.call("time", feed=self._own(feed), seconds=seconds)

    def _own(self, feed: Feed) -> Feed:
        return {self._own_names.get(name, name): array for name, array in feed.items()}


def _chosen(own: list[str], wanted: list[str], side: str) -> list[str]:
    if wanted and len(wanted) != len(own):
        raise InputError(
            f"{side}_names has {len(wanted)} names, but the model has {len(own)} {side}s: {', '.join(own)}",
            f"name every {side}, in that order",
        )
    return wanted or own


def _cases(model: _Model, examples: Examples) -> list[Case]:
    cases = []
    for feed in examples.feeds:
        given = ", ".join(f"{name} {array.dtype} {show(array.shape)}" for name, array in feed.items())
        remedy = "give inputs that the model takes, with samples along the first axis, or state their shapes"
        with model.explaining(f"fails on its example input ({given})", remedy):
            cases.append(Case(feed, model.run(feed)))
    if examples.sha256 is None and (case := accepted(model.run, [with_random_floats(examples.feeds[0])])):
        floats = [array for array in case.expected.values() if array.dtype.kind == "f"]
        cases += [case] if all(np.isfinite(array).all() for array in floats) else []
    return cases


def _first_that_passes(
    work: Workspace, step: ExportOptions, model: _Model, examples: Examples, custom_ops: list[Path]
) -> tuple[Path, ModelFacts, Checked]:
    opset = step.opset or DEFAULT_OPSET
    cases = _cases(model, examples)
    methods = list(model.methods)
    failures: dict[str, EdgebenchError] = {}
    for layout in examples.layouts:
        resized, warnings = resized_cases(cases[0].feed, layout, model.run)
        has_fallback = layout is not examples.layouts[-1]
        if has_fallback and not any(_changes_batch(case, cases[0], layout) for case in resized):
            continue  # the source itself takes only one batch size
        if failures:
            first = next(iter(failures.values()))
            warnings.append(f"the batch size is fixed, since with a dynamic one {first.cause}")
        for method in list(methods):
            log.info("Exporting with %s at opset %d", method, opset)
            try:
                path, facts = _export(work, step, model, method, [*cases, *resized], layout, opset)
                tolerance = default_tolerance(facts.precision) if step.tolerance is None else step.tolerance
                names, verified = [spec.name for spec in facts.input_specs], bool(examples.sha256)
                accuracy = check_model(
                    path, names, [*cases, *resized], tolerance, verified=verified, custom_ops=custom_ops
                )
            except (InputError, RejectedError) as error:
                log.info("That did not pass: %s", error.cause)
                failures[method] = error
                if type(error) is RejectedError:  # wrong at the example's own size: fixing axes cannot help
                    methods.remove(method)
                continue
            if unused := [name for name in cases[0].feed if name not in names]:
                warnings.append(
                    f"no output depends on {', '.join(unused)}, so the ONNX model does not take it"
                )
            log.info("Checked: %s", describe_equivalence(accuracy))
            details: Exported = {
                "source": model.about | {"exporter": method},
                "tolerance": tolerance,
                "second_sizes": [case.shapes for case in resized],
            }
            return path, facts, Checked(accuracy, warnings, details)
    errors = list(failures.values())
    refusals = InputError("\n".join(dict.fromkeys(error.cause for error in errors)), errors[-1].remedy)
    # A wrong result says more than another exporter's refusal.
    raise next((error for error in errors if isinstance(error, RejectedError)), refusals)


def _changes_batch(case: Case, example: Case, layout: list[TensorSpec]) -> bool:
    return any(
        is_batch(spec, axis) and case.shapes[spec.name][axis] != size
        for spec in layout
        for axis, size in enumerate(example.shapes[spec.name])
    )


def _export(
    work: Workspace,
    step: ExportOptions,
    model: _Model,
    method: str,
    cases: list[Case],
    layout: list[TensorSpec],
    opset: int,
) -> tuple[Path, ModelFacts]:
    """The first case is the example."""
    case = cases[0]
    raw, path = work.folder() / "raw.onnx", work.folder() / "model.onnx"
    remedy = "try another opset, or replace the operation that is named"
    with model.explaining(f"cannot be exported at opset {opset} by {method}", remedy):
        renames = model.export(method, raw, case, layout, opset)
    proto = with_opset(writing.load_with_weights(raw), opset)
    shutil.rmtree(raw.parent)
    if renames:
        canonical.renumber(proto, renames)
    canonical.strip_traces(proto)
    canonical.name_axes(proto, layout)
    name_output_axes(proto, layout, cases)
    if model.metadata:
        onnx.helper.set_model_props(proto, model.metadata)
    writing.make_portable(proto)
    writing.save(proto, path, external_weights=step.external_weights)
    facts = graph.read_facts(path)
    if strange := [spec.name for spec in facts.input_specs if spec.name not in case.feed]:
        raise InputError(
            f"the exported graph wants inputs that the source does not have: {', '.join(strange)}",
            "export a model whose state is all in plain weights",
        )
    return path, facts
