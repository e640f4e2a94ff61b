"""A fleet file's YAML as lists, mappings and text, with the line of every key.

YAML 1.1 reads ``010`` as 8, ``2024.10`` as 2024.1 and ``no`` as false. Here a scalar stays as it was
written, and the schema of its key turns it into a number or a flag.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from airflow_edge_provider.data.files import decode
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.urls import redact_argument

MAX_BYTES = 4 << 20
MAX_VALUES = 1_000_000  # once aliases are expanded
_MAX_DEPTH = 20
_TEXT_TAG = "tag:yaml.org,2002:str"
_CONSTANTS = {"": None, "~": None, "null": None, ".inf": math.inf}

Where = tuple[str, ...]


class Unquoted(str):
    """A scalar without quotes or a tag."""


@dataclass(frozen=True)
class Document:
    path: Path
    values: dict[str, Any]
    lines: dict[Where, int]

    def error(self, where: Where, cause: str, remedy: str) -> InputError:
        known = next((where[:end] for end in range(len(where), 0, -1) if where[:end] in self.lines), None)
        line = f", line {self.lines[known]}" if known else ""
        key = f" {'.'.join(redact_argument(where))}:" if where else ""
        return InputError(f"{self.path}{line}:{key} {cause}", remedy)


def infer_types(value: Any) -> Any:
    """The value, with YAML's flags and numbers where no schema gave it a type and no digit is lost."""
    if isinstance(value, dict):
        return {key: infer_types(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(infer_types, value))
    if not isinstance(value, Unquoted):
        return value
    with suppress(yaml.YAMLError, ValueError):
        read = yaml.safe_load(value)
        if isinstance(read, bool) or (isinstance(read, int | float) and str(read) == value):
            return read
    return str(value)


def _read(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the fleet file {path}: {error.strerror}", "check the path") from error
    if len(content) > MAX_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_BYTES >> 20} MiB", "is it a fleet file? If so, split it"
        )
    return decode(content, str(path))


class _Converter:
    """YAML's nodes as plain values. It notes each key's line in the document."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._values_left = MAX_VALUES

    def convert(self, node: yaml.Node, where: Where) -> Any:
        self._values_left -= 1
        if self._values_left < 0 or len(where) > _MAX_DEPTH:
            raise self._document.error(where[:2], "its aliases expand too far", "write the values out")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise self._document.error(where, f"the tag {node.tag} is not supported", "remove the tag")
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, (*where, str(index))) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, where)
        assert isinstance(node, yaml.ScalarNode)
        if node.tag == _TEXT_TAG:
            return node.value if node.style else _CONSTANTS.get(node.value.lower(), Unquoted(node.value))
        try:
            return yaml.constructor.SafeConstructor().construct_object(node)
        except (ValueError, LookupError, AttributeError) as error:
            cause = f"the value does not fit its tag !!{node.tag.rpartition(':')[2]}"
            raise self._document.error(where, cause, "remove the tag") from error

    def _mapping(self, node: yaml.MappingNode, where: Where) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if key.value == "<<" and not key.style:
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(other, yaml.MappingNode) or other is node:
                        raise self._document.error(where, "<< must name another mapping", "correct the alias")
                    merged = self.convert(other, where) | merged
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise self._document.error(
                    where, "a key must be plain text", "put quotes around text that starts with {"
                )
            name = key.value
            first = self._document.lines.get((*where, name))
            self._document.lines[(*where, name)] = key.start_mark.line + 1
            if name in own:
                raise self._document.error(
                    (*where, name), f"duplicate key; it is also on line {first}", "remove or rename one"
                )
            own[name] = self.convert(value, (*where, name))
        return merged | own


def load(path: Path) -> Document:
    document = Document(path, {}, {})
    try:
        root = yaml.compose(_read(path), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        values = _Converter(document).convert(root, ()) if root else None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "indent with ordinary spaces, never tabs, and put quotes around text that has : # * or {"
        raise InputError(f"{path}{line}: {error.problem}", remedy) from error
    except yaml.reader.ReaderError as error:
        cause = f"it holds the control character U+{error.character:04X}"
        raise document.error((), cause, "remove it, or save the file as plain text") from error
    except RecursionError as error:
        raise document.error((), "an alias contains itself", "write the values out") from error
    if not isinstance(values, dict):
        raise document.error(
            (), "it is empty, or not a mapping", "a fleet file has the keys models and devices"
        )
    document.values.update(values)
    return document
