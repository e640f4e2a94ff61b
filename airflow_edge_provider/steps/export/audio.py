"""What the export of a Hugging Face model of audio needs beside the model."""

from __future__ import annotations

import json

from airflow_edge_provider.data.audio.inputs import DECODER_REMEDY, decoder_inputs
from airflow_edge_provider.data.audio.recipe import recipe_of
from airflow_edge_provider.data.hub_audio import ctc_tokens, extractor_config
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.export.exporters.source import Audio
from airflow_edge_provider.steps.export.options import ExportOptions

ENCODER_ONLY = (
    "only the encoder was exported, so the figures leave out the decoder, and there is no word error rate"
)


def own_audio(work: Workspace, step: ExportOptions, model: str) -> Audio | None:
    """``None`` for a model that takes no audio."""
    if (config := extractor_config(work, model)) is None:
        return None
    if names := decoder_inputs([*step.shapes, *step.input_names, *(step.dynamic_axes or ())]):
        raise InputError(f"{names[0]!r} is an input of the decoder, which is not exported", DECODER_REMEDY)
    try:
        recipe = recipe_of(config, model)
    except InputError as error:
        remedy = "write a function that returns (model, example inputs); name it as package.module:function"
        raise InputError(error.cause, remedy) from error
    length = recipe.positions(round((recipe.default_seconds or 1) * recipe.sample_rate))
    shapes = {"waveform": [length], "whisper": [recipe.mel_bins, length], "kaldi": [length, recipe.mel_bins]}
    is_waveform = recipe.features == "waveform"
    return Audio(
        shape=shapes[recipe.features],
        any_length=is_waveform,
        masked=is_waveform and bool(config.get("return_attention_mask")),
    )


def token_metadata(work: Workspace, model: str) -> dict[str, str]:
    """A recognizer's tokens are the names of its classes."""
    tokens = ctc_tokens(work, model)
    return {"names": json.dumps(tokens, ensure_ascii=False)} if tokens else {}
