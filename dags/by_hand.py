"""The operators wired by hand: export, quantize, then check and time the result on each device."""

from airflow.sdk import DAG
from example_models import build_digits

from airflow_edge_provider.operators import (
    ExportOnnxOperator,
    FleetReportOperator,
    InvokeOperator,
    OrtQuantizeOperator,
    ProfileOperator,
    RegressionGateOperator,
)

DEVICES = ["local", "board"]  # board is the id of an ssh connection

with DAG("edgebench_by_hand", schedule=None, tags=["edgebench"], default_args={"project": "example"}):
    export = ExportOnnxOperator(task_id="export", model_factory=build_digits, input_names=["image"])
    quantize = OrtQuantizeOperator(
        task_id="quantize",
        model=export.output,
        device="board",
        calibration="example_models:calibration",
        validation="example_models:validation",
    )
    invoke = InvokeOperator(
        task_id="invoke",
        model=quantize.output,
        device="board",
        inputs="example_models:validation",
        reference=export.output,
    )
    profile = ProfileOperator.partial(
        task_id="profile", model=quantize.output, tags={"run": "{{ run_id }}"}, deferrable=True
    ).expand(device=DEVICES)
    invoke >> profile >> FleetReportOperator(task_id="report") >> RegressionGateOperator(task_id="gate")
