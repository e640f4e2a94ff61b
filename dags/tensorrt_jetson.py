"""Build FP16 and INT8 engines on a Jetson, check each against the ONNX model, and profile it.

It needs an ssh connection to the device; docs/tensorrt.md shows how to make one. Trigger it with your
own model and data.
"""

from airflow.sdk import DAG, Param

from airflow_edge_provider.operators import InvokeOperator, ProfileOperator, TrtexecCompileOperator

with DAG(
    "tensorrt_jetson",
    schedule=None,
    tags=["edgebench"],
    render_template_as_native_obj=True,  # so that shapes stays a dict
    params={
        "device": Param("orin", type="string", description="The id of the ssh connection."),
        "model": Param("models/resnet50.onnx", type="string"),
        "calibration": Param("data/calibration.npz", type="string"),
        "validation": Param("data/validation.npz", type="string"),
        "shapes": Param({}, type="object", description='For dynamic inputs: {"image": [1, 3, 224, 224]}'),
    },
    # A build can take many minutes, and holds no worker slot while it does.
    default_args={"device": "{{ params.device }}", "deferrable": True},
):
    for precision in ("fp16", "int8"):
        engine = TrtexecCompileOperator(
            task_id=f"compile_{precision}",
            model="{{ params.model }}",
            precision=precision,
            calibration="{{ params.calibration }}" if precision == "int8" else None,
            shapes="{{ params.shapes }}",
        )
        check = InvokeOperator(
            task_id=f"check_{precision}",
            model=engine.output,
            inputs="{{ params.validation }}",
            reference="{{ params.model }}",
        )
        check >> ProfileOperator(task_id=f"profile_{precision}", model=engine.output)
