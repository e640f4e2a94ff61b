"""The tags of words, such as B-PER, and the entities that they mark."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from airflow_edge_provider.data.classes import GIVE_CLASSES, plain_name
from airflow_edge_provider.data.files import Warn
from airflow_edge_provider.data.labels import first_few
from airflow_edge_provider.data.tables import Sentence
from airflow_edge_provider.errors import InputError

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLU])[-_](.+)|([BI])", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d{1,9}(\.0)?", re.ASCII)
_IN_BIOES = {"L": "E", "U": "S"}
_TASKS = re.compile(r"token.classification|.*ForTokenClassification")


class Entity(NamedTuple):
    start: int
    end: int
    type: str


@lru_cache(4096)
def split_tag(tag: str) -> tuple[str, str]:
    """Its prefix in the BIOES scheme, and its type. A tag without a prefix, such as NOUN, marks one word."""
    if tag.upper() in (OUTSIDE, "0"):
        return OUTSIDE, ""
    if not (match := _PREFIXED.fullmatch(tag)):
        return "S", tag
    prefix = (match[1] or match[3]).upper()
    return _IN_BIOES.get(prefix, prefix), match[2] or "entity"


def types_of(tags: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(kind for _, kind in map(split_tag, tags) if kind))


def look_like_tags(names: Sequence[str]) -> bool:
    return OUTSIDE in names and len(names) > 1 and all(_PREFIXED.fullmatch(n) for n in names if n != OUTSIDE)


def is_tagging(task: str | None) -> bool:
    """Of ``model_task``, or of what a file's metadata says."""
    return bool(_TASKS.fullmatch(task or ""))


def entities(tags: Iterable[str], spans: Iterable[Sequence[int]]) -> list[Entity]:
    """From each word's tag, start and end. As in CoNLL's scorer, an I that continues nothing begins one."""
    found: list[Entity] = []
    open_type = None
    for tag, (start, end) in zip(tags, spans, strict=True):
        prefix, kind = split_tag(tag)
        if prefix in "IE" and kind == open_type:
            found[-1] = found[-1]._replace(end=end)
        elif kind:
            found.append(Entity(start, end, kind))
        open_type = kind if prefix in "BI" else None
    return found


def read_tags(
    rows: Sequence[Sentence], classes: Sequence[str], where: str, warn: Warn
) -> list[tuple[str, ...]]:
    """Each row's tags by name. Numbers count the model's classes; a negative one is outside any entity."""
    if missing := [row.line for row in rows if row.tags is None]:
        raise InputError(f"line {missing[0]} of {where} has no tags, but others do", "tag every sentence")
    if not classes:
        raise InputError(f"{where} has tags, and the model does not name its own", GIVE_CLASSES)
    tagged = [row.tags or () for row in rows]
    used = list(dict.fromkeys(tag for tags in tagged for tag in tags))
    if not types_of(used):
        raise InputError(f"the tags of {where} mark no entity", "add sentences that hold some")
    if all(map(_NUMBER.fullmatch, used)):
        numbers = {tag: int(float(tag)) for tag in used}
        if (highest := max(numbers.values())) >= len(classes):
            raise InputError(
                f"{where} has the tag {highest}, but the model has {len(classes)} classes",
                "write the tags by name, such as B-PER",
            )
        names = {tag: classes[number] if number >= 0 else OUTSIDE for tag, number in numbers.items()}
        return [tuple(names[tag] for tag in tags) for tags in tagged]
    known, labelled = {plain_name(kind) for kind in types_of(classes)}, types_of(used)
    unknown = [kind for kind in labelled if plain_name(kind) not in known]
    if unknown and unknown == labelled:
        raise InputError(
            f"the tags of {where} ({first_few(labelled)}) are none of the model's "
            f"({first_few(types_of(classes))})",
            "spell them as the model does, correct label_column, or rename the model's in classes",
        )
    if unknown:
        warn(
            f"the model has no class for {first_few(unknown)} in {where}, so those entities count as missed "
            "and a loss looks smaller; tag them O"
        )
    return tagged
