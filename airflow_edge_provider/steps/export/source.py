"""What kind of model the user named for export, and what to call it."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from airflow_edge_provider.agent.blobs import blob_hash, file_hash
from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.data.options import is_hub_id
from airflow_edge_provider.engine.model_names import model_name
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import ID_PATTERN
from airflow_edge_provider.steps.export.options import ExportOptions
from airflow_edge_provider.store.registry import is_registered
from airflow_edge_provider.urls import is_url, without_secrets

MAX_SOURCE_BYTES = 32 * 2**30  # on disk, and unpacked

Kind = Literal["onnx", "tflite", "factory", "function", "pt2", "keras", "saved_model", "huggingface"]
_KINDS: dict[str, Kind] = {
    ".tflite": "tflite",
    ".pt2": "pt2",
    ".keras": "keras",
    ".h5": "keras",
    ".hdf5": "keras",
}
_PICKLES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".joblib")
_VERBS = ("build", "make", "create", "load", "get")
_PLAIN_NAMES = {*_VERBS, "", "model", "factory", "lambda", "main", "saved_model"}
_FUNCTION_REMEDY = (
    "write a function that builds the model and loads these weights; name it as package.module:function"
)


@dataclass(frozen=True)
class ModelSource:
    kind: Kind
    name: str  # the model's
    label: str  # what messages call it
    path: Path | None = None
    stored: bool = False  # a record, not a file

    @property
    def place(self) -> str:
        """A Hugging Face model's folder on this machine, or its id."""
        return str(self.path or self.label)

    @property
    def lasting_place(self) -> str:
        """Where a later step finds it, after a download is gone."""
        return self.label if is_url(self.label) else self.place

    def content_hash(self) -> str | None:
        """``None`` for code, which may build anything, and for a Hugging Face id."""
        if self.path is None:
            return None
        return blob_hash([(str(file.relative_to(self.path)), file_hash(file)) for file in _files(self.path)])


def identify(work: Workspace, step: ExportOptions) -> ModelSource:
    model, name = step.model, work.labels.name
    if model is None:
        factory = getattr(step.model_factory, "func", step.model_factory)  # through functools.partial
        own = getattr(factory, "__name__", type(factory).__name__)
        return ModelSource("factory", name or _code_name(own, "model"), "model_factory")
    if isinstance(model, dict) or model == "latest" or ID_PATTERN.fullmatch(model):
        return ModelSource("onnx", name or "", "the model", stored=True)
    label = without_secrets(model)
    suffix = (work.localize(model) if is_registered(model) else PurePosixPath(label)).suffix.lower()
    if suffix not in (".onnx", *_KINDS, *_PICKLES) and is_function(model):
        module, function = model.split(":")
        return ModelSource("function", name or _code_name(function, module.rpartition(".")[2]), label)
    if "/" in model and is_hub_id(model):
        return ModelSource("huggingface", name or model.rpartition("/")[2], label)
    name = name or model_name(label)
    if suffix == ".onnx":
        return ModelSource("onnx", name, label)

    path = work.localize(model)
    if path.name == "saved_model.pb":
        path, name = path.parent, work.labels.name or model_name(path.parent)
    kind = _folder_kind(path, label) if path.is_dir() else _file_kind(suffix, label)
    if kind == "onnx":
        return ModelSource("onnx", name, label)
    _check_size(path, label, archive=suffix in (".pt2", ".keras"))
    return ModelSource(kind, name, label, path)


def _folder_kind(path: Path, label: str) -> Kind:
    if (path / "saved_model.pb").is_file():
        return "saved_model"
    if (path / "config.json").is_file() and any(path.glob("*.safetensors")):
        return "huggingface"
    raise InputError(
        f"{label} is a folder without saved_model.pb",
        "name a SavedModel, a model file, or a function that loads it (package.module:function)",
    )


def _file_kind(suffix: str, label: str) -> Kind:
    """A file with an unknown suffix is tried as ONNX."""
    if suffix in _PICKLES:
        raise InputError(f"{label} is a pickle, and pickles are never loaded", _FUNCTION_REMEDY)
    if suffix == ".safetensors" or label.endswith(".weights.h5"):
        raise InputError(f"{label} holds weights, but no model", _FUNCTION_REMEDY)
    return _KINDS.get(suffix, "onnx")


def _code_name(function: str, fallback: str) -> str:
    """``build_resnet`` is ``resnet``; a plain ``build`` takes its module's name."""
    name = function.rpartition(".")[2].strip("<>_")
    verb, _, rest = name.partition("_")
    name = rest if verb in _VERBS else name
    return fallback if name in _PLAIN_NAMES else name


def _files(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def _check_size(path: Path, label: str, *, archive: bool) -> None:
    size = sum(file.stat().st_size for file in _files(path))
    if archive and size <= MAX_SOURCE_BYTES:
        try:
            with zipfile.ZipFile(path) as members:
                size = sum(member.file_size for member in members.infolist())
        except (zipfile.BadZipFile, OSError) as error:
            state = f"truncated, or not a {path.suffix} file" if size else "empty"
            raise InputError(f"{label} is {state}", "copy or save the model again") from error
    if size > MAX_SOURCE_BYTES:
        raise InputError(
            f"{label} unpacks to {size / 2**30:.0f} GiB; the limit is {MAX_SOURCE_BYTES / 2**30:g} GiB",
            "export a smaller model",
        )
