"""Where a model's answers differ most from another's. It is stored as a file, for the pages to show."""

from __future__ import annotations

from airflow_edge_provider.records import Value

# Roles in a record's files.
AGAINST_REFERENCE, AGAINST_BASELINE = "damage", "baseline_damage"


class ClassDamage(Value):
    name: str
    agreement: float | None
    found: int  # how often the reference gave the class
    reference_score: float | None = None
    score: float | None = None


class Part(Value):
    """Some words of an answer, or one entry of a ranked list."""

    text: str
    note: str | None = None  # such as an entity's type, or a score
    changed: bool = False  # the other model's answer differs here
    rank: int | None = None  # in a list, from 1


class KeyEntry(Value):
    """What a colour in a picture stands for."""

    name: str
    colour: tuple[int, int, int]


class Answer(Value):
    text: str
    parts: list[Part] = []
    jpeg: str | None = None  # the sample with the answer drawn on it, in Base64
    key: list[KeyEntry] = []


class SampleDamage(Value):
    name: str
    text: str | None  # of a sentence
    reference: Answer
    candidate: Answer


class Damage(Value):
    metric: str | None
    classes: list[ClassDamage]  # those that lost most first
    samples: list[SampleDamage]


def as_files(damage: Damage | None) -> dict[str, str]:
    """For a ``RejectedError``."""
    return {AGAINST_REFERENCE: damage.model_dump_json()} if damage else {}
