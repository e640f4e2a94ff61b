"""The ready files that a fleet file names: those that other tools made."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePosixPath

from airflow_edge_provider.errors import nearest
from airflow_edge_provider.fleet.document import Document
from airflow_edge_provider.fleet.options import Option, anchored
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.urls import without_secrets


def format_named(source: str) -> str | None:
    """``None`` where the name does not tell, as for a template or a function."""
    suffix = PurePosixPath(without_secrets(source)).suffix.lower()
    return next((name for name, found in catalog.formats().items() if suffix in found.suffixes), None)


def ready_files(source: Option, models: Sequence[str], document: Document) -> dict[str, str]:
    """A variant's ``source``, by model. ``models`` are those of its device."""
    files = source.value
    by_model = f"write source: {{{models[0]}: FILE}}, with a file for each model that has one"
    if isinstance(files, str):
        if len(models) > 1:
            raise document.error(source.where, f"the device runs {len(models)} models", by_model)
        files = {models[0]: files}
    if not (files and isinstance(files, dict)):
        raise document.error(source.where, "it is neither a file nor a mapping", by_model)
    for model, file in files.items():
        where = (*source.where, model) if files is source.value else source.where
        if model not in models:
            raise document.error(where, f"the device runs no model {model!r}", nearest(model, models))
        if not (file and isinstance(file, str)) or format_named(file) not in (None, *catalog.READY_FORMATS):
            raise document.error(where, "it is not an ONNX or TFLite file", "give the file's path or URL")
    return {model: anchored(str(file), document.path.parent) for model, file in files.items()}
