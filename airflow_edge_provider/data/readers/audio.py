"""Audio clips from a folder."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from airflow_edge_provider.data.audio.clips import (
    CONVERT,
    Clip,
    is_audio,
    is_unreadable_audio,
    library_versions,
    read_clip,
)
from airflow_edge_provider.data.audio.inputs import DECODER_REMEDY, audio_input, decoder_inputs
from airflow_edge_provider.data.audio.recipe import AudioRecipe, is_for_audio, recipe_of
from airflow_edge_provider.data.audio.tables import (
    CLASS_COLUMNS,
    TRANSCRIPT_COLUMNS,
    Table,
    is_metadata,
    read_labels,
)
from airflow_edge_provider.data.classes import class_counts
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.folders import Folder, one_file, read_ahead
from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.data.hub_audio import ctc_tokens, extractor_config
from airflow_edge_provider.data.images.recipe import PRESETS
from airflow_edge_provider.data.labels import first_few, from_column
from airflow_edge_provider.data.readers.folders import (
    INPUT_SAMPLES,
    list_folder,
    subfolder_labels,
    subfolders_of,
)
from airflow_edge_provider.data.readers.prepared import (
    call_function,
    function_key,
    labelled,
    labelled_with_text,
    prepared_dataset,
    user_function,
)
from airflow_edge_provider.data.readers.request import Request
from airflow_edge_provider.data.samples import Duration, Prepared, Sample
from airflow_edge_provider.data.shapes import Dimension
from airflow_edge_provider.data.tables import Sentence
from airflow_edge_provider.errors import InputError, as_utf8
from airflow_edge_provider.urls import without_secrets

_SIDECARS = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".md", ".lab", ".textgrid", "license", "readme")
_SET_PREPROCESS = (
    "set preprocess to the model's Hugging Face id, a mapping such as {sample_rate: 16000, seconds: 1}, "
    "or package.module:function"
)
_SLACK_S = 0.05  # a clip that loses less was not cut to speak of


def read_audio(request: Request) -> Dataset:
    """The source is a folder, or one clip."""
    work = request.work
    folder = list_folder(request) or one_file(work.localize(request.source), request.name, work.hash)
    _refuse_other_models(request)
    recipe = None if user_function(request) else _recipe(request)
    warnings = _left_out(folder) if request.use != "inputs" else []
    files = list(filter(is_audio, folder.files))
    rows = _rows(request, folder, files, warnings) if request.needs_labels else {}
    # The folder's own table chooses no clips, since a baseline runs the same ones without reading it.
    if rows and request.options.label_files:
        if unlisted := [file for file in files if file not in rows]:
            warnings.append(f"left out of {folder.name}, as labels lacks them: {first_few(unlisted)}")
        files = [file for file in files if file in rows]
    labels, classes = _class_labels(request, folder, files, rows, warnings)
    chosen = request.sample(files, subfolders_of(files), INPUT_SAMPLES)
    files = [files[index] for index in chosen]
    versions = [[file, folder.version(file)] for file in files]
    data = _prepared(request, recipe, folder, files, versions)
    data = data.changed(classes=classes or data.classes or _tokens(request))
    transcripts = _transcripts(request, data, files, rows, warnings)
    data = data.changed(warnings=[*warnings, *_cut(data)])
    if transcripts:
        return labelled_with_text(data, transcripts, versions)
    return labelled(data, None if labels is None else labels[chosen], versions)


def _refuse_other_models(request: Request) -> None:
    if names := decoder_inputs([spec.name for spec in request.required]):
        raise InputError(f"the model has a decoder: it takes {first_few(names)}", DECODER_REMEDY)
    if names := [spec.name for spec in request.required if request.hints.axes.get(spec.name)]:
        raise InputError(
            f"input {names[0]!r} does not have its samples on its first axis, as clips need",
            "export the model with the batch first, or give arrays",
        )


def _left_out(folder: Folder) -> list[str]:
    unread = [file for file in folder.files if not (is_audio(file) or file.lower().endswith(_SIDECARS))]
    why = f"left out of {folder.name}, as not of a known audio type"
    hint = f"; {CONVERT}" if any(map(is_unreadable_audio, unread)) else ""
    return [f"{why}: {first_few(unread)}{hint}"] if unread else []


def _hub_model(request: Request) -> str | None:
    """The one that ``preprocess`` names, or else the one that the model was exported from."""
    given = request.options.preprocess
    names_one = isinstance(given, str) and given not in PRESETS and not is_function(given)
    return str(given) if names_one else request.hints.tokenizer


def _recipe(request: Request) -> AudioRecipe:
    given = request.options.preprocess
    if isinstance(given, dict) and is_for_audio(given):
        return AudioRecipe.model_validate(given)
    if isinstance(given, dict) or given in PRESETS:
        raise InputError(f"{request.name} holds audio, and preprocess is for images", _SET_PREPROCESS)
    if (model := _hub_model(request)) is None:
        raise InputError(
            f"{request.name} holds audio, and preprocess does not say how it becomes the model's input",
            _SET_PREPROCESS,
        )
    name = without_secrets(model)
    if (config := extractor_config(request.work, model)) is None:
        raise InputError(f"{name} has no feature extractor for audio", _SET_PREPROCESS)
    return recipe_of(config, name)


def _tokens(request: Request) -> list[str] | None:
    """For a recognizer whose file does not name them."""
    sizes = {size for shape in _frame_shapes(request) for size in shape[1:]}
    if not (request.needs_classes and sizes and (model := _hub_model(request))):
        return None
    tokens = ctc_tokens(request.work, model)
    return tokens if tokens and len(tokens) in sizes else None


def _frame_shapes(request: Request) -> list[list[Dimension]]:
    """Of the outputs that have a vector for each frame."""
    return [list(spec.shape) for spec in request.hints.outputs if spec.shape and len(spec.shape) == 3]


def _rows(request: Request, folder: Folder, files: list[str], warnings: list[str]) -> dict[str, Sentence]:
    """By file, from the table that ``labels`` names, or else the folder's own. A classifier's has classes."""
    options = request.options
    stated = options.label_column or options.text_column
    columns = [stated] if stated else CLASS_COLUMNS if _classifies(request) else TRANSCRIPT_COLUMNS
    rows: dict[str, Sentence] = {}
    try:
        for table in _tables(request, folder):
            found = read_labels(table, files, columns, warnings.append)
            lacks = f"{table.name} has no column {' or '.join(map(repr, columns))}"
            if not found and (stated or options.label_files):
                raise InputError(lacks, "name the column of transcripts or classes in label_column")
            if not found and not (_classifies(request) and folder.subfolders):
                warnings.append(f"{lacks}, so it gives no score; name another in label_column")
            rows |= found
    except InputError as error:
        warnings += request.without_labels(error)
        return {}
    return rows


def _tables(request: Request, folder: Folder) -> Iterator[Table]:
    work = request.work
    if place := request.options.label_files:
        path, name = work.localize(place), without_secrets(place)
        if path.suffix.lower() == ".json" and path.is_file():  # NeMo's manifests are JSON Lines
            path = Path(shutil.copy(path, work.folder() / "manifest.jsonl"))
        yield Table(path, name)
        return
    for file in filter(is_metadata, folder.files):
        subfolder, _, name = file.rpartition("/")
        (path := work.folder() / name).write_bytes(folder.read(file))
        yield Table(path, folder.name_of(file), subfolder)


def _classifies(request: Request) -> bool:
    """A recognizer may also give a vector, of its lengths."""
    gives_scores = any(
        spec.dtype.startswith("float") and class_counts([spec]) for spec in request.hints.outputs
    )
    return bool(request.classes.counts) and (gives_scores or not _frame_shapes(request))


def _class_labels(
    request: Request, folder: Folder, files: list[str], rows: dict[str, Sentence], warnings: list[str]
) -> tuple[np.ndarray | None, list[str] | None]:
    """A classifier's labels, and its classes where subfolders tell them."""
    if not _classifies(request):
        return None, None
    if not rows:
        return subfolder_labels(request, folder, subfolders_of(files), warnings)
    try:
        if missing := [file for file in files if file not in rows]:
            raise InputError(f"{folder.name} has no label for {first_few(missing)}", "label every clip")
        return from_column(
            [rows[file] for file in files], request.classes, f"the table of {folder.name}"
        ), None
    except InputError as error:
        warnings += request.without_labels(error)
        return None, None


def _transcripts(
    request: Request, data: Dataset, files: list[str], rows: dict[str, Sentence], warnings: list[str]
) -> list[str | None] | None:
    """``None`` for a clip that has none. A folder's own are no fault where the model writes no words."""
    if not rows or _classifies(request):
        return None
    task = getattr(request.options, "model_task", None)
    writes = task == "ctc" or (task is None and bool(data.classes and _frame_shapes(request)))
    if not (writes or request.has_metric or request.options.label_files):
        warnings.append(
            f"the transcripts of {data.name} were not used, since only a CTC model with known tokens is "
            "scored on them"
        )
        return None
    transcripts = [rows[file].label or None if file in rows else None for file in files]
    if missing := [file for file, text in zip(files, transcripts, strict=True) if text is None]:
        warnings.append(f"without a transcript, so left out of the score: {first_few(missing)}")
    return transcripts if any(transcripts) else None


def _prepared(
    request: Request, recipe: AudioRecipe | None, folder: Folder, files: list[str], versions: list[list[str]]
) -> Dataset:
    arrays: Iterator[Prepared]
    if function := user_function(request):
        how = function_key(request, function)
        clips = read_ahead(partial(read_clip, folder), files)
        arrays = map(partial(_by_function, request, function), clips, map(folder.name_of, files))
    else:
        assert recipe
        target = audio_input(recipe, request.required, request.shapes)

        def prepare(file: str) -> Prepared:
            clip = read_clip(folder, file, target.recipe.sample_rate, target.samples)
            return target.prepare(clip, folder.name_of(file))

        arrays, how = read_ahead(prepare, files), [repr(target)]
    samples = [Sample(as_utf8(file)) for file in files]
    key = [versions, *library_versions(), *how]
    data = prepared_dataset(request, samples, arrays, key, series=[folder.name, *how[:1]], clips=True)
    if recipe and not isinstance(request.options.preprocess, dict):
        return data.changed(recipe=recipe.model_dump(mode="json", exclude_unset=True))
    return data


def _by_function(request: Request, function: Callable[..., object], clip: Clip, name: str) -> Prepared:
    """A function is taken to give the model the whole clip."""
    feed = call_function(request, lambda waveform: function(waveform, clip.sample_rate), clip.waveform, name)
    return feed, Duration(clip.seconds, clip.seconds)


def _cut(data: Dataset) -> list[str]:
    durations = [sample.duration for sample in data.samples or () if sample.duration]
    cut = [duration for duration in durations if duration.clip_s > duration.input_s + _SLACK_S]
    if not cut:
        return []
    return [f"{len(cut)} of the {len(data)} clips of {data.name} were cut to {cut[0].input_s:.4g} seconds"]
