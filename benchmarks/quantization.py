"""What ``recipe="auto"`` gives on real models, judged on inputs that it never saw.

    python -m benchmarks.quantization [export] [resnet50] [minilm] [memory] [--time-budget-s N]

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
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import open_session
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.analysis.answers import agreement_interval
from airflow_edge_provider.runtimes.onnxruntime.session import run_batches
from benchmarks import models

CALIBRATION, VALIDATION = 32, 128
CASES = {  # model, data, unseen samples
    "resnet50": (models.resnet50, models.photo_crops, 512),
    "minilm": (models.minilm, models.sentences, 224),
}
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


def speed_ratio(baseline, candidate, feed, candidate_feed=None):
    """The two take turns, in alternating order, with the runtime's default threads."""
    runs = [(open_session(baseline), feed), (open_session(candidate), candidate_feed or feed)]
    ratios = []
    for number in range(2 + ROUNDS):
        seconds = {}
        for side in (0, 1) if number % 2 else (1, 0):
            started = time.perf_counter()
            runs[side][0].run(None, runs[side][1])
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
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8
        ).SerializeToString()

    return speed_ratio(
        product("MatMul", TensorProto.FLOAT, np.float32, TensorProto.FLOAT),
        product("MatMulInteger", TensorProto.UINT8, np.int8, TensorProto.INT32),
        *({"x": np.ones((768, 768), kind)} for kind in (np.float32, np.uint8)),
    )


def search(name, folder, more):
    load, data, unseen = CASES[name]
    model = load()
    options = [
        "--calibration",
        data("calibration", CALIBRATION),
        "--validation",
        data("validation", VALIDATION),
    ]
    record, wall_s, cpu_s, peak_mb = edgebench(folder, "quantize", model, *options, *more)
    details, result = record["details"], Path(record["uri"])
    arrays = dict(np.load(data("test", unseen)))
    batches = [{key: array[i : i + 1] for key, array in arrays.items()} for i in range(unseen)]
    before, after = (
        np.array([next(iter(outputs.values())).ravel() for outputs in run_batches(path, batches)], np.float64)
        for path in (model, result)
    )
    cosines = (before * after).sum(1) / np.linalg.norm(before, axis=1) / np.linalg.norm(after, axis=1)
    print(f"{name}, on {unseen} unseen samples (95% intervals)")
    if record["accuracy"]["top1_agreement"] is not None:
        share = statistics.mean(map(float, before.argmax(1) == after.argmax(1)))
        print(
            "  top-1 agreement: {:.1%} ({:.1%} to {:.1%})".format(share, *agreement_interval(share, unseen))
        )
    print("  cosine: {:.4f} ({:.4f} to {:.4f})".format(*interval(cosines, np.mean)))
    print(f"  speed against FP32: {speed_ratio(model, result, batches[0])}")
    print(f"  recipe: {Recipe.from_dict(details['recipe'])}; {details['int8_layers']} layers in INT8")
    print(
        f"  search: {len(details['tried'])} candidates, {wall_s:.0f} s, {cpu_s:.0f} CPU s, {peak_mb:.0f} MB"
    )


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
    parts = ["export", *CASES, "memory"]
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
                {"export": export, "memory": memory}[part](Path(folder))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
