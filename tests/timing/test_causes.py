"""Layers, budgets, accuracy, placement and drift: the reasons that a night gives."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.accuracy.findings import of_accuracy
from airflow_edge_provider.night.budget import Budget, over_budget
from airflow_edge_provider.records import Accuracy, DeviceInfo, Layer, RuntimeInfo
from airflow_edge_provider.timing import drift, findings, layers
from tests.support.cells import cell


def table(op_type="Conv", **times):
    return [Layer(name=name, op_type=op_type, compute_unit="CPU", ms=ms) for name, ms in times.items()]


def details(found):
    return [item.detail for item in found]


@given(st.floats(0.1, 10))
def test_a_new_layer_is_named_however_busy_the_profiled_pass_was(load):
    candidate = table(a=4 * load, b=6 * load, extra=1 * load)
    (change,) = layers.attribute(table(a=4, b=6), candidate, 20, 1.1)
    assert (change.name, change.baseline_ms) == ("extra", None) and change.change_ms == pytest.approx(2)


def test_renamed_layers_are_compared_by_operator_type():
    baseline, candidate = table(a=5) + table("Gemm", b=5), table(x=5) + table("Gemm", y=8)
    assert [change.name for change in layers.attribute(baseline, candidate, 10, 1.3)] == ["all Gemm layers"]


def test_a_speed_up_names_the_removed_layer_and_untimed_layers_name_nothing():
    (change,) = layers.attribute(table(a=5, b=5), table(a=5), 10, 0.5)
    assert (change.name, change.candidate_ms, change.change_ms) == ("b", None, -5)
    assert layers.attribute(table(a=None), table(a=None), 10, 2) == []


def test_each_budget_binds_in_its_own_direction_and_an_unmeasured_one_is_broken():
    measured = cell(median_ms=41, peak_memory_mb=100, size_bytes=3_000_000, score=0.8, cosine=0.999)
    budget = Budget(latency_ms=40, memory_mb=100, size_mb=2, accuracy=0.9, cosine=0.99, top1_agreement=0.9)
    assert details(over_budget(measured, budget)) == [
        "latency_ms is 41, over its budget of 40",
        "size_mb is 3, over its budget of 2",
        "accuracy is 0.8, under its budget of 0.9",
        "top1_agreement has a budget of 0.9, but was not measured",
    ]


@pytest.mark.parametrize(
    ("before", "after", "worse"),
    [
        ({"score": 0.9}, {"score": 0.85}, True),
        ({"score": 0.9, "agreement": 1}, {"score": 0.89, "agreement": 0.5}, False),
        ({"agreement": 0.99}, {"agreement": 0.91}, True),
        ({"agreement": 0.95}, {"agreement": 0.92}, False),  # chance, on 200 samples
        ({"cosine": 0.999}, {"cosine": 0.991}, True),
        ({"cosine": 0.99999}, {"cosine": 0.9999}, False),
        ({"score": 0.9}, {"score": 0.1, "verified": False}, False),
    ],
)
def test_a_fall_in_accuracy_counts_only_beyond_chance(before, after, worse):
    blank = {"max_diff": 0, "mean_diff": 0, "cosine": None, "passed": True, "verified": True, "samples": 200}
    found = of_accuracy(Accuracy(**blank | before), Accuracy(**blank | after), 0.02)
    assert [item.kind for item in found] == ["less_accurate"] * worse


def test_growth_in_size_and_memory_is_told_from_noise():
    def found(size_bytes, memory_mb):
        files = (SimpleNamespace(size_bytes=size) for size in (10**6, size_bytes))
        profiles = (SimpleNamespace(peak_memory_mb=peak) for peak in (40, memory_mb))
        return details(findings.of_footprint(*files, *profiles))

    assert found(1_050_000, 44.5) == found(1, None) == []
    assert found(2 * 10**6, 60) == [
        "the file grew from 1.0 MB to 2.0 MB",
        "peak memory grew from 40 MB to 60 MB",
    ]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"GPU": 9, "CPU": 1}, {"GPU": 7, "CPU": 3}, ["layers off the GPU rose from 1 to 3: resize"]),
        ({"DLA": 9, "GPU": 1}, {"DLA": 8, "GPU": 2}, ["layers off the DLA rose from 1 to 2: resize"]),
        ({"GPU": 9, "CPU": 1}, {"GPU": 5, "CPU": 1}, []),
        ({"CPU": 9}, {"CPU": 12}, []),
    ],
)
def test_layers_that_left_the_accelerator_are_counted_and_named(before, after, expected):
    was = SimpleNamespace(layers_by_compute_unit=before, cpu_fallback_layers=["nms"])
    now = SimpleNamespace(layers_by_compute_unit=after, cpu_fallback_layers=["nms", "resize"])
    assert details(findings.of_placement(was, now)) == expected


def test_a_device_is_judged_against_its_own_spread():
    rng = random.Random(0)
    steady, jumpy = ([10 * rng.lognormvariate(0, sd) for _ in range(14)] for sd in (0.01, 0.15))
    assert [drift.direction(steady, ms) for ms in (10.5, 12, 8)] == [0, 1, -1]
    assert [drift.direction(jumpy, ms) for ms in (12, 30)] == [0, 1]
    assert [drift.direction([10], ms) for ms in (12, 13)] == [0, 1]
    assert drift.direction([], 10) == drift.direction([0.007] * 5, 0.012) == 0


def test_what_differs_about_a_device_is_listed():
    def profile(version, **state):
        device = DeviceInfo(name="pi", runtimes={"onnxruntime": RuntimeInfo(version=version)})
        return SimpleNamespace(device=device, device_state=state, settings={})

    before = profile("1.16", governor="performance", throttling=[], temperature_c=50, frequency_mhz=1500)
    after = profile(
        "1.17", governor="powersave", throttling=["throttled"], temperature_c=81, frequency_mhz=1450
    )
    assert drift.changed_facts(before, after) == [
        "onnxruntime 1.16 -> 1.17",
        "governor performance -> powersave",
        "throttling none -> throttled",
    ]
    assert drift.changed_conditions(before, after) == ["temperature_c 50 -> 81"]
    assert drift.changed_facts(before, before) == []
