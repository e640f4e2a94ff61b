import pytest

from tests.steps.export.test_onnx_files import softmax


@pytest.mark.system
def test_exports_and_optimizes_on_real_airflow(airflow, tmp_path):
    old = str(softmax(tmp_path / "old.onnx"))
    airflow.add_dag(
        """
        def build_tiny():
            import torch
            return torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU()), torch.zeros(1, 4)
        """,
        "beside_the_dag.py",
    )
    airflow.add_dag(f"""
        from airflow.sdk import DAG
        from airflow_edge_provider.operators import ExportOnnxOperator, OptimizeOnnxOperator
        from beside_the_dag import build_tiny

        with DAG("export"):
            factory = ExportOnnxOperator(task_id="factory", model_factory=build_tiny)
            OptimizeOnnxOperator(task_id="optimize", model=factory.output, level="extended")
            ExportOnnxOperator.partial(task_id="named").expand(model=["beside_the_dag:build_tiny", {old!r}])
            ExportOnnxOperator(task_id="converted", model={old!r}, opset=17)
    """)
    run = airflow.test("export").assert_green()

    records = [
        run.xcom("factory"),
        *(run.xcom("named", map_index=each) for each in (0, 1)),
        run.xcom("converted"),
    ]
    assert [(each["model"], each["details"]["opset"]) for each in records] == [
        ("tiny", 17),
        ("tiny", 17),
        ("old", 11),
        ("old", 17),
    ]
    optimized = run.xcom("optimize")
    assert optimized["parents"] == [records[0]["id"]] and optimized["details"]["nodes_after"] == 1
