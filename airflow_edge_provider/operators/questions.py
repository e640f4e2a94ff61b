"""Find the change that made a model worse, and fetch the file to ship."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_edge_provider.operators.accuracy import AccuracyOperator
from airflow_edge_provider.operators.base import StepOperator
from airflow_edge_provider.operators.profile import MeasureOperator


class BisectOperator(MeasureOperator, AccuracyOperator):
    """Find the first slower or less accurate model of a series. Returns a ``bisection`` record.

    It succeeds whatever it finds. It also takes the options of profiling and of ``AccuracyOperator``.

    :param models: Tasks' outputs, paths, URLs or record ids in order, from good to bad.
    :param cell: Instead: the models that ``MODEL/DEVICE/VARIANT`` ran each night. Give its ``device`` too.
    :param find: ``slower`` or ``less_accurate``.
    :param validation: For ``less_accurate``: the data, with its labels.
    :param reference: For ``less_accurate``: an ONNX model to check all against. Default: each one's source.
    """

    template_fields: Sequence[str] = (
        *MeasureOperator.template_fields,
        "models",
        "cell",
        "validation",
        "reference",
    )
    step_class = "steps.bisect.step:BisectStep"

    def __init__(
        self,
        *,
        models: Any = None,
        cell: str | None = None,
        find: str = "slower",
        validation: Any = None,
        reference: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.models = models
        self.cell = cell
        self.find = find
        self.validation = validation
        self.reference = reference

    def finish(self, context: Any, record: Any) -> None:
        self.log.info("%s", record.summary)


class GetOperator(StepOperator):
    """Write a model's files and ``manifest.json`` to a folder. Returns its ``artifact`` record.

    :param output_dir: A folder on the worker, or an object-store URL.
    :param model: A task's output or a record id.
    :param best: Instead: the last night's best variant of ``MODEL/DEVICE``. It fails unless that passed.
    :param baseline: Instead: the pinned model of ``MODEL/DEVICE/VARIANT``.
    :param force: Write a file that failed its night or its check.
    """

    template_fields: Sequence[str] = (
        *StepOperator.template_fields,
        "output_dir",
        "model",
        "best",
        "baseline",
    )
    step_class = "steps.get.step:GetStep"

    def __init__(
        self,
        *,
        output_dir: Any,
        model: Any = None,
        best: str | None = None,
        baseline: str | None = None,
        force: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.output_dir = output_dir
        self.model = model
        self.best = best
        self.baseline = baseline
        self.force = force
