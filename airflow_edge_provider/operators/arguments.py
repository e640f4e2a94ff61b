"""An operator's ``__init__``, ``template_fields`` and docstring, made from the fields of its options."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from pydantic.fields import FieldInfo

from airflow_edge_provider.options import Location, Template, help_of, mark_of, shown_default, types_of

_WIDTH = 104
_TYPE_NAMES = {list: "Sequence[Any]", dict: "Mapping[str, Any]", Callable: "Callable[..., Any]"}


def _annotation(field: FieldInfo) -> str:
    """What a DAG file may write, which is more than the step gets once Airflow has rendered it."""
    if mark_of(field, Location):
        return "Any"  # text, a path object or a task's output
    names = [_TYPE_NAMES.get(kind) or kind.__name__ for kind in types_of(field) if not isinstance(kind, str)]
    if choices := [repr(kind) for kind in types_of(field) if isinstance(kind, str)]:
        names.append(f"Literal[{', '.join(choices)}]")
    if mark_of(field, Template):
        names += ["str", "XComArg"]
    return " | ".join(dict.fromkeys(names if field.is_required() else [*names, "None"]))


def _parameter(name: str, field: FieldInfo) -> Parameter:
    default = Parameter.empty if field.is_required() else shown_default(field)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=_annotation(field))


def fields_of(operator: type) -> dict[str, FieldInfo]:
    """Those that a class declares itself come before those that it shares with others."""
    kinds = [getattr(operator, name) for name in ("options_class", "step_class") if hasattr(operator, name)]
    return {
        name: kind.model_fields[name]
        for kind in kinds
        for base in kind.__mro__
        for name in inspect.get_annotations(base)
        if name in kind.model_fields
    }


def parameter_texts(kind: type) -> dict[str, str]:
    """What the class's own docstring says of each argument."""
    entries = inspect.cleandoc(kind.__doc__ or "").split(":param ")[1:]
    return {name: text.strip() for name, _, text in (entry.partition(":") for entry in entries)}


def _keywords(kind: type) -> list[Parameter]:
    found = inspect.signature(init).parameters.values() if (init := vars(kind).get("__init__")) else []
    return [parameter for parameter in found if parameter.kind is Parameter.KEYWORD_ONLY]


def _docstring(lineage: Sequence[type], fields: Mapping[str, FieldInfo]) -> str:
    texts = {name: help_of(field) for name, field in fields.items()}
    for kind in lineage:
        texts |= {name: text for name, text in parameter_texts(kind).items() if name not in texts}
    entries = [
        textwrap.fill(f":param {name}: {text}", _WIDTH, subsequent_indent="    ", break_on_hyphens=False)
        for name, text in texts.items()
    ]
    summary = inspect.cleandoc(lineage[0].__doc__ or "").partition(":param ")[0].strip()
    return "\n".join([summary, "", *entries])


def add_arguments(operator: Any, base: type) -> None:
    """Call it from ``__init_subclass__``, so that Airflow then applies ``default_args`` to the new arguments.

    Each field becomes an attribute. One that was not given is ``None``, since some steps treat it differently
    from a default that was written out. The arguments of the classes down to ``base`` are shown too.
    """
    fields, lineage = fields_of(operator), operator.__mro__[: operator.__mro__.index(base) + 1]
    parameters = {name: _parameter(name, field) for name, field in fields.items()}
    for kind in lineage:
        parameters |= {one.name: one for one in _keywords(kind) if one.name not in parameters}
    own_init = vars(operator).get("__init__")

    def __init__(self: Any, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name, None) for name in fields}
        if own_init:
            own_init(self, **kwargs)
        else:
            super(operator, self).__init__(**kwargs)
        for name, value in given.items():
            setattr(self, name, value)

    __init__.__qualname__ = f"{operator.__qualname__}.__init__"
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            Parameter("self", Parameter.POSITIONAL_OR_KEYWORD),
            *parameters.values(),
            Parameter("kwargs", Parameter.VAR_KEYWORD, annotation="Any"),
        ],
        return_annotation="None",
    )
    operator.__init__ = __init__
    templates = [name for name, field in fields.items() if mark_of(field, Template)]
    operator.template_fields = tuple(dict.fromkeys([*operator.template_fields, *templates]))
    operator.__doc__ = _docstring(lineage, fields)
