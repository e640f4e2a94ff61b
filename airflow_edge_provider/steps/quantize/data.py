"""The data of a quantize step: what calibrates, and what checks. No sample does both."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import chain

from airflow_edge_provider.data.axes import Hints, hints_for
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.load import load_dataset
from airflow_edge_provider.data.options import Use
from airflow_edge_provider.data.synthetic import random_dataset
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Artifact, Code, message
from airflow_edge_provider.steps.held_out import Split, keep_apart, within_build_limit
from airflow_edge_provider.steps.quantize.options import USES, QuantizeOptions

_RANDOM_SAMPLES = 8


def load_given(work: Workspace, step: QuantizeOptions, source: Artifact, use: Use) -> Dataset | None:
    place, hints = getattr(step, use), hints_for(source, step.batch_axes)
    return place and load_dataset(
        work,
        place,
        source.input_specs,
        options=step,
        use=use,
        shapes=step.shapes,
        hints=hints,
        any_size=lambda: True,
    )


def load_data(work: Workspace, step: QuantizeOptions, source: Artifact) -> Split:
    hints = hints_for(source, step.batch_axes)
    given = [load_given(work, step, source, use) for use in USES]
    data = _assign(step, source, hints, *given)
    warnings = [warning for dataset in given if dataset for warning in dataset.warnings]
    if step.first_recipe().kind == "qnn":
        _require_one_shape(data, step)
    validation, sampled = within_build_limit(data.validation, source)
    return replace(data, validation=validation, warnings=[*dict.fromkeys(warnings), *data.warnings, *sampled])


def _require_one_shape(data: Split, step: QuantizeOptions) -> None:
    """The NPU compiles for fixed shapes, and the file gets those of the first batch."""
    first = data.calibration.batches()[0]
    others = chain(data.calibration.batches(), data.validation.batches())
    shapes = chain(step.shapes.items(), ((name, a.shape) for batch in others for name, a in batch.items()))
    for name, shape in shapes:
        if name in first and tuple(shape) != first[name].shape:
            raise InputError(
                f"the NPU needs one shape for each input, but {name!r} has both "
                f"{list(first[name].shape)} and {list(shape)}",
                "give data of one size; for images and text, set it in shapes. For a batch of more than "
                "one, export the model with that size",
            )


def _assign(
    step: QuantizeOptions,
    source: Artifact,
    hints: Hints,
    calibration: Dataset | None,
    validation: Dataset | None,
) -> Split:
    ranks_layers = step.searches and calibration
    if not (step.first_recipe().calibrates or ranks_layers) and (real := validation or calibration):
        return Split(real, real, True, [])  # it calibrates on nothing
    if calibration:
        return keep_apart(calibration, validation)
    make_up = partial(random_dataset, source.input_specs, hints=hints, samples=_RANDOM_SAMPLES)
    if validation:
        shapes = {name: list(array.shape) for name, array in validation.example().items()}
        return Split(make_up(shapes=shapes), validation, True, [])
    calibration, validation = (make_up(shapes=step.shapes, seed=seed) for seed in (0, 1))
    warning = (
        "unverified: no calibration or validation data was given, so random data was used. "
        "This model is good for a speed estimate only"
    )
    return Split(calibration, validation, False, [message(Code.UNVERIFIED, warning)])
