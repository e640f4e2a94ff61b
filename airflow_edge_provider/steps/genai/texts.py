"""The text of a build: what calibrates it, and what checks it. No passage does both."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from airflow_edge_provider.data.load import MAX_CHARACTERS, Texts, take_texts
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.genai.options import GenaiOptions
from airflow_edge_provider.steps.held_out import MOST_RECORDED, half
from airflow_edge_provider.urls import without_secrets

PARTLY_READ = f"only about the first {MAX_CHARACTERS:,} characters of the text were checked"
_MIN_CHARACTERS = 1000  # about 200 tokens; on fewer, chance would decide the gate


@dataclass(frozen=True)
class BuildTexts:
    calibration: list[str] = field(default_factory=list)
    validation: Texts | None = None
    warnings: Sequence[str] = ()
    held_out: list[int] | None = None  # the calibration passages that check, where no validation is given


def validation_texts(
    work: Workspace, source: str | None, text_column: str | None, held_out: Sequence[int] = ()
) -> Texts:
    """With ``held_out``, only those passages."""
    texts = take_texts(work, source, text_column)
    if held_out:
        chosen = set(held_out)
        kept = [passage for index, passage in enumerate(_passages(work, texts)) if index in chosen]
        texts = Texts(work.add_text(json.dumps(kept), "texts.json"), sum(map(len, kept)), texts.whole)
    if source and texts.characters < _MIN_CHARACTERS:
        raise InputError(
            f"{without_secrets(source)} has {texts.characters} characters of text, "
            "too few to judge a model by",
            f"give at least {_MIN_CHARACTERS:,}",
        )
    return texts


def build_texts(work: Workspace, options: GenaiOptions) -> BuildTexts:
    given, column = options.validation or options.calibration, options.text_column
    if not given:
        return BuildTexts()
    ours, held_out = [], None
    if options.calibration and options.tunes:
        ours = _passages(work, take_texts(work, options.calibration, column))
    if ours and not options.validation:
        held_out = half([passage.encode() for passage in ours])[:MOST_RECORDED]
        if sum(len(ours[index]) for index in held_out) < _MIN_CHARACTERS:
            held_out = None
    validation = validation_texts(work, given, column, held_out or ())
    checking = set(_passages(work, validation))
    calibration = [passage for passage in ours if passage not in checking]
    warnings = [] if validation.whole else [PARTLY_READ]
    if options.validation and (shared := len(ours) - len(calibration)):
        warnings.append(
            f"{shared} passages are in both the calibration and the validation text; "
            "they were used only to validate"
        )
    elif ours and not calibration:
        warnings.append("the calibration text is too short to split, so it was used only to validate")
    return BuildTexts(calibration, validation, warnings, held_out)


def _passages(work: Workspace, texts: Texts) -> list[str]:
    return json.loads(work.path(texts.file).read_bytes())
