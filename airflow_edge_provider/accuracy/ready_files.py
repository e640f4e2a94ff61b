"""The check of a file that other tools made. A detector's file and its source each keep their own head."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from airflow_edge_provider.accuracy.compare import GateResult, check_outputs, first_runs
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.accuracy.heads.base import Decoded, Decoder
from airflow_edge_provider.accuracy.heads.decoder import HeadDecoder
from airflow_edge_provider.accuracy.heads.pairing import pair_heads
from airflow_edge_provider.accuracy.interface import Reading, clues_of, read_outputs
from airflow_edge_provider.accuracy.tasks.base import GroundTruth
from airflow_edge_provider.agent.batches import Feed, Outputs
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Code, Meaning, message

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset
    from airflow_edge_provider.data.samples import Geometry

Runs = Callable[[], Iterator[Outputs]]
_HEAD = "its head"  # stands for all the outputs that hold objects


def check_ready_file(
    source: Runs, file: Runs, gate: AccuracyOptions, *, data: Dataset, settled: Meaning | None
) -> GateResult:
    """As ``check_outputs``. The figures name the file's head, and the source's as ``reference_head``."""
    settled = settled and settled.of_reference
    if data.synthetic or not (found := _two_heads(source, file, gate, data, settled)):
        return check_outputs(source(), file(), gate, data=data, settled=settled)
    reading, ours, theirs = found
    sides = _with_head(source(), ours), _with_head(file(), theirs)
    both = Reading.of_objects(_EachItsOwn(ours))
    reading = replace(reading, outputs=both.outputs, decoder=both.decoder, evaluator=both.evaluator)
    check = check_outputs(*sides, gate, data=data, settled=reading)
    note = message(Code.NOTE, f"{_difference(ours, theirs)}, so only their objects were compared")
    update = {
        "decode": theirs.name,
        "head": theirs.head.to_mapping(),
        "reference_head": ours.head.to_mapping(),
        "coded_warnings": [*check.accuracy.coded_warnings, note],
    }
    return replace(check, accuracy=check.accuracy.model_copy(update=update))


def _two_heads(
    source: Runs, file: Runs, gate: AccuracyOptions, data: Dataset, settled: Meaning | None
) -> tuple[Reading, HeadDecoder, HeadDecoder] | None:
    """``None`` where one reading serves both sides."""
    truth, runs = GroundTruth(data, data.labels, data.label_kind), first_runs(source())
    reading = read_outputs(runs, gate, truth, settled)
    if not isinstance(reading.decoder, HeadDecoder):
        return None
    clues = clues_of(runs, gate, truth)
    ours, theirs = pair_heads(reading.decoder, clues, replace(clues, runs=first_runs(file())))
    if ours.head == theirs.head:
        return None
    if gate.metric or gate.states_value_limits:
        raise InputError(
            f"{_difference(ours, theirs)}, so metric, min_cosine and max_relative_error cannot compare them",
            "leave those out for this file, or check it against a float file from the same converter",
        )
    return reading, ours, theirs


def _difference(ours: HeadDecoder, theirs: HeadDecoder) -> str:
    before, after = ours.head.model_dump(), theirs.head.model_dump()
    changes = [f"{key} {after[key]} for {before[key]}" for key in before if before[key] != after[key]]
    return f"the file's head differs from its reference's ({', '.join(changes)})"


class _Run(Outputs):
    """A run's other outputs. Of its head's, the gate sees only a value that is not finite, if any is."""

    def __init__(self, run: Outputs, decoder: HeadDecoder) -> None:
        finite = all(np.isfinite(run[name]).all() for name in decoder.outputs)
        others = {name: array for name, array in run.items() if name not in decoder.outputs}
        super().__init__(others | {_HEAD: np.full(int(not finite), np.nan)}, run.axes, run.samples)
        self.whole, self.decoder = run, decoder


def _with_head(runs: Iterable[Outputs], decoder: HeadDecoder) -> Iterator[Feed]:
    return (_Run(run, decoder) for run in runs)


class _EachItsOwn(Decoder):
    outputs = (_HEAD,)

    def __init__(self, source: HeadDecoder) -> None:
        self.name, self.task, self.class_count = source.name, source.task, source.class_count

    def fits(self, run: Feed) -> bool:
        return isinstance(run, _Run) and run.decoder.fits(run.whole)

    def decode(self, run: Feed, geometries: Sequence[Geometry | None], floor: float) -> Iterator[Decoded]:
        assert isinstance(run, _Run)
        return run.decoder.decode(run.whole, geometries, floor)
