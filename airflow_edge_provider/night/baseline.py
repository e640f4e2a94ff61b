"""A cell's baseline: which file it is, what it recorded, and how it is run beside tonight's model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_edge_provider.accuracy.gate import as_recorded
from airflow_edge_provider.accuracy.heads.head import LAYOUTS
from airflow_edge_provider.data.options import NO_LABELS
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.night.device_history import recent_points
from airflow_edge_provider.records import (
    Accuracy,
    Artifact,
    CellKey,
    Interface,
    Invocation,
    Loss,
    Value,
    words,
)
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.store.baselines import Baselines, Promotion
from airflow_edge_provider.store.history import Point, points_of
from airflow_edge_provider.store.store import age_key
from airflow_edge_provider.urls import redact

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset


class Baseline(Value):
    pinned: str  # an artifact's id
    usable: str | None = None  # the pinned artifact, or its rebuild
    problem: str | None = None  # why neither can run
    loss: Loss = Loss()
    invocations: list[str] = []  # its earlier accuracy checks in this cell: the first, then the newest
    profile_id: str | None = None  # of the night before it was pinned
    replaced: bool = False  # by tonight's file, which was promoted before any night had measured it

    def unable_to_run(self, problem: str) -> Baseline:
        return self.model_copy(update={"usable": None, "problem": problem})


def _replaced(promotions: list[Promotion]) -> Promotion | None:
    """The baseline before the current one, if no night has compared the two yet."""
    if len(promotions) < 2 or not promotions[-1].unconfirmed:
        return None
    return next((found for found in reversed(promotions) if not found.unconfirmed), promotions[-2])


def unconfirmed_promotion(work: Workspace, cell: CellKey, model: Artifact) -> Artifact | None:
    """A promoted file, other than tonight's, that must still be compared with the baseline before it."""
    promotions = _promotions(work, cell, model)
    if not _replaced(promotions):
        return None
    promoted = work.get(str(promotions[-1].artifact_id), Artifact)
    return None if promoted.sha256 == model.sha256 else promoted


def _promotions(work: Workspace, cell: CellKey, model: Artifact) -> list[Promotion]:
    key = repr(("promotions", cell.key, model.format, model.precision))
    return work.once(key, lambda: Baselines(work.store).for_candidate(cell, model))


def find_baseline(work: Workspace, cell: CellKey, model: Artifact) -> Baseline | None:
    if not (promotions := _promotions(work, cell, model)):
        return None
    promotion = promotions[-1]
    pinned = work.get(str(promotion.artifact_id), Artifact)
    replaced = _replaced(promotions) if pinned.sha256 == model.sha256 else None
    if replaced:
        promotion, pinned = replaced, work.get(str(replaced.artifact_id), Artifact)
    controls = [
        point.control_id
        for point in recent_points(work, cell)
        if point.baseline_sha256 == pinned.sha256 and age_key(point.night_id) > age_key(promotion.id)
    ]
    invocation_id, profile_id = promotion.invocation_id, promotion.profile_id
    if not invocation_id and (point := _last_run(work, cell, pinned)):
        control_id = point.control_id if point.baseline_sha256 == pinned.sha256 else None
        invocation_id, profile_id = control_id or point.invocation_id, point.profile_id
    return Baseline(
        pinned=pinned.id,
        usable=pinned.id,
        loss=promotion.loss,
        invocations=list(dict.fromkeys(filter(None, [invocation_id, *controls]))),
        profile_id=profile_id,
        replaced=replaced is not None,
    )


def _last_run(work: Workspace, cell: CellKey, pinned: Artifact) -> Point | None:
    """For a promotion that names no records: the last night on which the file was the cell's own model."""
    for night in work.store.index("night").rows():
        for _, point in points_of(night, {cell.key}):
            if point.sha256 == pinned.sha256 and point.status == "ok":
                return point
    return None


def interface_of(step: InvokeStep, data: Dataset | None) -> Interface:
    """With what the options only point to: a preprocessor's configuration, and the names of the classes."""
    recipe = data.recipe if data is not None else None
    classes = None
    if data is not None:
        classes = data.classes or [name for _, name in sorted(data.categories.items())] or None
    return Interface(
        preprocess=recipe or redact(step.preprocess),
        batch_axes=step.batch_axes,
        model_task=step.model_task,
        decode=as_recorded(step.decode) if step.decode else None,
        classes=classes,
    )


def own_interface(
    baseline: Artifact, earlier: list[Invocation], model: Artifact, step: InvokeStep, tonight: Interface
) -> Interface:
    """The one that the baseline was pinned with. What no record tells is tonight's, where that can fit."""
    same_outputs = [spec.shape for spec in baseline.output_specs] == [
        spec.shape for spec in model.output_specs
    ]
    if conditions := next(filter(None, (invocation.conditions for invocation in earlier)), None):
        return (
            _with_users_word(conditions.interface, earlier[0], tonight)
            if same_outputs
            else conditions.interface
        )
    known: dict[str, object] = {}
    first = earlier[0] if earlier else None
    if first and (preprocess := first.settings.get("preprocess")) not in (None, redact(step.preprocess)):
        known["preprocess"] = preprocess
    if not same_outputs:
        accuracy = first.accuracy if first else None
        known |= {"classes": None, "decode": accuracy and accuracy.decode}
        known["model_task"] = accuracy and accuracy.model_task
    names = {spec.name for spec in (*baseline.input_specs, *baseline.output_specs)}
    known["batch_axes"] = {name: axis for name, axis in tonight.batch_axes.items() if name in names}
    return tonight.model_copy(update=known)


def _with_users_word(own: Interface, pinned: Invocation, tonight: Interface) -> Interface:
    """What the user says tonight also covers a baseline whose outputs were never understood."""
    accuracy = pinned.accuracy
    understood = accuracy and accuracy.model_task and not (accuracy.unsure or is_of_unknown_head(accuracy))
    if understood or own.decode or (own.model_task and not tonight.decode):
        return own
    return own.model_copy(update={"model_task": tonight.model_task, "decode": tonight.decode})


def interface_changes(own: Interface, tonight: Interface) -> list[str]:
    """The options that differ from the baseline's. Of two mappings, also the values that differ."""
    changes = []
    for name, was in own:
        now = getattr(tonight, name)
        is_told_elsewhere = name == "classes" and was and now and set(was) - set(now)  # as a lost class
        if was == now or is_told_elsewhere:
            continue
        values = []
        if isinstance(was, dict) and isinstance(now, dict):
            unset = dict.fromkeys(was | now, "default")
            values = words.differences(unset | was, unset | now)
        changes.append(f"{name} ({'; '.join(values)})" if values else name)
    return changes


def is_of_unknown_head(accuracy: Accuracy) -> bool:
    """Whether a detector's record names a layout, but not the head that it was read with."""
    return accuracy.decode in LAYOUTS and accuracy.head is None


def input_aliases(baseline: Artifact, model: Artifact) -> dict[str, str]:
    """The model's name for each input of the baseline that it renamed. They pair up in order."""
    ours, theirs = ([spec.name for spec in side.input_specs] for side in (baseline, model))
    old, new = [name for name in ours if name not in theirs], [name for name in theirs if name not in ours]
    return dict(zip(old, new, strict=True)) if len(old) == len(new) else {}


def own_options(
    options: Mapping[str, Any], own: Interface, tonight: Interface, aliases: Mapping[str, str]
) -> dict[str, Any]:
    """Tonight's data and settings, with the baseline's interface. The night scores its outputs later."""
    own_names = {alias: name for name, alias in aliases.items()}
    shapes = {own_names.get(name, name): shape for name, shape in (options.get("shapes") or {}).items()}
    changes = own.model_dump()
    if own.preprocess == tonight.preprocess:  # as it was given: records hold no URL's secret
        del changes["preprocess"]
    # Label files also choose the images.
    changes |= {"shapes": shapes, "labels": options.get("labels") or NO_LABELS}
    return {
        key: value for key, value in options.items() if key not in ("metric", "max_accuracy_drop")
    } | changes
