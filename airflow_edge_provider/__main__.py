"""``python -m airflow_edge_provider`` is ``edgebench``."""

from airflow_edge_provider.cli.main import main

main()
