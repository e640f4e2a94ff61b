"""An Airflow DAG that measures the demo's two models on the two simulated boards."""

from airflow_edge_provider.fleet import fleet_dag

dag = fleet_dag("fleet.yaml")
