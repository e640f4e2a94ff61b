"""A release chain on Airflow assets: a new model is measured and, if its night passes, promoted and deployed.

Set the Airflow variable ``classifier_path`` to an ONNX file, and trigger ``edgebench_train``.
"""

from airflow.sdk import DAG, Asset, task

from airflow_edge_provider.fleet import FleetTaskGroup
from airflow_edge_provider.operators import PromoteOperator

TRAINED = Asset("trained-classifier")
PROMOTED = Asset("edgebench://promoted/release/classifier")  # the project, then the model

with DAG("edgebench_train", schedule=None, tags=["edgebench"]):

    @task(outlets=[TRAINED])
    def train():
        """Yours would write the model here."""

    train()

with DAG("edgebench_release", schedule=[TRAINED], max_active_runs=1, tags=["edgebench"]):
    fleet = FleetTaskGroup("release.yaml")
    model = fleet.exports["classifier"].output
    fleet.gate >> PromoteOperator(task_id="promote", model=model, project="release")

with DAG("edgebench_deploy", schedule=[PROMOTED], tags=["edgebench"]):

    @task
    def deploy(triggering_asset_events=None):
        """Yours would copy the file to the devices."""
        artifact = max(triggering_asset_events[PROMOTED], key=lambda event: event.timestamp).extra
        print(f"deploying {artifact['uri']}, with the SHA-256 {artifact['sha256']}")
        return artifact

    deploy()
