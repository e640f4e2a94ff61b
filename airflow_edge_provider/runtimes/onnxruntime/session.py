"""Plain ONNX Runtime on the worker's CPU, for reference outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_edge_provider.agent.drivers.onnxruntime import driver as onnxruntime_driver
from airflow_edge_provider.agent.task import WorkError
from airflow_edge_provider.jobs import Problem

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed


def run_batches(model: Path, batches: Iterable[Feed], custom_ops: Sequence[Path] = ()) -> Iterator[Feed]:
    try:
        yield from onnxruntime_driver.run_batches({"model": str(model), "custom_ops": custom_ops}, batches)
    except WorkError as error:
        raise Problem.model_validate(error.problem).error("the worker") from error
