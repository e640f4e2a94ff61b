"""Loads a model and works on it by request. It only exports and runs: the judging is the caller's."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import pkgutil
import random
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np

from .source import Audio, Feed, Source, SourceError, need, summary

_TOOLS = ("torch", "onnxscript", "tensorflow", "tensorflow-cpu", "keras", "tf2onnx", "onnx")


class Reply(TypedDict, total=False):
    value: Any
    problem: dict[str, str]  # as SourceError.problem
    traceback: str


class Exporter:
    _source: Source

    def call(self, method: str, arguments: Mapping[str, object]) -> Reply:
        """A method of this class, or of the loaded ``Source``."""
        try:
            return {"value": getattr(self if hasattr(self, method) else self._source, method)(**arguments)}
        except SourceError as error:
            return {"problem": error.problem}
        except Exception as error:  # noqa: BLE001 - the user's code and the frameworks raise anything
            problem = {"kind": "failed", "cause": summary(error), "remedy": ""}
            return {"problem": problem, "traceback": traceback.format_exc()}

    def versions(self) -> dict[str, str]:
        found = {}
        for name in _TOOLS:
            with suppress(importlib.metadata.PackageNotFoundError):
                found[name] = importlib.metadata.version(name)
        return found

    def load_file(self, kind: str, path: str) -> dict[str, object]:
        if kind == "pt2":
            # As a file object, since PyTorch wants a path to end in .pt2.
            with open(path, "rb") as file:
                return self._take(need("torch", "torch").export.load(file))
        tensorflow = need("tensorflow", "tensorflow")
        if kind == "keras":
            return self._take(tensorflow.keras.models.load_model(path, compile=False))
        return self._take(tensorflow.saved_model.load(path))

    def load_huggingface(
        self, name: str, size: Sequence[int] | None, any_size: bool, audio: Audio | None
    ) -> dict[str, object]:
        need("torch", "torch")
        from .huggingface_source import HuggingFaceSource

        self._source = source = HuggingFaceSource(name, size, any_size, audio)
        return self._described() | {"about": source.about, "metadata": source.metadata}

    def load_function(self, name: str, search_path: list[str]) -> dict[str, object]:
        sys.path += [folder for folder in search_path if folder not in sys.path]
        # A function may import its framework only when it is called, which is too late to seed it.
        if importlib.util.find_spec("torch") and not importlib.util.find_spec("tensorflow"):
            importlib.import_module("torch")
        _seed()
        try:
            factory = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            missing = getattr(error, "name", None) if isinstance(error, ImportError) else None
            if missing in ("torch", "tensorflow", "keras"):
                extra = "torch" if missing == "torch" else "tensorflow"
                raise SourceError(f"{name} cannot be imported: {error}", extra, "missing") from error
            raise SourceError(f"{name} cannot be imported: {error}", _import_remedy(name, error)) from error
        return self.load_factory(factory)

    def load_factory(self, factory: Any) -> dict[str, object]:
        # A model is callable too, and may be named in place of a function that builds it.
        built = factory if _framework(factory) or not callable(factory) else factory()
        return self._take(*built) if isinstance(built, tuple) and len(built) == 2 else self._take(built)

    def time(self, feed: Feed, seconds: float) -> list[float]:
        return time_block(self._source.prepare(feed), seconds)

    def _take(self, model: Any, example: Any = None) -> dict[str, object]:
        if _framework(model) == "torch":
            from .torch_source import TorchSource

            self._source = TorchSource(model, example)
        elif _framework(model) == "tensorflow":
            from .tensorflow_source import TensorFlowSource

            self._source = TensorFlowSource(model, example)
        else:
            raise SourceError(
                f"the function returned a {type(model).__name__}, not a model",
                "return a PyTorch module or exported program, a Keras model, or (model, example inputs)",
            )
        return self._described()

    def _described(self) -> dict[str, object]:
        keys = ("framework", "version", "specs", "example", "parameters", "frozen")
        return {key: getattr(self._source, key) for key in keys}


def time_block(run: Callable[[], Any], seconds: float) -> list[float]:
    """Milliseconds of at least three runs, after one that is not timed."""
    run()
    samples: list[float] = []
    until = time.perf_counter() + seconds
    while len(samples) < 3 or time.perf_counter() < until:
        started = time.perf_counter()
        run()
        samples.append((time.perf_counter() - started) * 1e3)
    return samples


def _framework(model: Any) -> str | None:
    torch, tensorflow, keras = map(sys.modules.get, ("torch", "tensorflow", "keras"))
    if torch and isinstance(model, (torch.nn.Module, torch.export.ExportedProgram)):
        return "torch"
    if tensorflow and (
        isinstance(model, tensorflow.Module)
        or (keras and isinstance(model, keras.Model))
        or hasattr(model, "get_concrete_function")
        or hasattr(model, "signatures")
    ):
        return "tensorflow"
    return None


def _import_remedy(name: str, error: Exception) -> str:
    module = name.partition(":")[0]
    if not (isinstance(error, ModuleNotFoundError) and error.name):
        return f"{module} was found; correct the function's name, or the line of the module that raises this"
    if f"{module}.".startswith(f"{error.name}."):
        return "check the name; install the module where the export runs, or add its folder to PYTHONPATH"
    return f"install {error.name}, which {module} needs, for the interpreter that exports"


def _seed() -> None:
    """Weights that the user leaves to chance are then the same every night. The user's own seeds win."""
    random.seed(0)
    np.random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
