# Airflow with the provider, for every Airflow service. Build it from the repository's root.
FROM python:3.11-slim-bookworm

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[aws,demo]" \
        apache-airflow-providers-celery apache-airflow-providers-postgres apache-airflow-providers-redis \
        psycopg2-binary \
    && useradd --create-home airflow \
    && install --directory --owner airflow /opt/airflow

USER airflow
WORKDIR /opt/airflow
ENV AIRFLOW_HOME=/opt/airflow ORT_DISABLE_TELEMETRY=1
RUN mkdir models && python -c \
    "import pathlib; from airflow_edge_provider.cli.demo import write_demo; write_demo(pathlib.Path('models'))"
ENTRYPOINT ["airflow"]
