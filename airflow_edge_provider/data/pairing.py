"""Which tensor of one model is which of another, where a converter renamed them or moved their channels."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_edge_provider.data.shapes import Dimension, show
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Artifact, ModelFacts, TensorSpec
from airflow_edge_provider.records.details import Partner

# By rank: the orders of axes that move channels from first to last, or back.
_LAYOUTS = {3: [[0, 2, 1]], 4: [[0, 2, 3, 1], [0, 3, 1, 2]]}
_MAX_COLOURS = 4


def pair_tensors(ours: Sequence[TensorSpec], theirs: Sequence[TensorSpec]) -> dict[str, Partner]:
    """Our tensors' partners, by name. Equal names pair up; the rest by shape, and equal shapes in order."""
    own_names = {spec.name for spec in ours}
    named = {spec.name: spec for spec in theirs if spec.name in own_names}
    free = [spec for spec in theirs if spec.name not in own_names]
    pairs = {
        spec.name: Partner(name=spec.name, order=_order(spec, named[spec.name]) or [])
        for spec in ours
        if spec.name in named
    }
    for may_transpose in (False, True):
        for spec in (spec for spec in ours if spec.name not in pairs):
            for other in free:
                if (order := _order(spec, other)) is not None and (may_transpose or not order):
                    pairs[spec.name] = Partner(name=other.name, order=order)
                    free.remove(other)
                    break
    return pairs


def pair_inputs(model: Artifact | ModelFacts, reference: Artifact) -> dict[str, Partner]:
    """The reference's input for each of the model's, or ``InputError``."""
    pairs = pair_tensors(model.input_specs, reference.input_specs)
    if not len(pairs) == len(model.input_specs) == len(reference.input_specs):
        theirs, ours = (
            ", ".join(f"{spec.name} {show(spec.shape)}" for spec in side.input_specs)
            for side in (reference, model)
        )
        raise InputError(
            f"the reference takes {theirs}, but the model takes {ours}",
            "check it against the model that it was made from, exported at the same sizes",
        )
    return pairs


def _order(ours: TensorSpec, theirs: TensorSpec) -> list[int] | None:
    """The order of their axes that gives our shape: empty where none moves, ``None`` if none fits."""
    if ours.shape is None or theirs.shape is None:
        return []
    if len(ours.shape) != len(theirs.shape):
        return None
    for order in ([], *_LAYOUTS.get(len(ours.shape), [])):
        moved = [theirs.shape[axis] for axis in order] if order else theirs.shape
        if all(map(_may_equal, ours.shape, moved)):
            return order
    return None


def _may_equal(one: Dimension, other: Dimension) -> bool:
    if isinstance(one, int) and isinstance(other, int):
        return one == other
    size, name = (one, other) if isinstance(one, int) else (other, one)
    return not (isinstance(size, int) and name == "num_channels" and size > _MAX_COLOURS)
