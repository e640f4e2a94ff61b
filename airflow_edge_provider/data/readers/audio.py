"""Audio clips from a folder."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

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
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.folders import Folder, one_file, read_ahead
from airflow_edge_provider.data.hub_audio import extractor_config
from airflow_edge_provider.data.images.recipe import PRESETS
from airflow_edge_provider.data.labels import first_few
from airflow_edge_provider.data.readers.audio_labels import (
    class_labels,
    hub_model,
    hub_tokens,
    table_rows,
    transcripts_of,
)
from airflow_edge_provider.data.readers.folders import (
    INPUT_SAMPLES,
    list_folder,
    subfolders_of,
)
from airflow_edge_provider.data.readers.prepared import (
    as_listing,
    call_function,
    function_key,
    labelled,
    labelled_with_text,
    prepared_dataset,
    user_function,
)
from airflow_edge_provider.data.readers.request import Request
from airflow_edge_provider.data.samples import Duration, Prepared, Sample
from airflow_edge_provider.errors import InputError, StoreError, as_utf8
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
    rows = table_rows(request, folder, files, warnings) if request.needs_labels else {}
    # The folder's own table chooses no clips, since a baseline runs the same ones without reading it.
    if rows and request.options.label_files:
        if unlisted := [file for file in files if file not in rows]:
            warnings.append(f"left out of {folder.name}, as labels lacks them: {first_few(unlisted)}")
        files = [file for file in files if file in rows]
    labels, classes = class_labels(request, folder, files, rows, warnings)
    chosen = request.sample(files, subfolders_of(files), INPUT_SAMPLES)
    files = [files[index] for index in chosen]
    versions = as_listing([file, folder.version(file)] for file in files)
    data = _prepared(request, recipe, folder, files, versions)
    data = data.changed(classes=classes or data.classes or hub_tokens(request))
    transcripts = transcripts_of(request, data, files, rows, warnings)
    data = data.changed(warnings=[*warnings, *_cut(data)])
    if transcripts:
        return labelled_with_text(data, transcripts, versions)
    return labelled(data, None if labels is None else labels[chosen], versions)


def seconds_by_shape(request: Request) -> float | None:
    """The audio in one sample of the request's ``shapes``, for arrays or random data.

    ``None`` unless the options or the model say how it hears.
    """
    given = request.options.preprocess
    may_hear = any(spec.dtype.startswith("float") and len(spec.shape or ()) < 4 for spec in request.required)
    if not (is_for_audio(given) if isinstance(given, dict) else may_hear and hub_model(request)):
        return None
    try:
        target = audio_input(_recipe(request), request.required, request.shapes)
    except (InputError, StoreError):  # the timing stands without it
        return None
    return target.samples and target.samples / target.recipe.sample_rate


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


def _recipe(request: Request) -> AudioRecipe:
    given = request.options.preprocess
    if isinstance(given, dict) and is_for_audio(given):
        return AudioRecipe.model_validate(given)
    if isinstance(given, dict) or given in PRESETS:
        raise InputError(f"{request.name} holds audio, and preprocess is for images", _SET_PREPROCESS)
    if (model := hub_model(request)) is None:
        raise InputError(
            f"{request.name} holds audio, and preprocess does not say how it becomes the model's input",
            _SET_PREPROCESS,
        )
    name = without_secrets(model)
    if (config := extractor_config(request.work, model)) is None:
        raise InputError(f"{name} has no feature extractor for audio", _SET_PREPROCESS)
    return recipe_of(config, name)


def _prepared(
    request: Request, recipe: AudioRecipe | None, folder: Folder, files: list[str], versions: bytes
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
    key = [versions.decode(), *library_versions(), *how]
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
