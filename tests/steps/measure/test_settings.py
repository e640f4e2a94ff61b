"""Comparisons across settings, interpreters and formats, and sweeps."""

import sys

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from airflow_edge_provider.cli import flags
from airflow_edge_provider.cli.describe import headline, print_record
from airflow_edge_provider.errors import GateError, InputError
from airflow_edge_provider.steps.measure.profile import CompareStep
from airflow_edge_provider.steps.measure.sweep import SweepStep
from tests.standins.tflite_models import WEIGHTS, WIDTH, write_tflite
from tests.steps.measure.test_profile_extras import board_with
from tests.support import models
from tests.support.cells import QUICK
from tests.support.environments import environment
from tests.support.pages import Page, client_of

# The threshold is far from either true ratio, so that a crowded machine reaches a verdict too.
UNTIL_CLEAR = QUICK | {"processes": None, "runs": 200, "threshold": 0.95, "compare_budget_s": 120}
# A session with two threads never loads. Once it hangs, a wait with a limit runs out at once.
HANGS_ON_TWO_THREADS = """
import pathlib, select, sys, time
hung, wait = pathlib.Path(__file__).with_name("hung"), select.select
def hurried(readers, writers, errors, limit_s=None):
    if not 1000 < (limit_s or 0) <= 1200:  # a third of the job's hour
        return wait(readers, writers, errors, limit_s)
    while not hung.exists():
        if (ready := wait(readers, writers, errors, 0.05))[0]:
            return ready
    hung.unlink()
    return [], [], []
select.select = hurried
if sys.orig_argv[-1] == "worker":
    import onnxruntime
    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, **more):
            if options.intra_op_num_threads == 2:
                hung.touch()
                time.sleep(3600)
            super().__init__(model, options, **more)
    onnxruntime.InferenceSession = Session
"""


def page_of(store, record):
    return Page(client_of(store.location).get(f"/records/{record.id}"))


def dense(path, weights=WEIGHTS):
    """What ``write_tflite`` computes, under other names."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Tanh", ["h"], ["y"])]
    inputs, outputs = ([models.tensor(name, [1, WIDTH])] for name in "xy")
    return models.save(path, nodes, inputs, outputs, {"w": weights.T})


def test_one_file_under_onnxruntime_116_and_the_current_one(run_step, store, board, cnn, images):
    old = {"python": environment("3.8", "onnxruntime==1.16.3")}
    options = UNTIL_CLEAR | {"inputs": images}
    found = run_step(CompareStep.of(baseline=cnn, candidate=cnn, baseline_options=old, **options), board)
    assert found.interleaved and found.verdict != "inconclusive" and not found.identical
    assert f"runtime onnxruntime 1.16.3 -> onnxruntime {onnxruntime.__version__}" in found.differences
    assert (found.accuracy.passed, found.accuracy.verified, found.accuracy.samples) == (True, True, 32)
    text = page_of(store, found).text
    assert "onnxruntime 1.16.3" in text and "Accuracy against its baseline" in text


def test_each_sides_processes_run_in_its_own_interpreter(run_step, cnn, tmp_path):
    python, calls = tmp_path / "python", tmp_path / "calls"
    python.write_text(f'#!/bin/sh\necho >> {calls}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    options = QUICK | {"layers": True, "candidate_options": {"python": python, "threads": 2}}
    found = run_step(CompareStep.of(baseline=cnn, candidate=cnn, **options))
    assert len(calls.read_text()) == 4  # to describe it, to time it, for the layers and for the outputs
    assert found.differences == [f"python default -> {python}", "threads 1 -> 2"]


@pytest.mark.parametrize(("weights", "agree"), [(WEIGHTS, True), (WEIGHTS.T, False)])
def test_onnxruntime_against_litert_with_their_outputs(run_step, board, tmp_path, weights, agree):
    sides = {
        "baseline": dense(tmp_path / "a.onnx", weights),
        "candidate": write_tflite(tmp_path / "b.tflite"),
    }
    found = run_step(CompareStep.of(**sides, **(UNTIL_CLEAR if agree else QUICK)), board)
    assert (found.verdict != "inconclusive") == agree  # one process gives no verdict
    assert found.interleaved and found.differences[0] == "format onnx -> tflite"
    assert found.accuracy.passed == agree != any("outputs differ" in text for text in found.warnings)


def test_outputs_that_cannot_be_compared_are_a_warning_and_the_timings_stand(run_step, cnn):
    larger = {"shapes": {"image": [4, 3, 16, 16]}}
    found = run_step(CompareStep.of(baseline=cnn, candidate=cnn, baseline_options=larger, **QUICK))
    assert found.accuracy is None and found.baseline_ms > 0
    assert "the outputs were not compared: the two sides take different inputs" in found.warnings


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"thread": 1}, "thread: unknown key"),
        ({"threads": 0}, "threads"),
        ({"runs": 5}, "runs: unknown key"),
        ({"python": "/no/python"}, "the interpreter /no/python does not start"),
    ],
)
def test_a_sides_options_are_checked(run_step, cnn, options, cause):
    with pytest.raises(InputError, match=cause):
        run_step(CompareStep.of(baseline=cnn, candidate=cnn, baseline_options=options))


def test_an_interpreter_without_the_runtime_is_named(run_step, cnn):
    bare = environment("3.8")
    with pytest.raises(InputError, match=f"{bare} on local has no usable ONNX Runtime"):
        run_step(CompareStep.of(baseline=cnn, candidate=cnn, baseline_options={"python": bare}))


def test_a_sweep_ranks_its_points_and_those_that_fail_cost_only_themselves(
    run_step, store, board, tmp_path, capsys
):
    # It takes any number of rows, but runs only on an even number.
    nodes = [helper.make_node("Reshape", ["x", "pairs"], ["r"]), helper.make_node("Sin", ["r"], ["y"])]
    inputs, outputs = [models.tensor("x", ["N", 63])], [models.tensor("y", None)]
    model = models.save(tmp_path / "even.onnx", nodes, inputs, outputs, {"pairs": np.array([2, -1])})
    shapes = [{"x": [2, 63]}, {"x": [3, 63]}, {"x": [2, 64]}, {"x": [20_000, 63]}]
    sweep = run_step(
        SweepStep.of(model=model, vary={"shapes": shapes}, runs=5, processes=2, threads=1), board
    )
    small, odd, refused, large = sweep.points
    assert [point.settings["shapes"] for point in sweep.points] == shapes and sweep.interleaved
    assert "failed to run" in odd.error and "64" in refused.error and odd.latency_ms is None
    assert (sweep.fastest, sweep.processes, sweep.settings["threads"]) == (0, 2, 1)
    assert large.samples_per_s == pytest.approx(20_000_000 / large.latency_ms.median)
    assert large.model_memory_mb > small.model_memory_mb + 3 < small.peak_memory_mb / 2
    assert sweep.highest_throughput == max((0, 3), key=lambda index: sweep.points[index].samples_per_s)
    assert "2 of 4 points failed: #2, #3" in sweep.warnings and headline(sweep).endswith("shapes x 2x63")

    print_record(store.find(sweep.id), as_json=False)
    page = page_of(store, sweep)
    assert all(
        "x 20000x63" in text and odd.error[:40] in text for text in (page.text, capsys.readouterr().out)
    )
    assert [tag for tag, _ in page.tags].count("svg") == 2


def test_a_point_that_hangs_leaves_the_others_their_time(run_step, sshd, cnn, tmp_path):
    board = board_with(sshd, tmp_path, HANGS_ON_TWO_THREADS)
    sweep = run_step(
        SweepStep.of(model=cnn, vary={"threads": [1, 2]}, runs=5, processes=1, settle_s=0), board
    )
    assert sweep.points[0].latency_ms and "gave no answer" in sweep.points[1].error


def test_a_tail_that_could_not_be_judged_fails_a_comparison_that_asks_about_it(run_step, cnn, tmp_path):
    new = models.cnn(tmp_path / "new.onnx", seed=1)
    step = CompareStep.of(baseline=cnn, candidate=new, fail_on="slower_tail", **QUICK)
    with pytest.raises(GateError, match="its tail could not be judged"):
        step.enforce(run_step(step))


@pytest.mark.parametrize(
    ("vary", "cause"),
    [
        ({}, "0 combinations"),
        ({"threads": list(range(1, 1001)), "streams": list(range(1, 1001))}, "1000000 combinations"),
        ({"threads": [1, "two"]}, "vary: threads"),
        ({"target": ["npu", "gpu"]}, "npu"),
    ],
)
def test_a_sweep_with_nothing_to_measure_is_refused(run_step, store, cnn, vary, cause):
    with pytest.raises(InputError, match=cause):
        run_step(SweepStep.of(model=cnn, vary=vary))
    assert list(store.rows()) == []


def test_flags_give_the_values_to_try_and_each_sides_options():
    given = ["threads=1, 2", "shapes=ids=1x8,mask=1,8,ids=4x8,mask=4x8", '{"target": ["cpu"]}']
    assert flags.value_for("vary", SweepStep.model_fields["vary"], given) == {
        "threads": ["1", "2"],
        "shapes": [{"ids": [1, 8], "mask": [1, 8]}, {"ids": [4, 8], "mask": [4, 8]}],
        "target": ["cpu"],
    }
    given = ["python=/a=b,c", "shapes=x=1x3", "target_options=device_id=1", "custom_ops=ops.so"]
    assert flags.value_for("baseline_options", CompareStep.model_fields["baseline_options"], given) == {
        "python": "/a=b,c",
        "shapes": {"x": [1, 3]},
        "target_options": {"device_id": "1"},
        "custom_ops": ["ops.so"],
    }
