"""A second runtime that reads ONNX, with onnx's reference evaluator. The product knows nothing of it."""

from airflow_edge_provider.runtimes import catalog

TOY = catalog.RuntimeEntry(
    name="toy",
    title="Toy",
    formats=(catalog.ONNX,),
    precisions={"fp32": None},
    default_variants=("fp32",),
    runtime_class="tests.standins.toy_runtime.runtime:Toy",
    driver="tests.standins.toy_runtime.device",
)
