"""A step's options as flags, and flags' text as values."""

from __future__ import annotations

import inspect
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from pydantic import JsonValue
from pydantic.fields import FieldInfo

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.options import Flag, help_of, mark_of, takes_only_code, types_of

if TYPE_CHECKING:
    from airflow_edge_provider.engine.step import Step

S = TypeVar("S", bound="Step")
T = TypeVar("T")

_REQUIRED = inspect.Parameter.empty
_SHAPE = re.compile(r"(?P<name>.+)[=:]\s*\[?(?P<dims>\d+(?:\s*[x,]\s*\d+)*)?\]?")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def option(
    name: str, kind: Any, text: str, *flags: str, default: Any = None, **details: Any
) -> inspect.Parameter:
    info = typer.Option(*(flags or [flag_of(name)]), help=text, show_default=False, **details)
    return parameter(name, Annotated[kind, info], default)


def parameter(name: str, annotation: Any, default: Any = _REQUIRED) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flag(field: FieldInfo) -> Flag:
    return mark_of(field, Flag) or Flag()


def _takes_many(field: FieldInfo) -> bool:
    kinds = types_of(field)
    return list in kinds or (dict in kinds and str not in kinds)


def _metavar(field: FieldInfo) -> str:
    kinds = types_of(field)
    if choices := [kind for kind in kinds if isinstance(kind, str)]:
        return "|".join(choices)
    if str in kinds or list in kinds:
        return "TEXT"
    return "KEY=VALUE" if dict in kinds else "N"


def parameter_for(name: str, field: FieldInfo) -> inspect.Parameter:
    """Flags carry text, which the step validates as it does an operator's arguments."""
    flag, text, kinds = _flag(field), help_of(field), types_of(field)
    text_type: Any = list[str] if _takes_many(field) else str
    form = flag.form or ("argument" if field.is_required() else "flag")
    if form != "flag":
        metavar, required = flag.metavar or name.upper(), form == "argument"
        argument = typer.Argument(metavar=metavar if required else f"[{metavar}]", help=text)
        return parameter(name, Annotated[text_type | None, argument], _REQUIRED if required else None)
    if kinds == [bool]:
        return option(name, bool | None, text, f"{flag_of(name)}/--no-{flag_of(name)[2:]}")
    if _takes_many(field):
        text += " Repeat it, or give JSON." if dict in kinds else " Repeat it for more."
    default = _REQUIRED if field.is_required() else None
    metavar = flag.metavar or _metavar(field)
    return option(
        name, text_type | None, text, flag_of(name), *flag.aliases, default=default, metavar=metavar
    )


def parameters_for(fields: Mapping[str, FieldInfo]) -> list[inspect.Parameter]:
    return [parameter_for(name, field) for name, field in fields.items() if not takes_only_code(field)]


def set_parameters(command: Callable[..., None], parameters: Sequence[inspect.Parameter]) -> None:
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def with_options_of(kind: type[Step]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """For a command that is written by hand. Its ``**options`` get the step's flags, for ``step_from``."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command, eval_str=True).parameters.values()
        named = [one for one in own if one.kind is inspect.Parameter.KEYWORD_ONLY]
        set_parameters(command, [*parameters_for(kind.model_fields), *named])
        return command

    return decorate


def given_only(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None and value != []}


def step_from(kind: type[S], values: Mapping[str, Any]) -> S:
    fields, given = kind.model_fields, given_only(values)
    return kind.of(**{name: value_for(name, fields[name], given[name]) for name in given.keys() & fields})


def value_for(name: str, field: FieldInfo, given: Any) -> Any:
    syntax, takes_dict = _flag(field).syntax, dict in types_of(field)
    if isinstance(given, str) and takes_dict and given.startswith("{"):
        return _json(name, given)
    if syntax == "names" and given and len(given) == 1:
        return _file_or_names(given[0])
    if not (isinstance(given, list) and takes_dict):
        return given
    flag, pairs = flag_of(name), list[tuple[str, Any]]()
    for text in given:
        pairs += (
            _json(name, text) if text.lstrip().startswith("{") else _PARSERS[syntax](text, flag)
        ).items()
    return _without_conflicts(pairs, flag)


def _file_or_names(text: str) -> str | list[str]:
    is_file = "," not in text or "://" in text or os.path.exists(text)
    return text if is_file else [word.strip() for word in text.split(",")]


def _axes(text: str, flag: str) -> dict[str, str]:
    """An axis holds no comma, so one flag may give several."""
    return parse_pairs(re.split(r",\s*(?=[^,]*=)", text), flag)


def _settings(text: str, flag: str) -> dict[str, Any]:
    return {name: _run_option(name, value) for name, value in parse_pairs([text], flag).items()}


def _grid(text: str, flag: str) -> dict[str, list[Any]]:
    return {name: _values_to_try(name, values) for name, values in parse_pairs([text], flag).items()}


# By ``Flag.syntax``: what reads the text of one use of a flag that takes a mapping.
_PARSERS: dict[str, Callable[[str, str], Mapping[str, Any]]] = {
    "pairs": lambda text, flag: parse_pairs([text], flag),
    "shapes": lambda text, _: parse_shapes(text),
    "axes": _axes,
    "settings": _settings,
    "grid": _grid,
}


def _run_field(name: str) -> FieldInfo | None:
    """The field of an option for running a model, if that takes a list or a mapping, and never plain text."""
    from airflow_edge_provider.runtimes.base import RunOptions

    field = RunOptions.model_fields.get(name)
    return field if field and _takes_many(field) and str not in types_of(field) else None


def _run_option(name: str, text: str) -> Any:
    """The value that the text would give as that option's own flag."""
    field = _run_field(name)
    return value_for(name, field, [text]) if field else text


def _values_to_try(name: str, text: str) -> list[Any]:
    """``1,2,4``. In ``a=1x8,b=1x8,a=4x8,b=4x8``, a name that comes again begins the next value."""
    if not ((field := _run_field(name)) and dict in types_of(field)):
        return [_run_option(name, value.strip()) for value in text.split(",")]
    values: list[dict[str, Any]] = [{}]
    for part in re.split(r",(?=[^,]*[=:])", text):
        pair = _run_option(name, part.strip())
        if pair.keys() & values[-1].keys():
            values.append({})
        values[-1] |= pair
    return values


def _without_conflicts(pairs: Iterable[tuple[str, T]], flag: str) -> dict[str, T]:
    values: dict[str, T] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value:
            raise InputError(f"{flag} gives {key!r} more than one value", "keep one of them")
    return values


def _json(name: str, text: str) -> dict[str, JsonValue]:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{flag_of(name)} is not valid JSON: {error}", "check its quotes") from error


def parse_shapes(text: str) -> dict[str, list[int]]:
    """``x=1x3x224x224``; also with a colon or commas, and several in one, as trtexec writes them."""
    shapes = []
    for shape in re.split(r",(?=[^,]*[=:])", text):
        match = _SHAPE.fullmatch(shape.strip())
        if not match:
            raise InputError(f"--shapes {shape!r} is not a shape", "write it as NAME=1x3x224x224")
        shapes.append((match["name"], [int(dim) for dim in re.findall(r"\d+", match["dims"] or "")]))
    return _without_conflicts(shapes, "--shapes")


def parse_pairs(texts: Sequence[str] | None, flag: str = "--tag") -> dict[str, str]:
    pairs = []
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise InputError(f"{flag} {text!r} is not KEY=VALUE", f"write it as {key or 'KEY'}=VALUE")
        pairs.append((key, value))
    return _without_conflicts(pairs, flag)
