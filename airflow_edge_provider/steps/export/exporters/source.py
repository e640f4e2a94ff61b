"""What the exporter needs of a model, whatever its framework."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, TypedDict

import numpy as np

Feed = dict[str, np.ndarray]
Axes = dict[str, list[str | None]]  # for each input and axis: a name where it is dynamic


class Spec(TypedDict):
    """The fields of a ``TensorSpec``."""

    name: str
    dtype: str
    shape: Sequence[int | str | None] | None


class Audio(TypedDict):
    """What a Hugging Face model's feature extractor gives for one clip."""

    shape: list[int]
    any_length: bool
    masked: bool  # whether a mask of the same shape comes with it


class SourceError(Exception):
    """``kind`` is input, missing (the remedy then lists packages) or failed."""

    def __init__(self, cause: str, remedy: str = "", kind: str = "input") -> None:
        super().__init__(cause)
        self.problem = {"kind": kind, "cause": cause, "remedy": remedy}


class Source(ABC):
    framework: str
    version: str
    specs: list[Spec] | None = None  # where the model declares its inputs
    example: Feed | None = None
    parameters: Sequence[str] = ()  # the argument names of its call
    frozen = False  # whether its dynamic axes are settled already

    @abstractmethod
    def methods(self, opset: int) -> list[str]:
        """The exporters to try, best first."""

    @abstractmethod
    def prepare(self, feed: Feed) -> Callable[[], Any]:
        """A function that runs the model once on this input."""

    @abstractmethod
    def outputs(self, feed: Feed) -> list[tuple[str, np.ndarray]]:
        """Each output tensor, with a name from its place in the result."""

    @abstractmethod
    def export(
        self, method: str, path: str, feed: Feed, axes: Axes, outputs: list[str], opset: int
    ) -> dict[str, str]:
        """Write an ONNX file, whose inputs are named as the keys of ``axes``, in the order of the feed.

        Returns the names in the file that still have to become the ones asked for.
        """


def need(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SourceError(f"{module} cannot be imported: {error}", extra, "missing") from error


def summary(error: BaseException) -> str:
    """The innermost cause, briefly: exporters wrap theirs in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split())
    return f"{type(error).__name__}: {text[:500]}"


def parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # compiled code has no signature
        return []
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [parameter.name for parameter in parameters if parameter.kind not in starred]


def leaves(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Everything in nested dicts, tuples, lists and dataclasses, with the keys that lead to it."""
    items: Any
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, (tuple, list)):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    else:
        yield path, value
        return
    for key, item in items:
        yield from leaves(item, (*path, key))


def output_name(path: Sequence[str | int]) -> str:
    return "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
