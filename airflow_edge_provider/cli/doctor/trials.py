"""``doctor --try``: build a tiny model for each runtime, and run it on each target."""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_edge_provider.devices.base import Device
from airflow_edge_provider.engine.runner import Limits, open_runner
from airflow_edge_provider.engine.step import Step
from airflow_edge_provider.errors import EdgebenchError
from airflow_edge_provider.records import Artifact, Failure
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.runtimes.base import Runtime
from airflow_edge_provider.scratch import scratch_folder
from airflow_edge_provider.steps.trial.step import StepResult, Trial, TrialStep
from airflow_edge_provider.store import Store

log = logging.getLogger(__name__)

JOB_MINUTES = 5  # the lowest limit that Device Farm enforces


@dataclass(frozen=True)
class TargetResult:
    runtime: str
    target: str
    steps: dict[str, StepResult]  # those that were reached

    @property
    def failed_steps(self) -> list[str]:
        return [name for name, result in self.steps.items() if not result.ok]


@dataclass
class Trials:
    """Their records go to a temporary store, so nothing is cached and the user's history stays as it is."""

    open_device: Callable[[], Device]
    results: list[TargetResult] = field(default_factory=list)
    logs: dict[str, str] = field(default_factory=dict)

    def run(self, runtime: Runtime, targets: list[str], target_options: dict[str, Any]) -> None:
        from airflow_edge_provider.steps.trial.models import write_classifier, write_language_model

        log.info("trying %s on %s", runtime.title, ", ".join(targets))
        with scratch_folder() as folder:
            store = Store(str(folder / "store"))
            source, data = (
                (write_language_model(folder), None) if runtime.reads_text else write_classifier(folder)
            )
            steps: dict[str, dict[str, StepResult]] = {}
            try:
                model = self._build(runtime, source, data, store)
            except Exception as error:  # noqa: BLE001 - it goes into the report, and other runtimes are tried
                built = StepResult.of_error(error)
            else:
                built = StepResult(ok=True, detail="built")
                step = TrialStep.of(
                    model=model,
                    runtime=runtime.name,
                    targets=targets,
                    target_options=target_options,
                    **({"inputs": str(data), "reference": str(source)} if data else {}),
                )
                steps = self._run_on_targets(step, store)
        for target in targets:
            self.results.append(TargetResult(runtime.name, target, {"build": built, **steps.get(target, {})}))

    def _build(self, runtime: Runtime, source: Path, data: Path | None, store: Store) -> str:
        """The model in the runtime's default precision, from the step that a fleet would use."""
        entry, device = catalog.RUNTIMES[runtime.name], self.open_device()
        precision = entry.default_variants[0]
        if not (build := entry.precisions[precision]):
            return str(source)
        if build.hosted and build.hosted.name == device.kind.name:
            build = build.hosted
        kind: type[Step] = pkgutil.resolve_name(build.step)
        # The language model is a ready folder, whose precision is settled.
        offered = {"precision": precision, "validation": data, "inputs": data} if data else {}
        step = kind.of(model=source, **{name: offered[name] for name in offered.keys() & kind.model_fields})
        with open_runner(step, store, device) as runner:
            try:
                artifact = runner.run()
            except EdgebenchError as error:
                self._keep_logs(runtime, runner.record_failure(error), store)
                raise
        assert isinstance(artifact, Artifact)
        self._keep_logs(runtime, artifact, store)
        return artifact.id

    def _keep_logs(self, runtime: Runtime, record: Artifact | Failure, store: Store) -> None:
        for blob in record.files.values():
            if (name := blob.parts[0].name).endswith(".log"):
                self.logs[f"{runtime.name} build: {name}"] = store.files.read(blob).decode(errors="replace")

    def _run_on_targets(self, step: TrialStep, store: Store) -> dict[str, dict[str, StepResult]]:
        device = self.open_device()
        limits = Limits(JOB_MINUTES * 60 if device.kind.billed else None)
        try:
            with open_runner(step, store, device, limits=limits) as runner:
                trial = runner.run()
        except Exception as error:  # noqa: BLE001 - as for a build
            return {target: {"invoke": StepResult.of_error(error)} for target in step.targets}
        assert isinstance(trial, Trial)
        self.logs |= {f"{step.runtime} {title}": text for title, text in trial.logs.items()}
        return trial.results
