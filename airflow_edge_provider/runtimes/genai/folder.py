"""A GenAI model folder: what its ``genai_config.json`` says, and which files belong to it."""

from __future__ import annotations

import json
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveInt

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import ModelFacts
from airflow_edge_provider.records.details import GenaiFolder
from airflow_edge_provider.validation import validated

_REBUILD = "copy the whole folder again, or build it: edgebench compile genai"
_OTHER_PARTS = ("encoder", "vision", "speech", "embedding")


class _SessionOptions(BaseModel):
    provider_options: list[dict[str, object]] = []
    custom_ops_library: str | None = None


class _Decoder(BaseModel):
    filename: str
    session_options: _SessionOptions = _SessionOptions()


class _Model(BaseModel):
    model_config = ConfigDict(extra="allow")

    decoder: _Decoder
    context_length: PositiveInt
    vocab_size: PositiveInt


class _Config(BaseModel):
    model: _Model


def own_files(folder: Path) -> list[str]:
    """The names of the files that lie directly in the folder, but for hidden ones."""
    return sorted(path.name for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))


def read_folder(config_file: Path) -> ModelFacts:
    from airflow_edge_provider.onnx_graph.graph import facts_of, load_graph

    folder, model = config_file.parent, _read_config(config_file)
    files = set(own_files(folder)) - {config_file.name}
    for name in (model.decoder.filename, "tokenizer_config.json"):
        if name not in files:
            raise InputError(f"the GenAI folder {folder.name} has no {name}", _REBUILD)
    graph = folder / model.decoder.filename
    facts = facts_of(load_graph(graph), graph)
    for name in facts.companions:
        if not (folder / name).is_file():
            raise InputError(f"the GenAI folder {folder.name} lacks its weights, {name}", _REBUILD)
    providers = [name for entry in model.decoder.session_options.provider_options for name in entry]
    details: GenaiFolder = {
        "context_length": model.context_length,
        "vocab_size": model.vocab_size,
        "target": providers[0].lower() if providers else "cpu",
    }
    return ModelFacts(
        precision=facts.precision,
        input_specs=[],
        output_specs=[],
        companions=sorted({*files, *facts.companions}),
        details=details,
    )


def _read_config(path: Path) -> _Model:
    try:
        values = json.loads(path.read_text("utf-8"))
    except ValueError as error:
        raise InputError(f"{path.name} is not JSON: {error}", _REBUILD) from None
    model = validated(_Config, values, f"{path.name} does not describe a text model", _REBUILD).model
    if parts := [part for part in _OTHER_PARTS if part in (model.model_extra or {})]:
        raise InputError(
            f"{path.parent.name} has a separate {parts[0]} model", "give a model that is only a text decoder"
        )
    if library := model.decoder.session_options.custom_ops_library:
        raise InputError(
            f"{path.name} would run the code in {library}", "give a model without custom_ops_library"
        )
    return model
