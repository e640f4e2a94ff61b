"""Pydantic's complaints in our words: which key, what is wrong with it, and what to do."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from airflow_edge_provider.errors import InputError, nearest
from airflow_edge_provider.urls import redact_argument

M = TypeVar("M", bound=BaseModel)

_UNKNOWN, _MISSING = "unknown key", "it is missing"


class Complaint(NamedTuple):
    path: tuple[str, ...]  # of the key; empty where the values contradict each other
    cause: str
    remedy: str = ""  # empty where there is no better advice than to correct the value


def _keys_at(kind: Any, path: Iterable[str]) -> Iterable[str]:
    """The keys of the model that lies at this path inside another."""
    for key in path:
        field = getattr(kind, "model_fields", {}).get(key)
        kind = field.annotation if field else (None, *get_args(kind))[-1]
    return getattr(kind, "model_fields", {})


def explain(kind: type[BaseModel], errors: Sequence[ErrorDetails]) -> Complaint:
    """The most useful of a ``ValidationError``'s errors. ``hide_input_in_errors`` keeps values out of it."""
    # A misspelt key also makes the right one missing, and the misspelling is what to report.
    first = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    path = tuple(str(key) for key in first["loc"] if key != "[key]")
    given, keys = first["input"], _keys_at(kind, path[:-1])
    if first["type"] == "extra_forbidden":
        return Complaint(path, _UNKNOWN, nearest(path[-1], keys))
    if first["type"] == "missing":
        extra = [str(key) for key in given if key not in keys] if isinstance(given, Mapping) else []
        for key in difflib.get_close_matches(path[-1], extra, n=1, cutoff=0.5):
            return Complaint((*path[:-1], key), _UNKNOWN, nearest(key, path[-1:]))
        return Complaint(path, _MISSING, "add it")
    message = first["msg"].removeprefix("Value error, ").partition(" or instance of")[0]
    if not path or kind.model_config.get("hide_input_in_errors"):
        return Complaint(path, message)
    if first["type"] == "literal_error":
        choices = first["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return Complaint(
            path, f"{redact_argument(given)!r} is not valid", nearest(str(given), choices, list_all=True)
        )
    return Complaint(path, f"{message} (got {str(redact_argument(given))[:80]!r})")


def validated(kind: type[M], values: Mapping[str, Any], what: str = "", remedy: str = "") -> M:
    """The values as a model, or an ``InputError``. Its cause begins with ``what``, where one is given."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        path, cause, advice = explain(kind, error.errors())
    # Below a value's own key, the path names the members of pydantic's unions.
    name = ".".join(path if what or cause in (_UNKNOWN, _MISSING) else path[:1])
    about = getattr(kind.model_fields.get(name), "description", None)
    advice = advice or f"correct {name or 'the arguments'}"
    raise InputError(
        ": ".join(filter(None, (what, name, cause))),
        remedy or (f"{advice}{'' if advice.endswith('?') else '.'} {about}" if about else advice),
    )
