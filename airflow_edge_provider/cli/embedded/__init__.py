"""The private Airflow of ``run`` and ``demo``."""
