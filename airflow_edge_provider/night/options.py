"""The options of a night's report and of its gate."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, Field

from airflow_edge_provider.engine.step import ModelRef
from airflow_edge_provider.records import Severity
from airflow_edge_provider.records.findings import Kind


class _Judging(BaseModel):
    model_config = ConfigDict(defer_build=True)

    severity: dict[Kind, Severity] = Field(
        {},
        description='What a kind of finding counts as, as in {"inconclusive": "error"}.',
    )


class ReportOptions(_Judging):
    """They are also keys at the top of a fleet file."""

    mlflow_experiment: str | None = Field(None, description="Also log the night to this MLflow experiment.")
    report_samples: bool = Field(
        False,
        description="Put the pictures and text that changed most into the HTML report, which travels "
        "beyond Airflow's login.",
    )


class GateOptions(_Judging):
    night: ModelRef | None = Field(
        None,
        description="The report's output, or a night's id. Default: that of the report directly upstream.",
    )
