"""Convert a model to TFLite, and profile it on a phone's GPU in AWS Device Farm.

A run is billed to your AWS account, so this DAG has no schedule. Trigger it with your model and project.
"""

from airflow.sdk import DAG, Param

from airflow_edge_provider.operators import DeviceFarmProfileOperator, TfliteCompileOperator

with DAG(
    "edgebench_phones",
    schedule=None,
    params={
        "model": Param("models/mobilenet_v2.onnx", description="Path or URL of an ONNX model."),
        "phone": Param("Samsung Galaxy S24", description="See: edgebench list-devices --phones"),
        "project_arn": Param("", description="A Device Farm mobile project."),
        "aws_conn_id": Param("", description="Empty: boto3's usual credentials."),
        "benchmark_model": Param("", description="Empty: the official build."),
    },
    tags=["edgebench"],
):
    convert = TfliteCompileOperator(task_id="convert", model="{{ params.model }}", precision="fp16")
    DeviceFarmProfileOperator(
        task_id="profile",
        model=convert.output,
        phone="{{ params.phone }}",
        project_arn="{{ params.project_arn }}",
        aws_conn_id="{{ params.aws_conn_id }}",
        benchmark_model="{{ params.benchmark_model }}",
        target="gpu",
        timeout_s=300,
        deferrable=True,
        retries=1,
    )
