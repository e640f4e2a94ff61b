"""What a step wants of a data set: for which model, and for which use."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from airflow_edge_provider.data.axes import Hints, named_axes
from airflow_edge_provider.data.classes import class_counts, read_classes
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.files import Files
from airflow_edge_provider.data.images.outlines import Wanted
from airflow_edge_provider.data.labels import ModelClasses
from airflow_edge_provider.data.layout import Group, required_inputs
from airflow_edge_provider.data.options import NO_LABELS, DataOptions, Use
from airflow_edge_provider.data.samples import SHAPE_TASKS, even_sample
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Shapes, TensorSpec
from airflow_edge_provider.urls import without_secrets

log = logging.getLogger(__name__)

CALIBRATION_SAMPLES = 512
MAX_ITEMS = 100_000  # files in a folder, sentences, or items from a function


@dataclass(frozen=True)
class Request:
    work: Files
    source: str
    inputs: Sequence[TensorSpec]
    shapes: Shapes
    hints: Hints
    options: DataOptions
    use: Use
    # For a model that declares no inputs: they follow from the arrays. ``inputs`` then has what is known.
    guess_inputs: Callable[[Sequence[Group]], Sequence[TensorSpec]] | None = None
    # Whether the step can do without the limit on a preprocessed set's size. Asked only of a larger one.
    any_size: Callable[[], bool] = bool

    @property
    def name(self) -> str:
        return without_secrets(self.source)

    @property
    def required(self) -> list[TensorSpec]:
        """The inputs that must be fed."""
        return required_inputs(self.inputs, self.hints)

    @property
    def needs_classes(self) -> bool:
        """Whether accuracy is judged on this data, so that the names of the classes are wanted."""
        instead = self.use == "calibration" and not getattr(self.options, "validation", None)
        return self.use == "validation" or instead

    @property
    def needs_labels(self) -> bool:
        """Whether its labels are wanted too."""
        return self.needs_classes and self.options.labels != NO_LABELS

    @property
    def key(self) -> str:
        """Equal for two requests of one step that would get the same samples."""
        given = (
            self.source,
            self.inputs,
            self.shapes,
            self.hints,
            self.options.data_options(),
            self.max_samples,
            self.wanted_shapes,
            self.model_task,
        )
        return repr((given, self.use, self.needs_classes, self._counts, self.has_metric, self.guess_inputs))

    @property
    def model_task(self) -> str | None:
        """As the user stated it."""
        return getattr(self.options, "model_task", None)

    @property
    def has_metric(self) -> bool:
        return getattr(self.options, "metric", None) is not None

    @property
    def wanted_shapes(self) -> Wanted:
        """What the model's objects may have beside their boxes."""
        stated, decode = (getattr(self.options, name, None) for name in ("model_task", "decode"))
        fields = decode if isinstance(decode, dict) else {}
        ranks = [len(spec.shape or ()) for spec in self.hints.outputs]
        task = (
            stated
            or ("pose" if "keypoints" in fields else "oriented_detection" if "angle" in fields else None)
            or SHAPE_TASKS.get(self.hints.stated_task or "")
            or ("instance_segmentation" if 3 in ranks and 4 in ranks else None)  # rows, and prototypes
        )
        count, values = self.hints.keypoint_shape or (0, 0)
        return Wanted(task if task in SHAPE_TASKS.values() else None, (count, values) if count else None)

    @property
    def _counts(self) -> set[int | None]:
        classifies = self.model_task in (None, "classification")
        return class_counts(self.hints.outputs) if classifies else set()

    @cached_property
    def classes(self) -> ModelClasses:
        given = self.options.classes if self.needs_classes else None
        if isinstance(given, str):
            given = read_classes(self.work.localize(given), without_secrets(given))
        scores_words = self.has_metric or any(spec.dtype == "string" for spec in self.hints.outputs)
        return ModelClasses(given or [], list(self.hints.class_names), self._counts, scores_words)

    def dataset(self, groups: Sequence[Group]) -> Dataset:
        """The arrays, checked against the model's inputs, and as yet without labels."""
        inputs, hints = self.inputs, self.hints
        if self.guess_inputs:
            inputs = self.guess_inputs(groups)
            hints = replace(hints, axes=named_axes(inputs) | self.options.batch_axes)
        data = Dataset.fit(groups, inputs, self.shapes, hints, self.name)
        return data.changed(classes=self.classes.given or self.classes.stated or None)

    def without_labels(self, error: InputError) -> list[str]:
        """Labels that cannot be read refuse validation data. Other data serves without them."""
        if self.use == "validation":
            raise InputError(error.cause, f"{error.remedy}; or set labels to {NO_LABELS}") from None
        return [f"the labels were not used: {error.cause}; {error.remedy}"]

    @property
    def max_samples(self) -> int | None:
        """The user's, which is not for calibration. A night's check reads ``inputs`` as it would that."""
        applies = self.use != "calibration" or getattr(self.options, "on_inputs", False)
        return self.options.max_samples if applies else None

    def most_samples(self, few: int | None = None) -> int | None:
        """``few`` is what the reader finds enough of ``inputs``. ``None`` is all."""
        own = {"calibration": CALIBRATION_SAMPLES, "inputs": few}.get(self.use)
        return min(filter(None, (self.max_samples, own)), default=None)

    def sample(self, keys: Sequence[str], classes: Sequence[str], few: int | None = None) -> list[int]:
        """The samples to use: all, or else the same number of each class."""
        count = min(len(keys), self.most_samples(few) or len(keys))
        check_items(count, self.name, "use fewer, or set max_samples")
        if count == len(keys):
            return list(range(count))
        log.info("Using %d of the %d samples of %s", count, len(keys), self.name)
        return even_sample(keys, classes, count)


def check_items(count: int, where: str, remedy: str = "use fewer samples") -> None:
    if count > MAX_ITEMS:
        raise InputError(f"{where} has more than {MAX_ITEMS:,} files or items", remedy)
