"""How often a verdict is right: MobileNetV2 on an SSH device, while other processes load the CPU on and off.

Start it on a quiet machine: it first sizes the slower models with a bare timing loop. ``--save`` keeps every
trial's raw samples, for tuning; score a change on another ``--seed``. ``--tail`` runs the cases
of the tail instead, with a small model and no added load.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from timeit import timeit

import numpy as np
import onnx
from onnx import helper, numpy_helper

from airflow_edge_provider.records import Profile
from airflow_edge_provider.steps.measure.profile import CompareStep
from airflow_edge_provider.store import Store
from airflow_edge_provider.timing.findings import of_latency
from benchmarks import models
from benchmarks.models import other_weights
from tests.support.cells import kinds, night, run_step
from tests.support.models import save
from tests.support.sshd import Sshd

THRESHOLD = CompareStep.model_fields["threshold"].default
CORES = len(os.sched_getaffinity(0))


def with_branch(source, path, width):
    """The model with two more 1x1 convolutions, ``width`` channels wide, after a block in its middle."""
    model = onnx.shape_inference.infer_shapes(onnx.load(source))
    nodes = model.graph.node
    adds = [index for index, node in enumerate(nodes) if node.op_type == "Add"]
    at = adds[len(adds) // 2]
    tensor = nodes[at].output[0]
    info = next(each for each in model.graph.value_info if each.name == tensor)
    channels = info.type.tensor_type.shape.dim[1].dim_value
    rng = np.random.default_rng(0)
    for name, shape in (("extra.in", (width, channels)), ("extra.out", (channels, width))):
        weights = rng.normal(0, shape[1] ** -0.5, (*shape, 1, 1)).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    nodes[at].output[0] = "extra.0"
    nodes.insert(at + 1, helper.make_node("Conv", ["extra.0", "extra.in"], ["extra.1"], "extra_in"))
    nodes.insert(at + 2, helper.make_node("Relu", ["extra.1"], ["extra.2"], "extra_relu"))
    nodes.insert(at + 3, helper.make_node("Conv", ["extra.2", "extra.out"], [tensor], "extra_out"))
    onnx.save(model, path)
    return path


def stalling(path, share, seed):
    """A product of matrices which, on this share of its runs, is worked out three times."""
    weights = np.random.default_rng(seed).normal(0, 1 / 16, (256, 256)).astype(np.float32)
    matrix = partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT, shape=[256, 256])

    def branch(name, times):
        steps = ["x", *(f"{name}{n}" for n in range(times))]
        nodes = [helper.make_node("MatMul", [before, "w"], [after]) for before, after in pairwise(steps)]
        return helper.make_graph(nodes, name, [], [matrix(steps[-1])])

    nodes = [
        helper.make_node("RandomUniform", [], ["draw"], shape=[1]),
        helper.make_node("Less", ["draw", "share"], ["stalls"]),
        helper.make_node(
            "If", ["stalls"], ["y"], then_branch=branch("long", 3), else_branch=branch("short", 1)
        ),
    ]
    return save(path, nodes, [matrix("x")], [matrix("y")], {"w": weights, "share": np.float32([share])})


def tail_cases(folder, store, device, trials, seed):
    baseline = stalling(folder / "steady.onnx", 0, seed)
    print("| Case | Trials | Tail | Median | A comparison takes |\n|---|---|---|---|---|")
    for case, share, count in zip(
        ("3 times slower on 1 run in 25", "other weights"), (0.04, 0), trials, strict=True
    ):
        results, seconds = [], []
        for trial in range(count):
            candidate, started = stalling(folder / "other.onnx", share, [seed, trial, 1]), time.monotonic()
            results.append(run_step(CompareStep.of(baseline=baseline, candidate=candidate), store, device))
            seconds.append(time.monotonic() - started)
            print(f"{case}, {seconds[-1]:.0f} s: {results[-1].tail}", file=sys.stderr, flush=True)
        tails = ("slower_tail" if "slower_tail" in found else "none" for found in map(finding_kinds, results))
        medians = tally(result.verdict for result in results)
        print(
            f"| {case} | {count} | {tally(tails)} | {medians} | {statistics.median(seconds):.1f} s |",
            flush=True,
        )


def finding_kinds(comparison):
    return [found.kind for found in of_latency(comparison)]


def bare_ratio(baseline, candidate, sessions):
    """The ratio and the baseline's milliseconds, by a loop that shares nothing with the provider's."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or each would slow the other
    feed = {"pixel_values": np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}
    pairs = []
    for _ in range(sessions):
        both = [onnxruntime.InferenceSession(path, options) for path in (baseline, candidate)]
        pairs += [[timeit(partial(each.run, None, feed), number=1) for each in both] for _ in range(60)][10:]
    ours, theirs = np.transpose(pairs)
    return np.median(theirs / ours), np.median(ours) * 1e3


def slowed_by(source, path, share):
    width, slopes = 4096, []
    for _ in range(6):
        ratio, ms = bare_ratio(source, with_branch(source, path, width), 20)
        if abs(ratio - 1 - share) < 0.003:
            break
        slopes.append((ratio - 1) / width)
        width = max(16, round(share / statistics.fmean(slopes) / 16) * 16)
    print(
        f"{share:.0%} slower: on the quiet machine a bare loop finds {ratio - 1:+.1%} on {ms:.1f} ms",
        flush=True,
    )
    return path


def burn(seed, index, always):
    """Every burner draws the same bursts, and joins those that want that many."""
    rng, block, at = random.Random(seed), np.ones(1 << 21), time.monotonic()
    while True:
        at += rng.uniform(0.5, 4)
        joins = index < rng.randint(1, CORES)
        while (always or joins) and time.monotonic() < at:
            block *= 1.0  # it takes cache and memory bandwidth too
        at += 0 if always else rng.uniform(0.5, 4)
        time.sleep(max(0, at - time.monotonic()))


@contextmanager
def load(seed, always=False):
    """Bursts and pauses of 0.5 to 4 s, on one core up to all; or two processes a core, always busy."""
    context = multiprocessing.get_context("spawn")
    count = 2 * CORES if always else CORES
    burners = [context.Process(target=burn, args=(seed, n, always), daemon=True) for n in range(count)]
    for each in burners:
        each.start()
    try:
        yield
    finally:
        for each in burners:
            each.kill()
            each.join()


def night_over_night(last_ms, tonight_ms, threshold=THRESHOLD):
    ratio = tonight_ms / last_ms
    return "slower" if ratio > 1 + threshold else "faster" if ratio < 1 - threshold else "same"


def tally(counts):
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common())


def timed_compare(store, device, **options):
    started = time.monotonic()
    result = run_step(CompareStep.of(**options), store, device)
    trial = {"seconds": time.monotonic() - started}
    trial |= result.model_dump(include={"verdict", "ratio", "ci95", "tail", "baseline_ms", "candidate_ms"})
    sides = (store.get(side, Profile) for side in (result.baseline_profile_id, result.candidate_profile_id))
    trial["samples"] = [json.loads(store.files.read(side.files["samples"]))["processes"] for side in sides]
    return trial


def compare_case(case, compare, candidates, saved, **options):
    trials, nightly = [], []
    last_ms = compare(candidate=options["baseline"], **options)["baseline_ms"]
    for candidate in candidates:
        trials.append(trial := compare(candidate=candidate, **options))
        nightly.append(night_over_night(last_ms, trial["candidate_ms"], options.get("threshold", THRESHOLD)))
        last_ms = trial["baseline_ms"]
        print(json.dumps({"case": case, **trial}), file=saved, flush=True)
    seconds = [trial["seconds"] for trial in trials]
    tails = sum((trial["tail"] or {}).get("verdict") == "slower" for trial in trials)
    paired = f"{tally(trial['verdict'] for trial in trials)}; {tails} slower_tail"
    took = f"{statistics.median(seconds):.1f} s, at most {max(seconds):.1f}"
    print(f"| {case} | {len(trials)} | {paired} | {tally(nightly)} | {took} |", flush=True)


def slowed_device_case(folder, device, baseline, trials, seed):
    """Whole nights: a quiet one, then one on a crowded device. Every other model has new weights."""
    blamed, nightly = [], []
    for trial in range(trials):
        store = Store(str(folder / "store"), f"slowed {trial}")
        (before,) = night(store, baseline, device=device).cells
        candidate = other_weights(baseline, folder / "other.onnx", [seed, trial]) if trial % 2 else baseline
        with load(seed, always=True):
            (after,) = night(store, candidate, device=device).cells
        found = kinds(after)
        blamed.append("model" if "slower" in found else "device" if "device_changed" in found else "neither")
        nightly.append(night_over_night(before.median_ms, after.median_ms))
    print(f"| device slowed | {trials} | blamed: {tally(blamed)} | {tally(nightly)} | |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cases = "unchanged, 5%% slower, 2%% slower at a threshold of 1%%, and a slowed device"
    parser.add_argument("--trials", type=int, nargs=4, default=[200, 40, 40, 10], help=cases)
    parser.add_argument(
        "--tail", type=int, nargs=2, help="trials with a slower tail and without, such as 10 20"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", default=os.devnull, help="a file for the raw samples, as JSON lines")
    options = parser.parse_args()
    same, five, two, slowed = options.trials
    with (
        tempfile.TemporaryDirectory() as name,
        Sshd(Path(name, "sshd")) as sshd,
        open(options.save, "w") as saved,
    ):
        folder = Path(name)
        store, device = Store(str(folder / "store")), sshd.device(folder / "device").url
        if options.tail:
            tail_cases(folder, store, device, options.tail, options.seed)
            return
        baseline = models.mobilenet_v2()
        slower = {
            share: [slowed_by(baseline, folder / f"{share}.onnx", share)] * count
            for share, count in ((0.05, five), (0.02, two))
            if count
        }
        compare = partial(timed_compare, store, device)

        def run(case, count, candidates, **more):
            if count:
                compare_case(case, compare, candidates, saved, baseline=baseline, **more)

        def others(count, *seed):
            return (
                other_weights(baseline, folder / "other.onnx", [options.seed, n, *seed]) for n in range(count)
            )

        print("\n| Case | Trials | Paired | Night over night | A comparison takes |")
        print("|---|---|---|---|---|")
        run("other weights, no load", min(same, 5), others(min(same, 5), 0))
        with load(options.seed):
            run("other weights", same, others(same))
            run("5% slower", five, slower.get(0.05))
            run("2% slower, threshold 1%", two, slower.get(0.02), threshold=0.01)
        if slowed:
            slowed_device_case(folder, device, baseline, slowed, options.seed)


if __name__ == "__main__":
    main()
