"""What a model's outputs mean.

The evidence counts in this order: the user's word, what an earlier check settled for the source model, the
file's metadata, and the shapes and values. Labels say the kind of task, and choose among layouts that fit.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from airflow_edge_provider.accuracy.gate import AccuracyOptions, name_of
from airflow_edge_provider.accuracy.heads.base import Clues, Decoder, UsersFunction
from airflow_edge_provider.accuracy.heads.choose import UnclearHeadError, choose_head
from airflow_edge_provider.accuracy.heads.decoder import HeadDecoder
from airflow_edge_provider.accuracy.heads.head import LAYOUTS, OBJECT_TASKS, Head
from airflow_edge_provider.accuracy.output_roles import GUESS, POSSIBLE, Role, holds_classes, roles_of
from airflow_edge_provider.accuracy.tasks.base import Evaluator, GroundTruth
from airflow_edge_provider.accuracy.tasks.catalog import TASKS
from airflow_edge_provider.accuracy.tasks.detection import DetectionEvaluator
from airflow_edge_provider.accuracy.tasks.segmentation import SegmentationEvaluator
from airflow_edge_provider.accuracy.tasks.shapes import InstanceEvaluator, OrientedEvaluator, PoseEvaluator
from airflow_edge_provider.accuracy.tasks.vectors import (
    ClassificationEvaluator,
    EmbeddingEvaluator,
    RegressionEvaluator,
)
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.data.axes import Hints
from airflow_edge_provider.data.functions import load_function
from airflow_edge_provider.data.samples import SHAPE_TASKS
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Meaning

# Ultralytics' tasks and transformers' architectures.
_METADATA = {
    "classification": re.compile(r"classify|classification|.*For(Image|Audio)Classification"),
    "detection": re.compile(r"detect|detection|.*ForObjectDetection"),
    "segmentation": re.compile(r"semantic|segmentation|.*ForSemanticSegmentation"),
    "embedding": re.compile(r"embedding"),
    "regression": re.compile(r"regression"),
}
_OBJECT_EVALUATORS = {
    "detection": DetectionEvaluator,
    "pose": PoseEvaluator,
    "instance_segmentation": InstanceEvaluator,
    "oriented_detection": OrientedEvaluator,
}
_LABELLED_TASKS = {"boxes": OBJECT_TASKS, "masks": ("segmentation",)}
_BY_FILE, _BY_LABELS = "from the file's metadata", "from the labels"
_UNSURE = "unsure (set model_task)"
_NAME_THE_TASK = "set model_task, or set it to values if they are only numbers"
_EXAMPLES = 16  # runs whose values are looked at
_TARGET_SIZES = "orig_target_sizes"  # the input by which the original RT-DETR scales its boxes


@dataclass
class Reading:
    task: str | None = None
    outputs: tuple[str, ...] = ()  # that the task's figures come from
    inferred: str | None = None
    decoder: Decoder | None = None
    evaluator: Callable[[GroundTruth], Evaluator] | None = None
    class_outputs: set[str] = field(default_factory=set)  # whose top classes must agree
    unsure: bool = False
    # Outputs whose meaning neither the evidence nor the user gave, and what would give it.
    unknown: set[str] = field(default_factory=set)
    remedy: str = _NAME_THE_TASK
    head_unconfirmed: bool = False  # neither the user nor the file says that it is this detector

    @classmethod
    def of_objects(cls, decoder: Decoder, inferred: str | None = None) -> Reading:
        evaluator = partial(_OBJECT_EVALUATORS[decoder.task], decoder=decoder)
        return cls(decoder.task, decoder.outputs, inferred, decoder, evaluator)

    @property
    def meaning(self) -> Meaning | None:
        """For a check on the same labelled data."""
        if self.unsure or not self.task:
            return None
        name, head = (self.decoder.name, self.decoder.head) if self.decoder else (None, None)
        return Meaning(
            model_task=self.task,
            decode=name,
            head=head and head.to_mapping(),
            inferred=self.inferred,
            with_labels=True,
        )


def read_outputs(
    runs: Sequence[Feed], options: AccuracyOptions, truth: GroundTruth, settled: Meaning | None = None
) -> Reading:
    """From the source model's first runs. ``InputError`` where they do not fit the user's word or labels."""
    runs = [run for run in runs if run.keys() == runs[0].keys()]
    return _Reader(runs, options, truth).read(settled) if runs else Reading()


def clues_of(runs: Sequence[Feed], options: AccuracyOptions, truth: GroundTruth) -> Clues:
    return _Reader(runs, options, truth).clues()


class _Reader:
    def __init__(self, runs: Sequence[Feed], options: AccuracyOptions, truth: GroundTruth) -> None:
        self._runs, self._options, self._truth = runs, options, truth
        self._examples = {name: _example(runs, name) for name in runs[0]}
        self._known_roles: dict[tuple[str, bool], list[Role]] = {}
        self._labelled_tasks = _LABELLED_TASKS.get(truth.label_kind or "", ())
        self._hints = truth.data.hints if truth.data is not None else Hints()
        said = self._hints.stated_task or ""
        by_pattern = (task for task, pattern in _METADATA.items() if pattern.fullmatch(said))
        self._by_file = SHAPE_TASKS.get(said) or next(by_pattern, None)

    def read(self, settled: Meaning | None) -> Reading:
        options, labelled = self._options, self._labelled_tasks
        stated = options.model_task or ("detection" if options.decode else None)
        # The user's metric may read any labels.
        if stated and labelled and stated not in labelled and not (stated == "values" and options.metric):
            kind = self._truth.label_kind
            raise InputError(f"model_task is {stated}, but the labels are {kind}", "correct one of them")
        # What an earlier check inferred from the outputs alone gives way to this.
        recognized = None if stated or labelled else self._recognized()
        if recognized and (not settled or settled.inferred):
            return self._with_unknown(recognized)
        if settled and (reading := self._as_settled(settled)):
            by_user = bool(stated) or not settled.inferred
            return reading if by_user else self._with_unknown(reading)
        if stated:
            return self._as_task(stated, None)
        if labelled:
            return self._with_unknown(self._as_task(labelled[0], _BY_LABELS))
        return self._with_unknown(recognized or self._infer())

    def _recognized(self, stated: str | None = None) -> Reading | None:
        for task in [stated] if stated else TASKS:
            if found := TASKS[task].recognize(self._examples, self._truth, stated=bool(stated)):
                if self._truth.label_kind and not self._options.metric:
                    TASKS[task].check_labels(self._truth, self._examples[found.output])
                evaluator = partial(TASKS[task], output=found.output)
                return Reading(task, (found.output,), None if stated else found.grounds, evaluator=evaluator)
        return None

    def _as_settled(self, settled: Meaning) -> Reading | None:
        """``None`` where tonight's options, labels or outputs say otherwise."""
        task, options = settled.model_task, self._options
        if options.model_task not in (None, task) or task not in (self._labelled_tasks or [task]):
            return None
        # What the values alone showed, labels may correct.
        if settled.inferred and self._truth.label_kind and not settled.with_labels:
            return None
        # Where a file has another head than its source, ``decode`` states the source's.
        if options.decode and options.decode != settled.decode and not settled.reference_head:
            return None
        with suppress(InputError):
            if settled.head and settled.decode:
                decoder = HeadDecoder(settled.decode, Head.model_validate(settled.head), self.clues())
                return Reading.of_objects(decoder, settled.inferred)
            if task not in OBJECT_TASKS:
                return replace(self._as_task(task, None), inferred=settled.inferred)
        return None

    def _infer(self) -> Reading:
        by_file = self._by_file
        if by_file and by_file not in OBJECT_TASKS and (reading := self._as_arrays(by_file, _BY_FILE)):
            return reading
        try:
            return self._as_objects("from its values")
        except InputError as error:
            if by_file in OBJECT_TASKS:
                return _unknown(error.cause, error.remedy)
            reading = self._as_arrays(None, None)
            if isinstance(error, UnclearHeadError) and (not reading or error.fits):
                return _unknown(error.cause, f"for a detector, {error.remedy}; else {_NAME_THE_TASK}")
        return reading or _unknown("no task's outputs look like these", _NAME_THE_TASK)

    def _as_task(self, task: str, grounds: str | None) -> Reading:
        """``grounds`` says how the task is known, unless the user gave it."""
        if task == "values":
            return Reading(task)
        if task in OBJECT_TASKS:
            return self._as_objects(grounds or "from its values")
        if reading := self._recognized(task) if task in TASKS else self._as_arrays(task, grounds):
            return reading
        found = ", ".join(f"{name} {a.dtype}{list(a.shape)}" for name, a in self._runs[0].items())
        raise InputError(
            f"the model's outputs ({found}) cannot be read as {task}", "correct model_task or the labels"
        )

    def _as_objects(self, grounds: str) -> Reading:
        decode, task = self._options.decode, self._options.model_task
        if callable(decode) or (isinstance(decode, str) and decode not in LAYOUTS):
            function = decode if callable(decode) else load_function(decode)
            return Reading.of_objects(UsersFunction(name_of(decode), tuple(self._runs[0]), function))
        clues, inferred = self.clues(), None
        if isinstance(decode, dict):
            name, head = "mapping", Head.model_validate(decode)
            renamed = self._hints.source_names.items()
            head = head.renamed({old: new for new, old in renamed if old not in self._examples})
        else:
            labelled = self._truth.samples if self._truth.label_kind == "boxes" else ()
            (name, head, description), by_labels = choose_head(clues, decode, labelled)
            grounds = _BY_FILE if self._by_file in OBJECT_TASKS or clues.head_name else grounds
            inferred = f"{_BY_LABELS if by_labels else grounds}: {description}"
        decoder = HeadDecoder(name, head.boxes_only() if task == "detection" else head, clues)
        unconfirmed = not (decode or clues.described or clues.head_name)
        return replace(Reading.of_objects(decoder, inferred), head_unconfirmed=unconfirmed)

    def clues(self) -> Clues:
        truth, stated, by_file = self._truth, self._options.model_task, self._by_file
        hints = self._hints
        # To judge only its boxes, a pose model must still be read as one.
        task = by_file if by_file in OBJECT_TASKS and stated in (None, "detection") else stated
        return Clues(
            self._runs,
            task=task or ("detection" if truth.label_kind == "boxes" else None),
            class_count=len(truth.class_names) or None,
            input_size=truth.input_size,
            head_name=hints.stated_head or "",
            keypoint_shape=hints.keypoint_shape,
            described=by_file in OBJECT_TASKS,
            row_units=_units_by_target_size(truth),
        )

    def _roles(self, name: str, *, by_name: bool = False) -> list[Role]:
        """A vague name is evidence only in a file that states its architecture, which fixes its meaning."""
        by_name = by_name or bool(self._hints.stated_task)
        if (name, by_name) not in self._known_roles:
            said = self._hints.source_names.get(name, name)
            roles = roles_of(said, self._examples[name], self._truth, by_name=by_name)
            self._known_roles[name, by_name] = sorted(roles)
        return self._known_roles[name, by_name]

    def _all_roles(self, wanted: str | None) -> dict[str, list[Role]]:
        """Once other evidence gives the task, names may say which output holds its answers."""
        plain, named = (
            {name: self._roles(name, by_name=by_name) for name in self._examples} for by_name in (False, True)
        )
        if wanted:
            return named
        first, second = _likeliest(plain, None), _likeliest(named, None)
        known = "classification" if self._truth.labels is not None else None  # or scoring them fails
        known = first[0].task if first and first[0].doubt < GUESS else known
        return named if second and second[0].task == known else plain

    def _as_arrays(self, wanted: str | None, grounds: str | None) -> Reading | None:
        examples = self._examples
        roles = self._all_roles(wanted)
        if not (choice := _likeliest(roles, wanted)):
            return None
        (doubt, task, reason), name = choice
        unsure = not wanted and doubt == GUESS
        class_outputs = _class_outputs(roles, task, name, known=bool(wanted))
        if not wanted:
            grounds = f"{_UNSURE}: {reason}" if unsure else reason
        names = [name]
        if task == "regression":  # its columns may lie in several outputs
            others = (other for other in examples if other != name and other not in class_outputs)
            names += [other for other in others if _holds_columns(examples[other], roles[other])]
        evaluator = _evaluator(task, names, examples[name])
        return Reading(task, tuple(names), grounds, None, evaluator, class_outputs, unsure)

    def _with_unknown(self, reading: Reading) -> Reading:
        """An inferred task vouches only for its own outputs, and for others that show what they are."""
        if reading.unsure:
            return replace(reading, unknown=set(self._examples))
        others = self._examples.keys() - {*reading.outputs}
        unknown = {name for name in others if all(role.doubt >= GUESS for role in self._roles(name))}
        remedy = f"set model_task to {reading.task} if close values will do for them"
        return replace(reading, unknown=unknown, remedy=remedy)


def _unknown(why: str, remedy: str) -> Reading:
    return Reading(
        inferred=f"{_UNSURE}: {why}, so only their values are compared", unsure=True, remedy=remedy
    )


def _units_by_target_size(truth: GroundTruth) -> str | None:
    """Such boxes are in the original's pixels where the model is fed the original's size."""
    data = truth.data
    if data is None or all(spec.name != _TARGET_SIZES for spec in data.inputs):
        return None
    for index, sample in enumerate(truth.samples):
        if (seen := sample.geometry) and (seen.width, seen.height) != (seen.input_width, seen.input_height):
            fed = data.subset([index]).batches()[0][_TARGET_SIZES].ravel()[:2].tolist()
            return "original" if fed == [seen.width, seen.height] else None
    return None


def _likeliest(roles: Mapping[str, Sequence[Role]], wanted: str | None) -> tuple[Role, str] | None:
    """The model's task, and the output that holds its answers."""
    choices = [
        (role, name)
        for name, found in roles.items()
        for role in found
        if role.task == wanted or (not wanted and role.doubt < POSSIBLE)
    ]
    # Among equals, the first output; but a classifier often gives its embedding too.
    return min(
        choices,
        key=lambda choice: (choice[0].doubt == POSSIBLE, choice[0].task == "embedding", choice[0].doubt),
        default=None,
    )


def _class_outputs(roles: Mapping[str, Sequence[Role]], task: str, chosen: str, *, known: bool) -> set[str]:
    names = {
        name
        for name, found in roles.items()
        if any(role.task == "classification" and role.doubt < POSSIBLE for role in found)
    }
    if task == "classification":
        return names | {chosen}
    if known:  # what was only a guess for the other outputs is now a poor one
        return {name for name in names - {chosen} if roles[name][0].doubt < GUESS}
    return names


def _holds_columns(array: np.ndarray, roles: Sequence[Role]) -> bool:
    is_vector = array.dtype.kind == "f" and array.size > 0 and sum(size > 1 for size in array.shape[1:]) <= 1
    return is_vector and (roles[0].task == "regression" or roles[0].doubt >= GUESS)


def _example(runs: Sequence[Feed], name: str) -> np.ndarray:
    arrays = [np.atleast_1d(run[name]) for run in runs[:_EXAMPLES]]
    return np.concatenate([array for array in arrays if array.shape[1:] == arrays[0].shape[1:]])


def _evaluator(
    task: str, names: Sequence[str], example: np.ndarray
) -> Callable[[GroundTruth], Evaluator] | None:
    name = names[0]
    if task == "segmentation":
        return partial(
            SegmentationEvaluator, output=name, example=example, holds_classes=holds_classes(example)
        )
    if task == "classification":
        one_vector = example.dtype.kind == "f" and sum(size > 1 for size in example.shape[1:]) == 1
        return partial(ClassificationEvaluator, output=name) if one_vector else None
    if task == "embedding":
        return partial(EmbeddingEvaluator, output=name)
    return partial(RegressionEvaluator, outputs=names)
