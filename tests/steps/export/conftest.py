import pytest

from airflow_edge_provider.steps.export.step import ExportStep


@pytest.fixture
def export(run_step):
    return lambda name=None, **options: run_step(ExportStep.of(**options), name=name)
