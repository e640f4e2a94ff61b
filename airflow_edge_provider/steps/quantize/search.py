"""Looking for the fastest quantized model that passes the gate with a margin.

No choice depends on the clock, so the same inputs give the same file. The deadline only ends a search, and
its checkpoint lets a later one go on from there.
"""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.agent.task import WorkError
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.records import Code
from airflow_edge_provider.records.details import Searched
from airflow_edge_provider.steps.quantize.checkpoint import Checkpoint
from airflow_edge_provider.steps.quantize.costs import Costs, Noise, Step, layer_work
from airflow_edge_provider.steps.quantize.noise import measure_for, narrow_margin, noise_of, shortfall
from airflow_edge_provider.steps.quantize.sensitivity import Sensitivity
from airflow_edge_provider.steps.quantize.trials import Backend, Trial, Validator

log = logging.getLogger(__name__)

_SAME_SPEED = 1.05  # within this, the estimate cannot tell two candidates apart, and the earlier one stays
# The share of the noise that another setting must get under.
_MAX_NOISE_RATIO = {"tune_dense": 0.8, "calibration_method": 0.95}
_RANKING_NS = 15e9  # of estimated work, which sets the number of samples that rank the layers
_FEWEST_PROBES, _MOST_PROBES = 2, 16  # batches
_STEPS_FOR_MARGIN = 3  # after a narrow pass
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
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    trials: list[Trial] = field(default_factory=list)
    errors: list[tuple[Recipe, WorkError]] = field(default_factory=list)
    noise: dict[str, Noise] = field(default_factory=dict)  # by kind
    out_of_time: bool = False
    _trial_s: float = 0.0

    def fastest(self, start: Recipe, settings: Mapping[str, Any]) -> Trial | None:
        """Of those with 8-bit activations. ``settings`` are other values to try."""
        best: Trial | None = None
        for kind in suitable_kinds(self.quantizer):
            recipe, limit = replace(start, kind=kind), math.inf
            if best and self.is_safe(best):
                # Settings and float layers only slow a candidate, so it must be faster from the start.
                limit = self._costs.time(best.recipe) / _SAME_SPEED
                if self._costs.time(recipe) >= limit:
                    continue
            trial = None if self._nothing_compared() else self._try(recipe)
            found = trial and self.keep_in_float(self.vary(trial, settings), limit)
            if found and (not best or self._is_better(found, best)):
                best = found
        return best

    def smallest(self, start: Recipe, settings: Mapping[str, Any] | None = None) -> Trial | None:
        """This recipe with few layers in float. It is for size or accuracy, so speed here has no say."""
        trial = None if self._nothing_compared() else self._try(start)
        return trial and self.keep_in_float(self.vary(trial, settings or {}))

    def for_accelerator(self, recipes: Sequence[Recipe]) -> Trial | None:
        """The first of these that passes, or else the last with few layers in float."""
        trial = None
        for recipe in recipes:
            trial = self._try(recipe) or trial
            if trial and trial.accuracy.passed:
                return trial
            if self._nothing_compared():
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
        tried = [trial.summary() | {"with_margin": self.is_safe(trial)} for trial in self.trials]
        tried += [recipe.summary() | {"passed": False, "error": str(error)} for recipe, error in self.errors]
        noise = self.noise.get(result.recipe.kind) or next(iter(self.noise.values()), {})
        shares: Counter[str] = Counter()
        for names, value in noise.items():
            shares.update(dict.fromkeys(sorted(names), value / len(names) / (sum(noise.values()) or 1.0)))
        worst = shares.most_common(_WORST_LAYERS)
        return {
            "tried": tried,
            "worst_layers": [{"name": name, "share": round(share, 4)} for name, share in worst],
            "out_of_time": self.out_of_time,
        }

    def is_safe(self, trial: Trial) -> bool:
        return trial.accuracy.passed and not narrow_margin(trial.accuracy, self.validator.gate)

    def attempt(self, recipe: Recipe) -> Trial | None:
        """``None`` where the recipe does not work on this model."""
        if known := self.checkpoint.trial(recipe):
            self.trials.append(self.validator.recall(self.backend, recipe, known))
            return self.trials[-1]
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
        self.checkpoint.add_trial(recipe, trial.outcome)
        # The next one may need the whole validation pass, even if this one was cut short.
        self._trial_s = max(time.monotonic() - started, 1.5 * self.validator.pass_s)
        return trial

    def vary(self, best: Trial, settings: Mapping[str, Any]) -> Trial:
        """Settings cost little speed, so they come before layers. One is kept where it clearly helps."""
        for name, value in settings.items():
            if self.is_safe(best) or self._nothing_compared():
                break
            if name == "calibration_method" and not best.recipe.has_ranges:
                continue
            if trial := self._try(replace(best.recipe, **{name: value})):
                measure = measure_for(best.accuracy, self.validator.gate)
                quieter = measure(trial.accuracy) < _MAX_NOISE_RATIO[name] * measure(best.accuracy)
                grades = [(each.accuracy.passed, self.is_safe(each)) for each in (trial, best)]
                if grades[0] > grades[1] or (grades[0] == grades[1] and quieter):
                    best = trial
        return best

    def keep_in_float(self, base: Trial, limit: float = math.inf) -> Trial | None:
        """Keep ever more layers in float, until the gate is met with a margin, or else met at all.

        ``limit`` is the time that a candidate must stay under, as a share of the float model's.
        """
        best = base if base.accuracy.passed else None
        if self.is_safe(base) or self._nothing_compared() or not (noise := self._rank(base)):
            return best

        def time_of(step: Step) -> float:
            return self._costs.time(replace(base.recipe, float_layers=step.float_layers))

        steps = [Step(base.recipe.float_layers, sum(noise.values()))]
        further = takewhile(lambda step: time_of(step) < limit, self._costs.steps(base.recipe, noise))
        last, passes = base, 0
        while passes < _STEPS_FOR_MARGIN:
            if last.accuracy.passed:
                passes += 1
                if passes == 1:  # a margin may cost half of the time that this candidate saves
                    limit = min(limit, (1 + time_of(steps[-1])) / 2)
            unsafe = len(steps) - 1
            factor = min(max(2, shortfall(last.accuracy, self.validator.gate)), 16)
            steps += _until(further, steps[-1].noise / factor)
            recipe = replace(base.recipe, float_layers=steps[-1].float_layers)
            if len(steps) - 1 == unsafe or not (trial := self._try(recipe)):
                break
            if self.is_safe(trial):
                return self._cut_back(trial, steps[unsafe:])
            last = trial
            if trial.accuracy.passed and not (best and _agrees_as_often(best, trial)):
                best = trial
        return best

    def _cut_back(self, best: Trial, steps: Sequence[Step]) -> Trial:
        """``best`` is the last of these steps, and the first of them was not safe."""
        unsafe, safe = 0, len(steps) - 1
        for _ in range(_MAX_HALVINGS):
            middle = (unsafe + safe) // 2
            recipe = replace(best.recipe, float_layers=steps[middle].float_layers)
            if middle == unsafe or (trial := self._try(recipe)) is None:
                break
            if self.is_safe(trial):
                best, safe = trial, middle
            else:
                unsafe = middle
        return best

    def _is_better(self, trial: Trial, other: Trial) -> bool:
        if self.is_safe(trial) != self.is_safe(other):
            return self.is_safe(trial)
        return self._costs.time(trial.recipe) * _SAME_SPEED < self._costs.time(other.recipe)

    def _nothing_compared(self) -> bool:
        """No recipe would mend data in which the model finds nothing."""
        return any(Code.NOTHING_COMPARED in trial.accuracy.codes for trial in self.trials)

    def _has_time(self, seconds: float) -> bool:
        self.out_of_time = self.out_of_time or time.monotonic() + seconds >= self.deadline
        return not self.out_of_time

    def _try(self, recipe: Recipe) -> Trial | None:
        """The first candidate runs whatever the budget, so there is always an answer."""
        if self.checkpoint.trial(recipe) or not self.trials or self._has_time(self._trial_s):
            return self.attempt(recipe)
        return None

    @cached_property
    def _costs(self) -> Costs:
        return Costs(self.quantizer, self.probe.batches()[0])

    def _rank(self, base: Trial) -> Noise:
        """Empty where there is no choice of layers, or no time."""
        recipe, gate = base.recipe, self.validator.gate
        layers = len(layer_work(self.quantizer.model, recipe.kind).keys() - set(recipe.float_layers))
        values = self.checkpoint.noise(recipe)
        if layers < 2 or not (values or self._has_time(0)):
            return {}
        sensitivity = Sensitivity(self.quantizer, recipe)
        sources = sensitivity.sources
        if len(values) < len(sources) and self._has_time(0):
            log.info("finding which of %d layers cause the loss", layers)
            affordable = int(_RANKING_NS / len(sources) / self._costs.float_ns)
            samples = len(self.probe)
            count = min(min(max(affordable, _FEWEST_PROBES), _MOST_PROBES) * self.probe.example_size, samples)
            probe = self.probe.subset(index * samples // count for index in range(count))
            # A few samples, without their labels' score, may not show what the outputs mean.
            settled = base.accuracy.meaning
            settled = settled and settled.model_copy(update={"with_labels": True})
            measure = measure_for(base.accuracy, gate)
            for accuracy in sensitivity.measure(sources[len(values) :], probe, gate, settled):
                values.append(measure(accuracy))
                if not self._has_time(0):
                    break
        if len(values) < len(sources):
            return {}
        self.noise[recipe.kind] = dict(zip(sources, values, strict=True))
        return self.noise[recipe.kind]


def _agrees_as_often(faster: Trial, slower: Trial) -> bool:
    """Then the slower one bought nothing that the validation data can show."""
    first, second = faster.accuracy.agreement, slower.accuracy.agreement
    return first is not None and second is not None and first >= second


def _until(steps: Iterator[Step], noise: float) -> Iterator[Step]:
    """Up to the first that leaves no more than this."""
    for step in steps:
        yield step
        if step.noise <= noise:
            return
