"""Run and time models on a device."""

from __future__ import annotations

from airflow_edge_provider.operators.base import DeviceOperator
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import CompareStep, ProfileStep
from airflow_edge_provider.steps.measure.sweep import SweepStep


class ProfileOperator(DeviceOperator):
    """Measure latency, load time, memory, energy and the slowest layers. Returns a ``profile`` record."""

    step_class = ProfileStep


class InvokeOperator(DeviceOperator):
    """Run ``inputs`` through a model on a device. Returns an ``invocation`` record.

    The task fails where the outputs do not match those of ``reference``.
    """

    step_class = InvokeStep


class CompareOperator(DeviceOperator):
    """Measure two models interleaved in one job. Returns a ``comparison`` record."""

    step_class = CompareStep


class SweepOperator(DeviceOperator):
    """Measure every combination of some settings, interleaved in one job. Returns a ``sweep`` record.

    A point that fails has an ``error``, and the task fails only if all do.
    """

    step_class = SweepStep
