"""What a step's field says about its option, beyond pydantic's type, default and description.

The field is the option's only declaration. The operator's argument, the command's flag, the fleet file's key
and the reference page are all made from it. Put these marks in its annotation, or use a type that has them::

    streams: Annotated[PositiveInt | None, OnlyFor(("tensorrt",))] = Field(None, description="...")
    validation: Data | None = Field(None, description="...")
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from airflow_edge_provider.records import Shapes

M = TypeVar("M")


@dataclass(frozen=True)
class Template:
    """The operator's argument is a template field. Airflow calls a callable there, so it takes no code."""


@dataclass(frozen=True)
class Location(Template):
    """A path or a URL. In a fleet file, a relative path starts at that file, and the fleet gives models."""

    of: Literal["file", "data", "model"] = "file"
    # Given the text and the fleet file's folder: whether it is no path but a name, such as a preset's.
    is_name: Callable[[str, Path], bool] | None = None


@dataclass(frozen=True)
class OnlyFor:
    """Every other runtime refuses the option."""

    runtimes: tuple[str, ...]


@dataclass(frozen=True)
class NotFor:
    """These runtimes refuse the option."""

    runtimes: tuple[str, ...]


@dataclass(frozen=True)
class Flag:
    """How a command takes the option, where that does not follow from its type."""

    syntax: Literal["pairs", "shapes", "axes", "names", "settings", "grid"] = "pairs"  # see cli/flags.py
    metavar: str | None = None
    aliases: tuple[str, ...] = ()
    # By default, a required option is an argument and any other is a flag.
    form: Literal["flag", "argument", "optional argument"] | None = None


TEMPLATE = Template()
NOT_FOR_GENAI = NotFor(("genai",))
SHAPES_FLAG = Flag("shapes", "NAME=1x3x224x224")
InputShapes = Annotated[Shapes, TEMPLATE, SHAPES_FLAG]


def _marks(annotation: Any) -> Iterator[object]:
    if get_origin(annotation) is Annotated:
        yield from reversed(annotation.__metadata__)
        yield from _marks(annotation.__origin__)
    else:
        for member in get_args(annotation):
            yield from _marks(member)


def mark_of(field: FieldInfo, kind: type[M]) -> M | None:
    """The outermost mark of this kind, which may also stand on a union's member or a list's items."""
    marks = (*reversed(field.metadata), *_marks(field.annotation))
    return next((mark for mark in marks if isinstance(mark, kind)), None)


def _members(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _members(annotation.__origin__)
    elif origin in (Union, types.UnionType):
        for member in get_args(annotation):
            yield from _members(member)
    elif origin is Literal:
        yield from get_args(annotation)
    elif annotation is not type(None):
        yield origin or annotation


def types_of(field: FieldInfo) -> list[Any]:
    """The plain types, such as ``list``, and the literal values that the option takes, apart from None."""
    return list(dict.fromkeys(_members(field.annotation)))


def takes_only_code(field: FieldInfo) -> bool:
    """Such an option has no flag and no fleet key."""
    return types_of(field) == [Callable]


def applies_to(field: FieldInfo, runtime: str) -> bool:
    only, excluded = mark_of(field, OnlyFor), mark_of(field, NotFor)
    return (not only or runtime in only.runtimes) and not (excluded and runtime in excluded.runtimes)


def shown_default(field: FieldInfo) -> Any:
    """None where the option is required, or empty unless it is given."""
    return None if field.is_required() or field.default in ("", [], {}) else field.default


def help_of(field: FieldInfo) -> str:
    """The description, followed by the runtimes that take the option and by its default."""
    sentences = [field.description or ""]
    if only := mark_of(field, OnlyFor):
        sentences.append(f"Only for {', '.join(only.runtimes)}.")
    if excluded := mark_of(field, NotFor):
        sentences.append(f"Not for {', '.join(excluded.runtimes)}.")
    if (default := shown_default(field)) is not None:
        sentences.append(f"Default: {str(default).lower()}.")
    return " ".join(sentences)
