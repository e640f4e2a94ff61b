"""Trying one recipe on the worker: build it, check it, and time it against the float model."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import onnxruntime

from airflow_edge_provider.accuracy.answers import agreement_interval
from airflow_edge_provider.accuracy.compare import GateResult, check_outputs
from airflow_edge_provider.accuracy.gate import (
    AccuracyOptions,
    describe_accuracy,
)
from airflow_edge_provider.agent.batches import Batches, Feed, write_batches
from airflow_edge_provider.agent.drivers.onnxruntime.driver import runnable
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import open_session
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.run import run_model, speed_ratio
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.samples import queries_of, whole_queries
from airflow_edge_provider.records import Accuracy, Code
from airflow_edge_provider.steps.quantize.checkpoint import Outcome
from airflow_edge_provider.steps.quantize.noise import narrow_margin, value_shortfall

log = logging.getLogger(__name__)

_SCREEN_BATCHES = 32
_REASONS_SHOWN = 2
_CLEAR_FAILURE = 1.5  # times the noise that the gate allows

Run = Callable[[Iterable[Feed]], Iterable[Feed]]  # from batches of inputs to those of outputs
RunModel = Callable[[Path, str, Iterable[Feed]], Iterable[Feed]]  # the same for a file and its recipe's kind


@dataclass
class Trial:
    recipe: Recipe
    outcome: Outcome
    _built: Callable[[], tuple[Path, GateResult]]  # one from a checkpoint is built only when it is needed

    @property
    def accuracy(self) -> Accuracy:
        return self.outcome.accuracy

    @property
    def int8_layers(self) -> int:
        return self.outcome.int8_layers

    @property
    def path(self) -> Path:
        return self._built()[0]

    @property
    def check(self) -> GateResult:
        return self._built()[1]

    def summary(self) -> dict[str, object]:
        figures = ("agreement", "top1_agreement", "cosine", "relative_error", "score", "samples", "passed")
        found = {key: value for key, value in self.accuracy.to_dict().items() if key in figures}
        return self.recipe.summary() | found | {"speedup": self.outcome.speedup}


class Backend(NamedTuple):
    """What makes a runtime's candidates, and runs them."""

    build: Callable[[Recipe, Path], int]  # returns how many layers it quantized
    run: RunModel
    speedup: Callable[[Path], float] | None = None  # times one that passed against the float model


class Validator:
    """One float model, its validation data and the gate. Reference outputs are computed once."""

    def __init__(
        self,
        source: Path,
        data: Dataset,
        gate: AccuracyOptions,
        scratch: Path,
        custom_ops: Sequence[Path] = (),
        *,
        verified: bool,
    ) -> None:
        self.gate = gate
        self._scratch = scratch
        self._source = source
        self._custom_ops = custom_ops
        self._data = data
        self._verified = verified
        self._batches = data.batches()
        self._built = 0
        log.info("running the float model on %d samples", len(data))
        started = time.monotonic()
        write_batches(scratch / "reference.npz", run_model(source, None, self._batches, custom_ops))
        self.pass_s = time.monotonic() - started
        self.reference = Batches(scratch / "reference.npz")

    def attempt(self, backend: Backend, recipe: Recipe, *, screen: bool = False) -> Trial:
        log.info("quantizing: %s", recipe)
        self._built += 1
        path = self._scratch / f"candidate-{self._built}"
        layers = backend.build(recipe, path)
        check = self.check(partial(backend.run, path, recipe.kind), screen=screen)
        accuracy = check.accuracy
        speedup = backend.speedup(path) if backend.speedup and accuracy.passed else None
        timing = f", at {speedup:.2f} times the speed of FP32" if speedup else ""
        log.info("%s%s (%s)", self._verdict(accuracy), timing, describe_accuracy(accuracy))
        return Trial(
            recipe, Outcome(int8_layers=layers, accuracy=accuracy, speedup=speedup), lambda: (path, check)
        )

    def recall(self, backend: Backend, recipe: Recipe, outcome: Outcome) -> Trial:
        """A trial that an earlier search made."""

        @cache
        def build() -> tuple[Path, GateResult]:
            again = self.attempt(backend._replace(speedup=None), recipe, screen=True)
            outcome.accuracy = again.accuracy  # only the file at hand may be judged
            return again.path, again.check

        log.info("known from an earlier search: %s %s", recipe, self._verdict(outcome.accuracy))
        return Trial(recipe, outcome, build)

    def _verdict(self, accuracy: Accuracy) -> str:
        if not accuracy.passed:
            return f"fails: {'; '.join(accuracy.reasons[:_REASONS_SHOWN])}"
        limit = narrow_margin(accuracy, self.gate)
        return f"passes, but too near {limit} for other samples" if limit else "passes"

    def check(self, run: Run, *, screen: bool = False) -> GateResult:
        """With ``screen``, a model that clearly fails on a spread of the samples is spared the rest."""
        count = len(self._batches)
        early: dict[int, Feed] = {}
        if screen and count >= 2 * _SCREEN_BATCHES:
            picked = [index * count // _SCREEN_BATCHES for index in range(_SCREEN_BATCHES)]
            if len(queries := queries_of(self._data.samples)) == count:  # single passages have no order
                picked = whole_queries(queries, count // 4)
            early = dict(zip(picked, run(self._batches[index] for index in picked), strict=True))
            if self._clearly_fails((first := self._check_some(early)).accuracy):
                return first

        rest = iter(run(self._batches[index] for index in range(count) if index not in early))
        everything = (early[index] if index in early else next(rest) for index in range(count))
        data = self._data
        reference, outputs = data.trim(self.reference), data.trim(everything)
        return check_outputs(reference, outputs, self.gate, data=data, verified=self._verified)

    def _check_some(self, outputs: dict[int, Feed]) -> GateResult:
        """Of these batches alone. The reference's stand in for the others while they are trimmed."""
        every = (outputs.get(index) or self.reference[index] for index in range(len(self._batches)))
        pairs = zip(self._data.trim(self.reference), self._data.trim(every), strict=True)
        expected, actual, samples, start = [], [], list[int](), 0
        for index, (reference, candidate) in enumerate(pairs):
            if index in outputs:
                expected.append(reference)
                actual.append(candidate)
                samples.extend(range(start, start + reference.samples))
            start += reference.samples
        return check_outputs(expected, actual, self.gate, data=self._data.subset(samples), scored=False)

    def _clearly_fails(self, accuracy: Accuracy) -> bool:
        share, gate = accuracy.agreement, self.gate
        if accuracy.passed or Code.NOTHING_COMPARED in accuracy.codes:
            return False
        too_few = share is not None and agreement_interval(share, accuracy.samples)[1] < gate.min_agreement
        return too_few or value_shortfall(accuracy, gate) > _CLEAR_FAILURE

    def speedup(self, model: Path) -> float:
        """An ONNX model's speed as a multiple of the float model's, on one thread."""
        feed = runnable(self._batches[0])
        sessions = map(self._timing_session, (self._source, model))
        return speed_ratio(*(partial(session.run, None, feed) for session in sessions))

    def _timing_session(self, model: Path) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return open_session(model, options, self._custom_ops)
