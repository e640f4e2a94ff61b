"""The size of image that a Hugging Face model is exported for."""

from __future__ import annotations

from contextlib import suppress

from airflow_edge_provider.data.hub import model_config
from airflow_edge_provider.data.images.recipe import recipe_of
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Shapes


def image_size(work: Workspace, model: str, shapes: Shapes) -> tuple[int, ...] | None:
    """The height and width in ``shapes``, or else its image processor's."""
    if stated := [shape for shape in shapes.values() if len(shape) == 4]:
        return tuple(stated[0][2:])
    if config := model_config(work, model, "preprocessor_config.json"):
        with suppress(InputError):  # the model's own configuration may state a size
            return recipe_of(config, model).default_size
    return None
