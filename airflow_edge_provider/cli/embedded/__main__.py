from airflow_edge_provider.cli.embedded.process import main

main()
