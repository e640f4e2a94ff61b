import pytest

from airflow_edge_provider.operators import OrtQuantizeOperator
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support.quantize_models import chain, rows


def test_the_operator_has_the_steps_options_and_defaults():
    assert OrtQuantizeOperator(task_id="t", model="m.onnx").build_step({}) == QuantizeStep.of(model="m.onnx")


@pytest.mark.system
def test_mapped_tasks_quantize_on_a_device_and_a_rejection_reaches_xcom(airflow, board, tmp_path):
    paths = [str(chain(tmp_path / "easy.onnx")), str(chain(tmp_path / "hard.onnx", fragile=[2]))]
    airflow.env.update(board.connection("board"))
    airflow.add_dag(f"""
        from airflow.sdk import DAG
        from airflow_edge_provider.operators import OrtQuantizeOperator

        with DAG("quantize"):
            OrtQuantizeOperator.partial(
                task_id="int8",
                device="board",
                recipe="static",
                calibration={str(rows(tmp_path / "rows.npz"))!r},
                metric=lambda outputs, labels: len(outputs["embedding"]),
                deferrable=True,
                retries=1,
            ).expand(model={paths!r})
    """)
    run = airflow.test("quantize")
    assert run.states == {"int8[0]": "success", "int8[1]": "failed"}, run.output[-6000:]
    record = run.xcom("int8", map_index=0)
    assert (record["precision"], record["device"]["name"], record["accuracy"]["score"]) == (
        "int8",
        "board",
        32,
    )
    assert run.xcom("int8", "failure", map_index=1)["status"] == "rejected"
