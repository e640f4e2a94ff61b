"""What every task's evaluator is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from airflow_edge_provider.accuracy.heads.base import Detections
from airflow_edge_provider.accuracy.scoring import Scores
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.records import damage

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset
    from airflow_edge_provider.data.samples import Geometry, Sample

WORST_SAMPLES = 4


@dataclass(frozen=True)
class GroundTruth:
    """What is known of the samples besides the outputs."""

    data: Dataset | None = None
    labels: np.ndarray | None = None
    label_kind: str | None = None  # a ``LabelKind``; None where nothing is to be scored
    # Where the reference is another model, such as a baseline: the samples as they were prepared for it.
    reference_data: Dataset | None = None

    @property
    def of_reference(self) -> GroundTruth:
        """With the reference's own tokens and classes."""
        return self if self.reference_data is None else GroundTruth(self.reference_data)

    @property
    def samples(self) -> Sequence[Sample]:
        return (self.data.samples if self.data is not None else None) or ()

    @property
    def class_names(self) -> Sequence[str]:
        return (self.data.classes if self.data is not None else None) or ()

    def geometry(self, index: int) -> Geometry | None:
        return self.samples[index].geometry if self.samples else None

    @property
    def input_size(self) -> tuple[int, int] | None:
        """The width and height of the model's images, where all have one size."""
        if sizes := {(seen.input_width, seen.input_height) for s in self.samples if (seen := s.geometry)}:
            return sizes.pop() if len(sizes) == 1 else None
        shapes = (spec.shape for spec in (self.data.inputs if self.data is not None else ()))
        for shape in (shape for shape in shapes if shape and len(shape) == 4):
            height, width = shape[2:] if shape[1] in (1, 3) else shape[1:3]
            if isinstance(width, int) and isinstance(height, int) and {shape[1], shape[3]} & {1, 3}:
                return width, height
        return None

    def for_metric(self) -> object:
        """The labels as the user's metric gets them."""
        if self.label_kind in ("boxes", "masks"):
            return [sample.boxes or sample.mask() for sample in self.samples]
        if self.label_kind == "text":
            return [sample.label for sample in self.samples]
        return self.labels

    def sample_name(self, index: int) -> str:
        return self.samples[index].name if self.samples else f"sample {index}"

    def class_name(self, number: int) -> str:
        names = self.class_names
        return names[number] if 0 <= number < len(names) else f"class {number}"


# One model's answer for one sample: objects in the original image, a map of classes, or words,
# plain or in parts that the page marks.
Answer = Detections | np.ndarray | str | damage.Answer


class Changed(NamedTuple):
    change: float
    sample: int
    reference: Answer
    candidate: Answer


class ClassAgreement(NamedTuple):
    agreement: float
    found: int  # how often the reference gave the class: boxes, or samples


@dataclass
class Evaluation:
    agreement: float | None = None
    what: str = ""  # the agreement's name in a sentence
    error: float | None = None
    by_class: dict[int, ClassAgreement] = field(default_factory=dict)
    scores: Scores | None = None
    blank: bool = False  # the reference found nothing


class Evaluator:
    """Running figures of two models' outputs."""

    def __init__(self, truth: GroundTruth) -> None:
        self.truth = truth
        self.worst: list[Changed] = []

    def add(self, reference: Feed, candidate: Feed, samples: range) -> None:
        """One run, and the positions of its samples in the data."""
        raise NotImplementedError

    def result(self) -> Evaluation:
        raise NotImplementedError

    def class_name(self, number: int) -> str:
        return self.truth.class_name(number)

    def _note(self, change: float, sample: int, reference: Answer, candidate: Answer) -> None:
        if change > 0:
            self.worst.append(Changed(float(change), sample, reference, candidate))
            self.worst = sorted(self.worst, key=lambda changed: -changed.change)[:WORST_SAMPLES]


class Recognized(NamedTuple):
    output: str  # that holds the answers
    grounds: str  # such as "from the file's metadata"


class TaskEvaluator(Evaluator):
    """All that is particular to a task with one output. ``tasks/catalog.py`` lists them.

    It recognizes its models, scores the labels itself, and gives the agreement that decides; of the values,
    only their scale is limited. Outputs come without their padded positions. Against a baseline, the two
    may differ in shape: read the reference's with ``truth.of_reference``.
    """

    task: ClassVar[str]

    def __init__(self, truth: GroundTruth, output: str) -> None:
        super().__init__(truth)
        self._output = output

    @classmethod
    def recognize(cls, examples: Feed, truth: GroundTruth, *, stated: bool) -> Recognized | None:
        """From some values of each output, the data, and ``truth.data.hints``.

        ``None`` without evidence for this task. Where it is ``stated``, any output that fits will do, and
        an ``InputError`` may say what is missing.
        """
        raise NotImplementedError

    @classmethod
    def check_labels(cls, truth: GroundTruth, example: np.ndarray) -> None:
        """Raise ``InputError`` for labels that it cannot score with this output, before any job starts."""
