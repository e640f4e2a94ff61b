"""The options of every step that takes data. Steps mix them in, so this module imports no numpy."""

from __future__ import annotations

import difflib
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
)

from airflow_edge_provider.data.audio.recipe import AudioRecipe, is_for_audio
from airflow_edge_provider.data.images.recipe import PRESETS, Recipe
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.options import NOT_FOR_GENAI, Flag, Location
from airflow_edge_provider.validation import validated

# What a step does with data: run a few samples, set ranges, or judge accuracy.
Use = Literal["inputs", "calibration", "validation"]
NO_LABELS = "none"

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE = re.compile(
    r".*\.(onnx|ort|tflite|engine|plan|pt[h2]?|ckpt|pkl|pb|keras|h5|hdf5|safetensors|json)", re.I
)


def is_hub_id(text: str, folder: Path = Path()) -> bool:
    """Whether the text names a model on Hugging Face. A path that starts in ``folder`` comes first."""
    looks_so = _HUB_ID.fullmatch(text) and not _FILE.fullmatch(text)
    return bool(looks_so) and not os.path.exists(folder / text.partition("/")[0])


def _names_a_recipe(text: str, folder: Path) -> bool:
    return text in PRESETS or is_hub_id(text, folder)


def _axis(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("an axis is a number from 0, or none")
    return None if isinstance(value, str) and value.lower() in ("none", "null") else value


def _as_text(value: Any) -> Any:
    """Paths, and class names that are numbers."""
    if isinstance(value, list | tuple):
        return [str(item) for item in value]
    return str(value) if isinstance(value, os.PathLike) or hasattr(value, "storage_options") else value


def _checked(preprocess: str | dict[str, Any] | None) -> str | dict[str, Any] | None:
    if isinstance(preprocess, dict):
        try:
            if is_for_audio(preprocess):
                return validated(AudioRecipe, preprocess).model_dump(mode="json", exclude_unset=True)
            recipe = validated(Recipe, preprocess)
        except InputError as error:
            raise ValueError(f"{error.cause}; {error.remedy}") from None
        # What the preset adds is left to it, since it may depend on the model.
        added = PRESETS.get(recipe.preset or "", {}).keys() - preprocess.keys()
        return recipe.model_dump(mode="json", exclude_unset=True, exclude=added)
    if preprocess and preprocess not in PRESETS and is_hub_id(preprocess):
        for preset in difflib.get_close_matches(preprocess.lower(), PRESETS, n=1, cutoff=0.75):
            raise ValueError(f"did you mean {preset!r}?")
    return preprocess


class DataOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    batch_axes: Annotated[
        dict[str, Annotated[NonNegativeInt | None, BeforeValidator(_axis)]],
        NOT_FOR_GENAI,
        Flag("axes", "NAME=AXIS"),
    ] = Field(
        {},
        description="The axis that counts samples, or none, by input or output name. Default: inferred.",
    )
    preprocess: Annotated[
        str | dict[str, Any] | None,
        BeforeValidator(_as_text),
        AfterValidator(_checked),
        Location(is_name=_names_a_recipe),
        NOT_FOR_GENAI,
    ] = Field(
        None,
        description="For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or "
        "folder, a mapping, or package.module:function.",
    )
    labels: Annotated[
        str | None,
        BeforeValidator(_as_text),
        Location(is_name=lambda text, _: text == NO_LABELS),
        NOT_FOR_GENAI,
    ] = Field(
        None,
        description="For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of "
        "masks. For audio: a table of transcripts or classes. Or none.",
    )
    classes: Annotated[
        str | list[str] | None, BeforeValidator(_as_text), Location(), Flag("names"), NOT_FOR_GENAI
    ] = Field(
        None,
        description="The model's classes in order: a list, a text file with one on each line, an "
        "Ultralytics data.yaml, or a speech recognizer's vocab.json.",
    )
    max_samples: Annotated[PositiveInt | None, NOT_FOR_GENAI] = Field(
        None, description="Use only this many of validation or inputs: a seeded sample, even across classes."
    )
    text_column: str | None = Field(
        None,
        description="The column of sentences. Default: text, sentence, sentence1 or query; for words, "
        "tokens or words.",
    )
    text_pair_column: Annotated[str | None, NOT_FOR_GENAI] = Field(
        None,
        description="The column of each pair's second text, or none. Default: text_pair or sentence2, or "
        "passage beside query.",
    )
    label_column: str | None = Field(
        None,
        description="The column of labels. Default: label or relevance; for words, ner_tags or tags; for "
        "speech, transcription.",
    )

    @property
    def label_files(self) -> str | None:
        return None if self.labels == NO_LABELS else self.labels

    def data_options(self) -> dict[str, Any]:
        """For another step that reads the same data."""
        return {name: getattr(self, name) for name in DataOptions.model_fields}
