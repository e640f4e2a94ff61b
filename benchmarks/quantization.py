"""What quantizing gives on MiniLM and Fashion-MNIST, judged on inputs that it never saw.

    python -m benchmarks.quantization [PART ...] [--time-budget-s N]

Every step runs through the command line, in a process of its own, on an empty store.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from airflow_edge_provider.accuracy.answers import agreement_interval
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import open_session
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.runtimes.onnxruntime.session import run_batches
from benchmarks import fashion_mnist, models

CALIBRATION, VALIDATION = 32, 128
MINILM = models.minilm, models.sentences, 224
CASES = {  # model, data, unseen samples, options
    "minilm": (*MINILM, []),
    "minilm-0.998": (*MINILM, ["--min-cosine", "0.998"]),
    "minilm-int16": (*MINILM, ["--activations", "int16"]),
    "minilm-int4": (*MINILM, ["--recipe", "int4"]),
}
PEERS = Path(__file__).parents[1] / ".venv-peers" / "bin"
OLIVE_PASSES = {"minilm": ["static-opset-13", "dynamic"]}
MEMORY_SAMPLES = (16, 64, 256)
ROUNDS = 30


def edgebench(folder, *arguments):
    """The record, and the wall seconds, CPU seconds and peak megabytes of the whole command."""
    command = [sys.executable, "-m", "airflow_edge_provider", *arguments, "--json"]
    environment = {**os.environ, "EDGEBENCH_WORK_DIR": str(folder / "work")}
    # A child's peak starts at its parent's size, so a small process stands between the two.
    starter = (
        "import resource, subprocess, sys; code = subprocess.call(sys.argv[2:]); "
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, file=open(sys.argv[1], 'w')); exit(code)"
    )
    command = [sys.executable, "-c", starter, folder / "usage", *command, "--store", folder / "store"]
    started = time.monotonic()
    done = subprocess.run(list(map(str, command)), env=environment, stdout=subprocess.PIPE, check=True)
    cpu_s, peak_mb = map(float, (folder / "usage").read_text().split())
    return json.loads(done.stdout), time.monotonic() - started, cpu_s, peak_mb


def interval(values, statistic):
    """The statistic and its 95% bootstrap interval."""
    draws = statistic(np.random.default_rng(0).choice(values, (2000, len(values))), axis=1)
    return statistic(values), *np.percentile(draws, [2.5, 97.5])


def inference(model, feed):
    """With the runtime's default threads."""
    return partial(open_session(model).run, None, feed)


def speed_ratio(*runs):
    """How much faster the second function is. The two take turns, in alternating order."""
    ratios = []
    for number in range(2 + ROUNDS):
        seconds = {}
        for side in (0, 1) if number % 2 else (1, 0):
            started = time.perf_counter()
            runs[side]()
            seconds[side] = time.perf_counter() - started
        ratios.append(seconds[0] / seconds[1])
    return "{:.2f} ({:.2f} to {:.2f})".format(*interval(ratios[2:], np.median))


def kernel_ceiling():
    """A bare INT8 matrix product against a float one. No model's speed-up can be far above this."""

    def product(operator, inputs, weights, outputs):
        x, y = (
            helper.make_tensor_value_info(name, kind, None) for name, kind in (("x", inputs), ("y", outputs))
        )
        weight = numpy_helper.from_array(np.ones((768, 768), weights), "w")
        graph = helper.make_graph(
            [helper.make_node(operator, ["x", "w"], ["y"])], "product", [x], [y], [weight]
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        feed = {"x": np.ones((768, 768), helper.tensor_dtype_to_np_dtype(inputs))}
        return inference(model.SerializeToString(), feed)

    return speed_ratio(
        product("MatMul", TensorProto.FLOAT, np.float32, TensorProto.FLOAT),
        product("MatMulInteger", TensorProto.UINT8, np.int8, TensorProto.INT32),
    )


def data_options(data):
    return ["--calibration", data("calibration", CALIBRATION), "--validation", data("validation", VALIDATION)]


def unseen_batches(data, count):
    arrays = dict(np.load(data("test", count)))
    return [{key: array[i : i + 1] for key, array in arrays.items()} for i in range(count)]


def print_accuracy(title, record, reference, outputs):
    """Of the first output, from each model's batches."""
    before, after = (
        np.array([next(iter(batch.values())).ravel() for batch in side], np.float64)
        for side in (reference, outputs)
    )
    cosines = (before * after).sum(1) / np.linalg.norm(before, axis=1) / np.linalg.norm(after, axis=1)
    print(f"{title}, on {len(before)} unseen samples (95% intervals)")
    if record["accuracy"]["top1_agreement"] is not None:
        share = statistics.mean(map(float, before.argmax(1) == after.argmax(1)))
        low, high = agreement_interval(share, len(before))
        print(f"  top-1 agreement: {share:.1%} ({low:.1%} to {high:.1%})")
    print("  cosine: {:.4f} ({:.4f} to {:.4f})".format(*interval(cosines, np.mean)))


def print_result(title, record, model, built, batches):
    print_accuracy(title, record, *(run_batches(path, batches) for path in (model, built)))
    print(f"  speed against FP32: {speed_ratio(*(inference(path, batches[0]) for path in (model, built)))}")
    print(f"  size against FP32: {built.stat().st_size / model.stat().st_size:.2f}")


def olive(model, calibration, built, kind):
    """Seconds. It has no gate and no search."""
    script, started = Path(__file__).with_name("by_hand") / "olive_quantize.py", time.monotonic()
    subprocess.run(
        [PEERS / "python", script, model, calibration, built, kind], check=True, capture_output=True
    )
    return time.monotonic() - started


def search(name, folder, more):
    load, data, unseen, asked = CASES[name]
    model, batches = load(), unseen_batches(data, unseen)
    record, wall_s, cpu_s, peak_mb = edgebench(folder, "quantize", model, *data_options(data), *asked, *more)
    details = record["details"]
    print_result(name, record, model, Path(record["uri"]), batches)
    print("  at the gate: top-1 agreement {top1_agreement}, cosine {cosine:.4f}".format(**record["accuracy"]))
    print(f"  recipe: {Recipe.from_dict(details['recipe'])}; {details['int8_layers']} layers quantized")
    print(
        f"  search: {len(details['tried'])} candidates, {wall_s:.0f} s, {cpu_s:.0f} CPU s, {peak_mb:.0f} MB"
    )
    for kind in OLIVE_PASSES.get(name, ()):
        seconds = olive(model, data("calibration", CALIBRATION), folder / "olive.onnx", kind)
        print_result(
            f"{name} by Olive's {kind} pass, {seconds:.0f} s", record, model, folder / "olive.onnx", batches
        )


def fashion(folder):
    """Real, distinct, labelled pictures, from folders."""
    model, preprocess = fashion_mnist.model(), ["--preprocess", fashion_mnist.PREPROCESS]
    data = [word for use in ("calibration", "validation") for word in (f"--{use}", fashion_mnist.folder(use))]
    built, *_ = edgebench(folder, "quantize", model, *data, *preprocess)
    test = ["--inputs", fashion_mnist.folder("test"), "--reference", model]
    accuracy = edgebench(folder, "invoke", built["id"], *test, *preprocess)[0]["accuracy"]
    print(f"a small CNN on Fashion-MNIST's {accuracy['samples']:,} test pictures (95% intervals)")
    for title, key in (
        ("FP32 top-1", "reference_score"),
        ("INT8 top-1", "score"),
        ("agreement", "agreement"),
    ):
        low, high = agreement_interval(accuracy[key], accuracy["samples"])
        print(f"  {title}: {accuracy[key]:.2%} ({low:.2%} to {high:.2%})")
    details = built["details"]
    print(f"  recipe: {Recipe.from_dict(details['recipe'])}; {details['int8_layers']} layers quantized")


def export(folder):
    options = ["--inputs", models.photo_crops("validation", 8), "--compare-speed"]
    record, *_ = edgebench(folder, "export", "benchmarks.models:resnet50_module", *options)
    speed = record["details"]["speed"]
    print("export of ResNet-50 from PyTorch, at the default tolerance")
    print("  difference: max {max_diff:.1e}, mean {mean_diff:.1e}".format(**record["accuracy"]))
    print(
        "  speed against PyTorch: {:.2f} ({:.2f} to {:.2f})".format(speed["speedup"], *speed["speedup_range"])
    )


def memory(folder):
    """With percentile calibration, the method whose memory grows in ONNX Runtime itself."""
    print("peak memory of a static quantize of MobileNetV2, by calibration samples")
    options = [
        "--recipe",
        "static",
        "--calibration-method",
        "percentile",
        "--min-agreement",
        "0",
        "--min-cosine",
        "0",
    ]
    options += ["--validation", models.photo_crops("validation", 8)]
    for count in MEMORY_SAMPLES:
        calibration = models.photo_crops("calibration", count)
        *_, peak_mb = edgebench(
            folder, "quantize", models.mobilenet_v2(), "--calibration", calibration, *options
        )
        print(f"  {count}: {peak_mb:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["export", *CASES, "fashion", "memory"]
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--time-budget-s", help="for the search, on a busy machine")
    arguments = parser.parse_args()
    chosen = arguments.parts or parts
    more = ["--time-budget-s", arguments.time_budget_s] if arguments.time_budget_s else []
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    print(f"this CPU's INT8 matrix product against its float one: {kernel_ceiling()}", flush=True)
    for part in chosen:
        with tempfile.TemporaryDirectory() as folder:
            if part in CASES:
                search(part, Path(folder), more)
            else:
                {"export": export, "fashion": fashion, "memory": memory}[part](Path(folder))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
