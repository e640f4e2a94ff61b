"""From what a user gives as ``model`` to an artifact record, and the build cache."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, cast

from pydantic import TypeAdapter

from airflow_edge_provider.engine.model_names import model_name
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import DamagedError, InputError, as_utf8
from airflow_edge_provider.records import ID_PATTERN, Artifact, Blob, Details, ModelFacts, parse_record
from airflow_edge_provider.records.details import Imported
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.steps.commits import commit_of
from airflow_edge_provider.steps.latest import latest_model
from airflow_edge_provider.store.registry import registered_name
from airflow_edge_provider.store.sources import download_beside
from airflow_edge_provider.urls import without_secrets


def resolve(
    work: Workspace,
    model: str | dict[str, Any],
    formats: Sequence[str] = (),
    *,
    for_comparison: bool = False,
) -> Artifact:
    """The artifact behind a record, a record id, ``latest``, a path or a URL.

    A ``for_comparison`` model is a baseline or a reference: its file does not become ``latest``.
    """
    formats = formats or list(catalog.formats())
    if isinstance(model, dict):
        artifact = parse_record(model)
        if not isinstance(artifact, Artifact):
            raise InputError(
                f"{artifact.id} is a record of the kind {artifact.kind!r}, not a model",
                "pass the output of an export, optimize, quantize or compile task",
            )
    elif ID_PATTERN.fullmatch(model):
        artifact = work.get(model, Artifact)
    elif model == "latest":
        if work.labels.check and not for_comparison:
            raise InputError(
                "a check does not move latest, so this would measure an earlier model and not the change",
                "give the model's path, or the id that the last command printed",
            )
        artifact = latest_model(work.store, formats)
    else:
        artifact = _import_file(work, model, for_comparison)
    if artifact.format not in formats:
        raise InputError(
            f"{artifact.model} is a {artifact.format} model; this step takes {' or '.join(formats)}",
            "pass the model that it was built from",
        )
    work.store.holds.add_record(artifact)
    return artifact


def take_file(work: Workspace, source: str, model_format: str | None = None) -> tuple[Blob, ModelFacts]:
    """Check a model file or folder, by path or URL, and add it to the workspace with its external weights."""
    path = catalog.main_file(work.localize(source))
    if path.is_dir() or path.stat().st_size == 0:
        state = "a folder" if path.is_dir() else "empty"
        raise InputError(f"{source} is {state}", "give the model file itself; export or copy it again")
    model_format = model_format or catalog.format_of(path.name)
    runtime = load_runtime(catalog.reader_of(model_format).name)
    if catalog.formats()[model_format].main_file:  # its facts depend on more than this one file
        facts = runtime.read_model(path)
        return work.add_file(path, path.name, facts.companions), facts
    # Parsing a large model costs more than hashing it, so the facts are remembered by content.
    key = cache_key("facts", 3, model_format, work.hash(path))
    if known := work.recall(key):
        facts = ModelFacts.model_validate(known)
    else:
        facts = runtime.read_model(path)
        work.remember(key, facts.to_dict())
    for name in facts.companions:
        download_beside(work.store.with_login(source), path, name, work.store.options_for(source))
    name = catalog.formats()[model_format].file_name
    return work.add_file(path, f"_{name}" if name in facts.companions else name, facts.companions), facts


def take_libraries(work: Workspace, sources: Sequence[str], option: str = "custom_ops") -> list[Blob]:
    """Add libraries of custom operators, by path or URL, to the workspace. A repeated one counts once."""
    libraries = {}
    for source in sources:
        path = work.localize(source)
        if path.is_dir() or path.stat().st_size == 0:
            raise InputError(
                f"{option}: {path.name} is {'a folder' if path.is_dir() else 'empty'}",
                "give the shared library itself, such as libmy_ops.so",
            )
        blob = work.add_file(path, path.name)
        libraries[blob.sha256] = blob
    return list(libraries.values())


def add_artifact(
    work: Workspace, blob: Blob, facts: ModelFacts, *, model: str, format: str, **fields: Any
) -> Artifact:
    """Record a model file. ``fields`` override its facts; ``details`` and ``files`` add to its own."""
    values = {
        "model": model,
        "format": format,
        "uri": work.uri(blob),
        "sha256": blob.sha256,
        "size_bytes": blob.size_bytes,
        "precision": facts.precision,
        "input_specs": facts.input_specs,
        "output_specs": facts.output_specs,
        **fields,
        "files": {"model": blob, **fields.get("files", {})},
        "details": _inherited(work, fields.get("parents", [])) | facts.details | fields.get("details", {}),
    }
    _details_type().validate_python(values["details"])
    return work.add(Artifact, **values)


@cache
def _details_type() -> TypeAdapter[Details]:
    """Details steer checks and rebuilds, so one of a wrong type must not reach the store."""
    return TypeAdapter(Details)


def _inherited(work: Workspace, parents: list[str]) -> Details:
    """Converters drop a file's metadata, but a build must read labels and text as its source does."""
    parent = work.find(parents[0]) if parents else None
    details = parent.details.items() if isinstance(parent, Artifact) else ()
    kept = ("class_names", "stated_task", "stated_head", "image_size", "keypoint_shape", "tokenizer")
    return cast(Details, {key: value for key, value in details if key in kept})


def cached_artifact(
    work: Workspace, key: str, source: Artifact | None = None, **fields: Any
) -> Artifact | None:
    """A new record of what ``remember_artifact`` kept under this key, if its files are still there."""
    if (earlier := recall_artifact(work, key)) is None:
        return None
    lineage = {"model": source.model, "parents": [source.id]} if source else {}
    update = {"cached": True, "uri": work.uri(earlier.files["model"]), **lineage, **fields}
    # The entry moves to the new record, so that gc never takes a build that is still in use.
    return remember_artifact(work, key, work.keep(earlier.model_copy(update=work.stamp("artifact") | update)))


def remember_artifact(work: Workspace, key: str, artifact: Artifact) -> Artifact:
    work.remember(key, {"artifact": artifact.id})
    return artifact


def recall_artifact(work: Workspace, key: str) -> Artifact | None:
    entry = work.recall(key)
    try:
        artifact = work.find(entry["artifact"]) if entry else None
    except (DamagedError, KeyError):  # the build is made again
        return None
    return artifact if isinstance(artifact, Artifact) and work.has(artifact.files["model"]) else None


def folder_name(source: str) -> str:
    """The name of a model that is a folder. Dots stay in it, as in ``Qwen2.5-0.5B``."""
    names = Path(as_utf8(without_secrets(source))).absolute().parts
    marks = [found.main_file for found in catalog.formats().values()]
    return registered_name(source) or next(name for name in reversed(names) if name not in marks)


def _import_file(work: Workspace, source: str, for_comparison: bool) -> Artifact:
    blob, facts = take_file(work, source)
    kind = catalog.format_of(blob.parts[0].name)
    name = folder_name(source) if catalog.formats()[kind].main_file else model_name(source)
    commit = commit_of(source)
    if not for_comparison:
        commit = work.labels.commit or commit or work.labels.found_commit
    # One record serves every later use of the file, but never across DAGs: they have different readers.
    key = cache_key("import", blob.sha256, kind, facts.to_dict(), name, work.labels.dag_id)
    key = cache_key(key, commit) if commit else key
    known = recall_artifact(work, key)
    if for_comparison and not known:  # a record of its own, so that a later use as the model makes the latest
        key = cache_key("only for comparison", key)
        known = recall_artifact(work, key)
    if known:
        return known
    details = Imported(only_for_comparison=True) if for_comparison else {}
    artifact = add_artifact(
        work, blob, facts, model=name, format=kind, name=None, tags={}, commit=commit, details=details
    )
    return remember_artifact(work, key, artifact)
