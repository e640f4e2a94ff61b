"""The accuracy check of a night, a bisection or an engine: a model against its source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_edge_provider.data.options import Use
from airflow_edge_provider.engine.step import DeviceView, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.records import Artifact, Meaning
from airflow_edge_provider.steps.builds import source_of
from airflow_edge_provider.steps.measure.invoke import RANDOM_CHECK_SAMPLES, InvokeStep
from airflow_edge_provider.steps.measure.subjects import Subject, input_data

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset


class AccuracyCheckStep(InvokeStep):
    """An accuracy check that can leave out the samples that calibrated the model."""

    reduce_from_bytes: ClassVar[int | None] = 2**30  # every night stores its outputs

    held_out: list[int] = []  # the samples to check on; by default, all
    on_validation: bool = True
    on_inputs: bool = False  # for want of validation and calibration data
    # A baseline is fed the data of the model that follows it, and the night scores the two together.
    for_baseline: bool = False
    aliases: dict[str, str] = {}
    meaning: Meaning | None = None  # that a baseline was pinned with
    chosen: list[int] | None = None  # the samples of the model's check, where a device runs only some

    def settled(self, artifact: Artifact) -> Meaning | None:
        return self.meaning or super().settled(artifact)

    def _affordable(self, data: Dataset, subject: Subject) -> list[int] | None:
        if self.chosen and max(self.chosen) < len(data):
            return self.chosen
        return super()._affordable(data, subject)

    @property
    def data_use(self) -> Use:
        """Calibration images are sampled, and ``held_out`` counts within that sample."""
        return "validation" if self.on_validation else "calibration"

    def dataset(self, work: Workspace, artifact: Artifact, device: DeviceView | None = None) -> Dataset:
        data = input_data(
            work, artifact, self.inputs, self, RANDOM_CHECK_SAMPLES, self.data_use, self.aliases, device
        )
        if self.for_baseline:
            data = data.changed(labels=None, label_kind=None)
        return data.subset(index for index in self.held_out if index < len(data)) if self.held_out else data


def options_for(kind: type[Step], options: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in options.items() if key in kind.model_fields}


def accuracy_check_step(
    work: Workspace, model: Artifact, options: Mapping[str, Any], held_out: Sequence[int] = ()
) -> AccuracyCheckStep:
    """Checks a model against its source. ``held_out`` are the calibration samples that did not calibrate."""
    data = options.get("validation") or options.get("calibration") or options.get("inputs")
    held_out = [] if options.get("validation") else held_out
    # The sizes to profile at say nothing about the sizes of the validation data.
    chosen = options_for(AccuracyCheckStep, {**options, "inputs": data, **({"shapes": {}} if data else {})})
    chosen["on_validation"] = bool(options.get("validation"))
    chosen["on_inputs"] = not (options.get("validation") or options.get("calibration"))
    return AccuracyCheckStep.of(
        model=model.id, reference=source_of(work, model).id, held_out=held_out, **chosen
    )
