"""Deadlines on a made-up clock, and findings from made-up windows."""

from types import SimpleNamespace

import pytest

from airflow_edge_provider.agent.measure import timing
from airflow_edge_provider.runtimes.tensorrt import telemetry
from airflow_edge_provider.timing.sustained import summarize


def paced(monkeypatch, seconds_of_run, rate_hz=10):
    clock = SimpleNamespace(now=0.0, runs=0)

    def sleep(seconds):
        clock.now += seconds

    def run():
        sleep(seconds_of_run(clock.runs))
        clock.runs += 1

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(timing, "_run", run, raising=False)
    monkeypatch.setattr(timing, "_run_s", 0.01, raising=False)
    return timing.sustain(10, rate_hz, 1)


def test_a_stall_costs_every_frame_that_waited_behind_it(monkeypatch):
    assert paced(monkeypatch, lambda _: 0.05)["deadline_misses"] == 0
    # The stall leaves 0.47 s too much, and each later frame makes up 0.05 s.
    run = paced(monkeypatch, lambda number: 0.57 if number == 20 else 0.05)
    assert (run["frames"], run["deadline_misses"]) == (100, 10)
    assert run["worst_response_ms"] == pytest.approx(570)
    assert [window["deadline_misses"] for window in run["windows"][:4]] == [0, 6, 4, 0]


def test_frames_that_were_never_reached_are_missed_and_the_run_ends_on_time(monkeypatch):
    run = paced(monkeypatch, lambda _: 0.25)
    assert (run["deadline_misses"], sum(window["runs"] for window in run["windows"])) == (100, 40)
    assert run["windows"][-1]["end_s"] == pytest.approx(10)


def test_a_miss_counts_in_the_window_in_which_its_frame_fell_due(monkeypatch):
    run = paced(monkeypatch, lambda _: 0.04, rate_hz=30)
    misses = [window["deadline_misses"] for window in run["windows"]]
    assert misses == pytest.approx([30] * 10, abs=2) and sum(misses) == run["deadline_misses"] == 300


def test_a_frame_that_is_due_after_its_window_or_flat_out_running_leave_no_empty_window(monkeypatch):
    assert paced(monkeypatch, lambda _: 0.05, rate_hz=0.3)["deadline_misses"] == 0
    run = paced(monkeypatch, lambda _: 0.125, rate_hz=None)
    assert run.keys() == {"windows"} and [window["runs"] for window in run["windows"]] == [8] * 10


def found(latency=lambda n: 10, memory=lambda n: 60, state=lambda n: {}, count=60):
    windows = [
        {"end_s": 10 * (n + 1), "runs": 9, "median_ms": latency(n), "memory_mb": memory(n), "state": state(n)}
        for n in range(count)
    ]
    return {item.kind: item.detail for item in summarize({"windows": windows}, 10 * count, None).findings}


def test_throttling_is_a_lasting_rise_or_the_devices_own_word():
    def hot(n):
        return {"temperature_c": 50 + n * 0.6, "frequency_mhz": 2400 if n < 30 else 1500}

    assert found(latency=lambda n: 10 if n < 30 else 16, state=hot) == {
        "throttling": "latency rose from 10 ms to 16 ms (+60.0%) over 600 s; "
        "its clock fell from 2400 to 1500 MHz; it reached 85 °C"
    }
    assert "no sensor shows why" in found(latency=lambda n: 10 + n / 10)["throttling"]
    assert found(state=lambda n: {"thermal_status": 2 * (n == 9)}) == {
        "throttling": "the device reported thermal status 2"
    }
    assert found(latency=lambda n: 30 if n in (55, 56) else 10) == {}


def test_throttling_that_starts_in_the_first_minute_or_passes_again_is_found():
    early = found(latency=lambda n: 10 if n < 4 else 15)
    assert early["throttling"].startswith("latency rose from 10 ms to 15 ms")

    def latency(n):
        return 15 if 20 < n < 40 else 10

    passed = found(latency=latency, state=lambda n: {"frequency_mhz": 15_000 / latency(n)})
    assert passed["throttling"].endswith("(+50.0%) over 600 s; its clock fell from 1500 to 1000 MHz")
    assert found(latency=latency) == {}
    assert found(latency=lambda n: 5 if n == 0 else 10) == {}


def test_a_gpus_clock_and_heat_explain_its_slowdown():
    windows = [{"end_s": n + 1, "runs": 9, "median_ms": 10 if n < 5 else 20} for n in range(10)]
    cards = [
        f"GPU-{card}, 99 %, {60 + 3 * n}, {1900 if n < 5 or card else 900} MHz"
        for n in range(10)
        for card in (0, 1)
    ]
    raw = {"nvidia-smi": "\n".join(["uuid, utilization.gpu, temperature.gpu, clocks.current.sm", *cards])}
    for uuid, ending in (
        ("GPU-0", "its GPU's clock fell from 1900 to 900 MHz; it reached 87 °C"),
        (None, "other load may be the cause"),
    ):
        gpu = telemetry.states_over_time(raw, range(1, 11), uuid)
        assert summarize({"windows": windows}, 10, None, gpu).findings[0].detail.endswith(ending)


def test_a_leak_is_told_from_warming_up_and_from_one_step():
    assert found(memory=lambda n: 60 + n) == {
        "memory_growing": "memory kept growing, from 78 MB to 114 MB, or 360 MB an hour"
    }
    for memory in (lambda n: 60 + 9 * min(n, 10), lambda n: 60 + 30 * (n > 40), lambda n: 60 + n / 100):
        assert found(memory=memory) == {}
    assert found(memory=lambda n: None) == {}


def test_too_few_windows_are_no_pass():
    assert found(count=3).keys() == {"inconclusive"}
