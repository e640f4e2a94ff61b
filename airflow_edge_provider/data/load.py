"""What steps ask of a user's ``inputs``, ``calibration`` or ``validation``. Importing it loads no numpy."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from airflow_edge_provider.data.axes import Hints, named_axes
from airflow_edge_provider.data.files import Files
from airflow_edge_provider.data.options import DataOptions, Use
from airflow_edge_provider.data.shapes import check_shapes
from airflow_edge_provider.data.tables import TABLE_SUFFIXES, read_sentences
from airflow_edge_provider.records import Blob, DataUsed, Shapes, TensorSpec
from airflow_edge_provider.urls import without_secrets

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed
    from airflow_edge_provider.data.dataset import Dataset

# In characters, so that models with different tokenizers read the same text.
MAX_CHARACTERS, _PASSAGE_CHARACTERS = 20_000, 2_000
_SAMPLE_TEXTS = (
    "The morning train was late again, so most of the people on the platform went back inside to wait.",
    "To replace the filter, switch the machine off, open the cover at the back, and pull the old one out.",
    "Plants take in water through their roots, and use the energy of sunlight to turn it into sugar.",
)


def load_dataset(
    work: Files,
    source: str,
    specs: Sequence[TensorSpec],
    *,
    options: DataOptions | None = None,
    use: Use = "inputs",
    shapes: Shapes | None = None,
    hints: Hints | None = None,
    any_size: Callable[[], bool] = bool,
) -> Dataset:
    """The samples at a path, a URL or ``package.module:function``, checked against a model's inputs."""
    from airflow_edge_provider.data.readers import Request, read

    check_shapes(specs, shapes or {})
    hints = hints or Hints(named_axes(specs))
    return read(
        Request(work, source, specs, shapes or {}, hints, options or DataOptions(), use, any_size=any_size)
    )


def audio_seconds(work: Files, data: Dataset, options: DataOptions) -> float | None:
    """In the data's example, with its padding. ``None`` where it is not known to be audio."""
    from airflow_edge_provider.data.readers import Request
    from airflow_edge_provider.data.readers.audio import seconds_by_shape

    if data.samples:
        duration = data.samples[0].duration
        seconds = duration.input_s if duration else None
    else:
        shapes = {name: list(array.shape) for name, array in data.example().items()}
        seconds = seconds_by_shape(
            Request(work, data.name, data.inputs, shapes, data.hints, options, "inputs")
        )
    return seconds and seconds * data.example_size


def known_by_bytes(options: DataOptions, path: Path) -> bool:
    """Whether the file's own hash covers all that a step reads from it."""
    return path.is_file() and path.suffix.lower() not in TABLE_SUFFIXES and not options.classes


def describe_data(**by_option: Dataset | None) -> dict[str, DataUsed]:
    """For a record. Random data is left out."""
    used = {}
    for option, data in by_option.items():
        if data and not data.synthetic:
            used[option] = DataUsed(name=data.name, sha256=data.sha256, samples=len(data))
            if data.preprocess:
                used[option]["preprocess"] = data.preprocess
    return used


def add_batches(work: Files, batches: Iterable[Feed]) -> Blob:
    """As a file for a job."""
    from airflow_edge_provider.agent.batches import write_batches

    path = work.folder() / "inputs.npz"
    write_batches(path, batches)
    return work.add_file(path, path.name)


class Texts(NamedTuple):
    file: Blob  # a JSON list of passages
    characters: int
    whole: bool  # false where the rest was left out


def take_texts(work: Files, source: str | None, text_column: str | None) -> Texts:
    """For a runtime that takes text: the start of the user's file, or else a few sample sentences."""
    rows: Sequence[str] = _SAMPLE_TEXTS
    if source:
        rows = [
            row.text for row in read_sentences(work.localize(source), without_secrets(source), text_column)
        ]
    wrapper = textwrap.TextWrapper(_PASSAGE_CHARACTERS, expand_tabs=False, replace_whitespace=False)
    passages = (passage for row in rows for passage in wrapper.wrap(row[: 2 * MAX_CHARACTERS]))
    kept, characters = [], 0
    for passage in passages:
        kept.append(passage)
        characters += len(passage)
        if characters >= MAX_CHARACTERS:
            break
    path = work.folder() / "texts.json"
    path.write_text(json.dumps(kept), encoding="utf-8")
    return Texts(work.add_file(path, path.name), characters, not any(islice(passages, 1)))
