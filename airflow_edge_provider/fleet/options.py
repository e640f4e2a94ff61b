"""Step options in a fleet file: where they may stand, which wins, and which step takes each."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.errors import InputError, nearest
from airflow_edge_provider.fleet.document import Document, Where, infer_types
from airflow_edge_provider.fleet.schema import Options
from airflow_edge_provider.options import Location, mark_of, takes_only_code, types_of
from airflow_edge_provider.records import ID_PATTERN
from airflow_edge_provider.validation import explain


class Option(NamedTuple):
    value: Any
    where: Where


def _is_key(name: str, field: FieldInfo) -> bool:
    """The fleet itself gives each step its models, and its device's runtime."""
    return name != "runtime" and not holds(field, "model") and not takes_only_code(field)


def holds(field: FieldInfo, what: str) -> bool:
    location = mark_of(field, Location)
    return location is not None and location.of == what


@cache
def keys_of(*kinds: type[BaseModel]) -> Mapping[str, FieldInfo]:
    """The options of these steps that a fleet file may set."""
    return {
        name: field for kind in kinds for name, field in kind.model_fields.items() if _is_key(name, field)
    }


def option_names(*kinds: type[BaseModel]) -> set[str]:
    return set(keys_of(*kinds))


def has_template(value: Any) -> bool:
    """Whether Airflow renders some of the value, so that it can be checked only when its task runs."""
    if isinstance(value, dict | list):
        return any(map(has_template, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(re.search(r"\{[{%]", value))


@cache
def _adapter(kind: type[BaseModel], key: str) -> TypeAdapter[Any]:
    field = kind.model_fields[key]
    return TypeAdapter(field.rebuild_annotation())


def _typed(kind: type[BaseModel], key: str, value: Any) -> Any:
    """The value as its step reads it: ``4`` is a number for ``threads``, and a folder for ``inputs``."""
    if not has_template(value):
        adapter = _adapter(kind, key)
        value = adapter.dump_python(adapter.validate_python(value))
    return infer_types(value)


def anchored(text: str, folder: Path, is_name: Callable[[str, Path], bool] | None = None) -> str:
    """A relative path starts at the fleet file."""
    elsewhere = (
        ":/" in text or text.startswith(("{{", "{%", "~")) or is_function(text) or ID_PATTERN.fullmatch(text)
    )
    return text if not text or elsewhere or (is_name and is_name(text, folder)) else str(folder / text)


def _with_paths_anchored(field: FieldInfo | None, value: Any, folder: Path) -> Any:
    if not (field and (location := mark_of(field, Location))):
        return value
    # Where an option takes a file or a list, the list stands for that file's contents.
    if isinstance(value, list) and str not in types_of(field):
        return [_with_paths_anchored(field, item, folder) for item in value]
    return anchored(value, folder, location.is_name) if isinstance(value, str) else value


class Checker:
    """Turns pydantic's complaints into errors that name the key, its line and the nearest valid one."""

    def __init__(self, document: Document, fields: Mapping[str, FieldInfo]) -> None:
        self._document = document
        self._fields = fields  # of every key that is some step's option or some device's setting
        self._passed: set[str] = set()

    def take(
        self, values: Mapping[str, Any], where: Where, valid: Collection[str], fixed: Iterable[str] = ()
    ) -> dict[str, Option]:
        for key in values:
            if key not in valid:
                raise self._document.error((*where, key), "unknown key", nearest(key, {*valid, *fixed}))
        folder = self._document.path.parent
        return {
            key: Option(_with_paths_anchored(self._fields.get(key), value, folder), (*where, key))
            for key, value in values.items()
        }

    def parse(self, kind: type[BaseModel], values: Mapping[str, Any], where: Where = ()) -> Any:
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            raise self._explain(kind, error.errors(), where, {}) from None

    def options_for(self, kind: type[BaseModel], options: Mapping[str, Option], where: Where) -> Options:
        """The options that this step takes, checked once however often a large fleet repeats them."""
        chosen = {key: option.value for key, option in options.items() if key in kind.model_fields}
        signature = json.dumps([kind.__name__, chosen], default=str)
        if signature not in self._passed:
            try:
                kind.model_validate({**chosen, "model": "a task's output"})
            except ValidationError as error:
                # A template is checked once it is rendered. The values beside it are checked now.
                waiting = {(key,) for key, value in chosen.items() if has_template(value)}
                if errors := [found for found in error.errors() if found["loc"][:1] not in waiting]:
                    raise self._explain(kind, errors, where, options) from None
            except InputError as error:
                raise self._document.error(where, error.cause, error.remedy) from None
            self._passed.add(signature)
        return {key: _typed(kind, key, value) for key, value in chosen.items()}

    def _explain(
        self, kind: type[BaseModel], errors: list[ErrorDetails], where: Where, options: Mapping[str, Option]
    ) -> InputError:
        path, cause, remedy = explain(kind, errors)
        at = options[path[0]].where if path and path[0] in options else (*where, *path)
        return self._document.error(at, cause, remedy or "correct it; docs/fleet.md lists the keys")
