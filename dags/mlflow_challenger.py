"""Time a registered model's challenger against its champion, and log the result to MLflow.

It needs the ``mlflow`` extra, and MLFLOW_TRACKING_URI in the workers' environment.
"""

from airflow.sdk import DAG, Param

from airflow_edge_provider.operators import (
    ExportOnnxOperator,
    FleetReportOperator,
    ProfileOperator,
    RegressionGateOperator,
)

with DAG(
    "edgebench_mlflow",
    schedule=None,
    params={
        "model": Param("classifier", description="A registered model with both aliases."),
        "device": Param("local", description="local, or the id of an ssh connection."),
    },
    tags=["edgebench"],
):
    champion, challenger = (
        ExportOnnxOperator(task_id=alias, model="models:/{{ params.model }}@" + alias)
        for alias in ("champion", "challenger")
    )
    profile = ProfileOperator(
        task_id="profile", model=challenger.output, baseline=champion.output, device="{{ params.device }}"
    )
    report = FleetReportOperator(task_id="report", mlflow_experiment="edge-benchmarks")
    profile >> report >> RegressionGateOperator(task_id="gate")
