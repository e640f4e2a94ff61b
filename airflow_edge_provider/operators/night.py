"""The end of a night: its report, and the gate that decides the run's colour."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.night.options import GateOptions, ReportOptions
from airflow_edge_provider.operators.base import StepOperator
from airflow_edge_provider.operators.links import page_url
from airflow_edge_provider.operators.xcoms import CurrentXComs
from airflow_edge_provider.urls import without_secrets

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_edge_provider.engine.step import Step
    from airflow_edge_provider.records import Value


class FleetReportOperator(StepOperator):
    """Report on the fleet cells, profiles and comparisons upstream. Returns a ``night`` record.

    It runs whatever became of them, and succeeds even for a bad night: follow it with a
    ``RegressionGateOperator``, or the run is green.

    :param trigger_rule: Airflow's. With another, a night with a failed task may get no report.
    """

    options_class = ReportOptions

    def __init__(self, *, trigger_rule: str = "all_done", **kwargs: Any) -> None:
        super().__init__(trigger_rule=trigger_rule, **kwargs)

    def build_step(self, context: Context) -> Step:
        from airflow_edge_provider.night.step import NightStep
        from airflow_edge_provider.operators.gather import Gatherer

        options = self.parsed(ReportOptions)
        gatherer = Gatherer(self, context, self.open_store())
        fleet = gatherer.fleet_cells()
        return NightStep.of(
            cells=[*fleet, *gatherer.other_cells(fleet)],
            severity=options.severity,
            run_after=getattr(context.get("dag_run"), "run_after", None),
            report_samples=options.report_samples,
            reported_runs=self._reported_runs(context),
        )

    def _reported_runs(self, context: Context) -> int:
        """How many other runs have a night, as far as Airflow knows."""
        runs = context["ti"].get_task_states(dag_id=self.dag_id, task_ids=[self.task_id])
        return sum("success" in states.values() for run, states in runs.items() if run != context["run_id"])

    def finish(self, context: Context, record: Value) -> None:
        from airflow_edge_provider.operators.publish import send_gauges
        from airflow_edge_provider.records import Night
        from airflow_edge_provider.report.mlflow_runs import log_nights
        from airflow_edge_provider.report.summary import cell_table

        assert isinstance(record, Night)
        for line in [*cell_table(record.cells), *record.summary.splitlines()]:
            self.log.info("%s", line)
        self.log.info("Report: %s", record.report_uri)
        page = page_url(f"/records/{record.id}")
        where = page if "://" in page else without_secrets(record.report_uri)
        context["ti"].xcom_push(key="message", value=f"{record.summary}\n{where}")
        if record.check:  # gauges and MLflow's runs are trends of the nights
            return
        send_gauges(record)
        options = self.parsed(ReportOptions)
        if options.mlflow_experiment:
            try:
                log_nights(
                    self.open_store(), record, options.mlflow_experiment, samples=options.report_samples
                )
            except EdgebenchError as error:
                self.log.warning("%s", error)
                self.log.warning("The night is in the store. The next one will log it to MLflow too.")


class RegressionGateOperator(StepOperator):
    """Fail the run on a night with an error among its findings. Otherwise returns the ``night`` record."""

    options_class = GateOptions

    def build_step(self, context: Context) -> Step:
        from airflow_edge_provider.night.step import GateStep

        options = self.parsed(GateOptions)
        night = options.night
        if night is None:
            reports = [task for task in self.upstream_list if isinstance(task, FleetReportOperator)]
            if len(reports) != 1:
                cause = f"the gate has {len(reports)} reports directly upstream"
                raise InputError(cause, "put one FleetReportOperator before it, or pass night=report.output")
            night = CurrentXComs(context).pull(reports[0].task_id)
        return GateStep.of(night=night, severity=options.severity)
