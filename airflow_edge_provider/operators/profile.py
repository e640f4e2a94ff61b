"""Measure a model on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_edge_provider.operators.base import DeviceOperator
from airflow_edge_provider.operators.data import DATA_TEMPLATES, DataOperator


class RunOperator(DeviceOperator, DataOperator):
    """The arguments of every operator that runs a model.

    :param inputs: Data: an ``.npz`` or ``.npy`` file, a folder, a URL or ``package.module:function``.
    :param runtime: Which runtime runs the model, where several read its format. Default: the format's first.
    :param target: ``cpu``, ``gpu``, ``igpu`` or ``npu``; or an execution provider or delegate by name.
    :param target_options: Options of that provider or delegate.
    :param threads: CPU threads. Default: one per physical core.
    :param cores: Pin it to these CPUs: ``big``, ``little``, or a list of numbers.
    :param shapes: Sizes for inputs with dynamic dimensions, such as ``{"input_ids": [1, 128]}``.
    :param batch_axes: The axis that counts samples, or ``None``, by input or output name. Default: inferred.
    :param custom_ops: ONNX Runtime: libraries of custom operators, as paths or URLs.
    :param streams: TensorRT: also measure throughput on this many streams.
    :param tensorrt_version: TensorRT: which install to use.
    :param prompt_tokens: GenAI: the length of the timed prompt. Default: 128.
    :param new_tokens: GenAI: how many tokens one run generates. Default: 64.
    """

    template_fields: Sequence[str] = (
        *DeviceOperator.template_fields,
        *DATA_TEMPLATES,
        "inputs",
        "target",
        "shapes",
        "custom_ops",
    )

    def __init__(
        self,
        *,
        inputs: Any = None,
        runtime: str | None = None,
        target: str | None = None,
        target_options: Mapping[str, Any] | None = None,
        threads: int | None = None,
        cores: str | Sequence[int] | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        batch_axes: Mapping[str, int | None] | None = None,
        custom_ops: Sequence[Any] | None = None,
        streams: int | None = None,
        tensorrt_version: str | None = None,
        prompt_tokens: int | None = None,
        new_tokens: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.inputs = inputs
        self.runtime = runtime
        self.target = target
        self.target_options = target_options
        self.threads = threads
        self.cores = cores
        self.shapes = shapes
        self.batch_axes = batch_axes
        self.custom_ops = custom_ops
        self.streams = streams
        self.tensorrt_version = tensorrt_version
        self.prompt_tokens = prompt_tokens
        self.new_tokens = new_tokens


class TimingOperator(RunOperator):
    """The arguments of every operator that times a model.

    :param runs: Timed runs per process. Default: sized to the model.
    :param min_runs: The fewest timed runs in all: p90 needs 100, and p99 1,000.
    :param processes: Fresh processes. Default: 3; with a baseline, until the verdict is clear.
    :param threshold: The smallest change that counts, as a fraction.
    :param settle_s: How long to wait for a hot or busy device.
    :param energy: Also measure energy, in a separate pass, where there is a sensor.
    """

    def __init__(
        self,
        *,
        runs: int | None = None,
        min_runs: int | None = None,
        processes: int | None = None,
        threshold: float = 0.02,
        settle_s: float = 30,
        energy: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.runs = runs
        self.min_runs = min_runs
        self.processes = processes
        self.threshold = threshold
        self.settle_s = settle_s
        self.energy = energy


class MeasureOperator(TimingOperator):
    """The arguments of profiling and comparing.

    :param layers: Also time each layer, in a separate pass.
    :param compare_budget_s: When an unclear comparison gives up. Default: 45 s, or longer for a slow model.
    """

    def __init__(self, *, layers: bool = True, compare_budget_s: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layers = layers
        self.compare_budget_s = compare_budget_s


class ProfileOperator(MeasureOperator):
    """Measure latency, load time, memory, energy and the slowest layers. Returns a ``profile`` record.

    See the base classes for the other arguments.

    :param model: An upstream task's output, a path or URL, or a record id.
    :param baseline: A model to measure beside it; the record's ``comparison`` then holds the verdict.
    :param duration_s: Then keep the model running for this many seconds; see the record's ``sustained``.
    :param rate_hz: Frames a second during ``duration_s``; late ones are counted. Default: flat out.
    """

    template_fields: Sequence[str] = (*MeasureOperator.template_fields, "model", "baseline")
    step_class = "steps.measure.profile:ProfileStep"

    def __init__(
        self,
        *,
        model: Any,
        baseline: Any = None,
        duration_s: float | None = None,
        rate_hz: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.baseline = baseline
        self.duration_s = duration_s
        self.rate_hz = rate_hz
