"""What converting to TFLite gives on MiniLM, judged on inputs that it never saw.

python -m benchmarks.tflite
"""

import tempfile
from functools import partial
from pathlib import Path

from ai_edge_litert.interpreter import Interpreter

from airflow_edge_provider.runtimes.onnxruntime.session import run_batches
from benchmarks.quantization import (
    CASES,
    data_options,
    edgebench,
    print_accuracy,
    speed_ratio,
    unseen_batches,
)


def runner(record):
    """From a batch of inputs to its outputs, on one thread."""
    run = Interpreter(record["uri"], num_threads=1).get_signature_runner()
    dtypes = {name: tensor["dtype"] for name, tensor in run.get_input_details().items()}
    return lambda batch: run(**{name: batch[name].astype(dtype) for name, dtype in dtypes.items()})


def convert(name, folder):
    load, data, unseen, _ = CASES[name]
    model, batches, runs = load(), unseen_batches(data, unseen), []
    reference = list(run_batches(model, batches))
    for precision in ("fp16", "int8"):
        options = ["--precision", precision, *data_options(data)]
        record, wall_s, cpu_s, _ = edgebench(folder, "compile", "tflite", model, *options)
        runs.append(runner(record))
        print_accuracy(f"{name} as {precision}", record, reference, map(runs[-1], batches))
        print(
            "  at the gate: top-1 agreement {top1_agreement}, cosine {cosine:.4f}".format(
                **record["accuracy"]
            )
        )
        print(f"  size against ONNX: {record['size_bytes'] / model.stat().st_size:.2f}")
        print(f"  conversion: {wall_s:.0f} s, {cpu_s:.0f} CPU s", flush=True)
    details = record["details"]
    print("  recipe: {recipe}; {int8_layers} layers in INT8; in float: {float_layers}".format(**details))
    print(f"  speed against fp16: {speed_ratio(*(partial(run, batches[0]) for run in runs))}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        convert("minilm", Path(folder))
