"""Looking for a quantized model that passes the gate, within a time budget."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.agent.task import WorkError
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.records import Code
from airflow_edge_provider.records.details import Searched
from airflow_edge_provider.steps.quantize.noise import is_narrow, measure_for, noise_of, shortfall
from airflow_edge_provider.steps.quantize.sensitivity import layer_noise, layer_work
from airflow_edge_provider.steps.quantize.trials import Backend, Trial, Validator

log = logging.getLogger(__name__)

_SAME_SPEED = 1.03  # closer than this, timing cannot tell two candidates apart, and accuracy decides
# The share of the noise that another setting must get under.
_MAX_NOISE_RATIO = {"tune_dense": 0.8, "calibration_method": 0.95}
_TRIALS_FOR_LAYERS = 6  # other settings are tried only while this many trials would still fit
_PROBE_SHARE, _MAX_PROBE_BATCHES = 0.15, 16  # of the time left, for ranking layers
_MAX_HALVINGS = 3
_WORST_LAYERS = 10


def suitable_kinds(quantizer: Quantizer) -> list[str]:
    """The recipes worth trying on this graph, the likelier first."""
    static, dynamic = (layer_work(quantizer.model, kind) for kind in ("static", "dynamic"))
    if not dynamic or sum(dynamic.values()) < sum(static.values()) / 2:
        return ["static"]
    return ["dynamic", "static"] if static else ["dynamic"]


@dataclass
class Search:
    quantizer: Quantizer
    validator: Validator
    backend: Backend
    probe: Dataset  # ranks the layers; not the validation data, which would then flatter the result
    deadline: float  # on time.monotonic
    trials: list[Trial] = field(default_factory=list)
    errors: list[tuple[Recipe, WorkError]] = field(default_factory=list)
    noise: dict[str, dict[str, float]] = field(default_factory=dict)  # by kind, then by layer
    out_of_time: bool = False
    _trial_s: float = 0.0

    def fastest(self, start: Recipe, settings: Mapping[str, Any]) -> Trial | None:
        """The fastest that passes with 8-bit activations. ``settings`` are other values to try."""
        first = [self._try(replace(start, kind=kind)) for kind in suitable_kinds(self.quantizer)]
        if self._nothing_compared():
            return None
        time_of = self.validator.time
        passed = [trial for trial in first if trial and trial.accuracy.passed]
        for trial in sorted(filter(None, first), key=lambda trial: noise_of(trial.accuracy)):
            if trial.accuracy.passed:
                passed += [] if self._passes_with_margin(trial) else [self._vary(trial, settings)]
            # Keeping layers in float only slows a candidate, so skip one that is not faster already.
            elif not passed or time_of(trial) > max(map(time_of, passed)) * _SAME_SPEED:
                passed += filter(None, [self.keep_in_float(self._vary(trial, settings))])
        top = max(map(time_of, passed), default=0)
        fastest = [trial for trial in passed if time_of(trial) * _SAME_SPEED >= top]
        return min(fastest, key=lambda trial: noise_of(trial.accuracy), default=None)

    def smallest(self, start: Recipe) -> Trial | None:
        """This recipe with few layers in float. It is for size or accuracy, so speed here has no say."""
        trial = None if self._nothing_compared() else self._try(start)
        if trial := trial and self.keep_in_float(trial):
            self.validator.time(trial)
        return trial

    def for_accelerator(self, recipes: Sequence[Recipe]) -> Trial | None:
        """The first of these that passes, or else the last with few layers in float. None is timed."""
        trial = None
        for recipe in recipes:
            trial = self._try(recipe) or trial
            if self._nothing_compared() or (trial and trial.accuracy.passed):
                break
        return trial and self.keep_in_float(trial)

    def closest(self) -> Trial | None:
        """Where nothing passes."""
        gate = self.validator.gate
        return min(
            self.trials,
            key=lambda trial: (shortfall(trial.accuracy, gate), noise_of(trial.accuracy)),
            default=None,
        )

    def details(self, result: Trial) -> Searched:
        """What the record says of the search."""
        broken = [recipe.summary() | {"passed": False, "error": str(error)} for recipe, error in self.errors]
        noise = self.noise.get(result.recipe.kind) or next(iter(self.noise.values()), {})
        total = sum(noise.values()) or 1.0
        worst = sorted(noise, key=noise.__getitem__, reverse=True)[:_WORST_LAYERS]
        return {
            "tried": [trial.summary() for trial in self.trials] + broken,
            "worst_layers": [{"name": name, "share": round(noise[name] / total, 4)} for name in worst],
            "out_of_time": self.out_of_time,
        }

    def _nothing_compared(self) -> bool:
        """No recipe would mend data in which the model finds nothing."""
        return any(Code.NOTHING_COMPARED in trial.accuracy.codes for trial in self.trials)

    def _has_time(self, trials: float = 1) -> bool:
        return time.monotonic() + trials * self._trial_s < self.deadline

    def _try(self, recipe: Recipe) -> Trial | None:
        """The first candidate runs whatever the budget, so there is always an answer."""
        if self.trials and not self._has_time():
            self.out_of_time = True
            return None
        return self.attempt(recipe)

    def attempt(self, recipe: Recipe) -> Trial | None:
        """``None`` where the recipe does not work on this model."""
        started = time.monotonic()
        try:
            trial = self.validator.attempt(self.backend, recipe, screen=True)
        except WorkError as error:
            if error.problem["kind"] == "disk":  # that says nothing about the recipe
                raise
            log.info("%s cannot be used: %s", recipe, error)
            self.errors.append((recipe, error))
            return None
        self.trials.append(trial)
        # The next one may need the whole validation pass, even if this one was cut short.
        self._trial_s = max(time.monotonic() - started, 1.5 * self.validator.pass_s)
        return trial

    def _vary(self, best: Trial, settings: Mapping[str, Any]) -> Trial:
        """Settings cost little speed, so they come before layers. One is kept where it clearly helps."""
        for name, value in settings.items():
            if name == "calibration_method" and best.recipe.kind == "dynamic":
                continue
            if not self._has_time(_TRIALS_FOR_LAYERS):
                break
            trial = self._try(replace(best.recipe, **{name: value}))
            if trial and trial.accuracy.passed:
                return trial
            if trial and not best.accuracy.passed:
                measure = measure_for(best.accuracy, self.validator.gate)
                if measure(trial.accuracy) < _MAX_NOISE_RATIO[name] * measure(best.accuracy):
                    best = trial
        return best

    def keep_in_float(self, base: Trial) -> Trial | None:
        """Keep ever more of the noisiest layers in float, until the gate is met."""
        if base.accuracy.passed:
            return base
        if self._nothing_compared() or len(layer_work(self.quantizer.model, base.recipe.kind)) < 2:
            return None
        noise = self._rank(base)
        work = layer_work(self.quantizer.model, base.recipe.kind)
        overhead = sum(work.values()) / len(work) / 2  # of converting to float and back
        order = sorted(noise, key=lambda name: noise[name] / (work[name] + overhead), reverse=True)
        left = list(accumulate(noise[name] for name in reversed(order)))[::-1]  # with that many in float

        def attempt(count: int) -> Trial | None:
            return self._try(replace(base.recipe, float_layers=(*base.recipe.float_layers, *order[:count])))

        def enough(count: int, factor: float) -> int:
            counts = range(count + 1, len(order))
            return next((more for more in counts if left[more] * factor <= left[count]), len(order) - 1)

        failing, count, best = 0, 0, base
        while not best.accuracy.passed:
            if count >= len(order) - 1:
                return None
            failing, count = (
                count,
                enough(count, min(max(2, shortfall(best.accuracy, self.validator.gate)), 16)),
            )
            if (trial := attempt(count)) is None:
                return None
            best = trial
        if not self._passes_with_margin(best):
            # Cutting closer would only find a candidate that was lucky on these samples.
            trial = attempt(enough(count, 3)) if count < len(order) - 1 else None
            return trial if trial and self._passes_with_margin(trial) else best
        for _ in range(_MAX_HALVINGS):
            middle = (failing + count) // 2
            if count - failing < 2 or (trial := attempt(middle)) is None:
                break
            if self._passes_with_margin(trial):
                best, count = trial, middle
            else:
                failing = middle
        return best

    def _passes_with_margin(self, trial: Trial) -> bool:
        return trial.accuracy.passed and not is_narrow(trial.accuracy, self.validator.gate)

    def _rank(self, base: Trial) -> dict[str, float]:
        recipe, gate = base.recipe, self.validator.gate
        layers = len(self.quantizer.chosen(recipe))
        affordable = _PROBE_SHARE * (self.deadline - time.monotonic()) / (layers * self.validator.batch_s)
        size, samples = self.probe.example_size, len(self.probe)
        count = min(int(max(min(affordable, _MAX_PROBE_BATCHES, samples // size), 1)) * size, samples)
        probe = self.probe.subset(index * samples // count for index in range(count))
        measure = measure_for(base.accuracy, gate)
        # A few samples, without their labels' score, may not show what the outputs mean.
        settled = base.accuracy.meaning
        settled = settled and settled.model_copy(update={"with_labels": True})
        noise: dict[str, float] = {}
        if self._has_time(0):
            log.info("finding which of %d layers cause the loss", layers)
            for name, value in layer_noise(self.quantizer, recipe, probe, gate, measure, settled):
                noise[name] = value
                if not self._has_time(0):
                    break
        if len(noise) < layers:
            self.out_of_time = True
            return {}
        self.noise[recipe.kind] = noise
        return noise
