"""An Airflow DAG that measures every model of fleet.yaml on every device, each night."""

from airflow_edge_provider.fleet import fleet_dag

dag = fleet_dag("fleet.yaml")
