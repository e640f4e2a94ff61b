"""The tail's verdict and the phases', on simulated paired runs."""

import random
from types import SimpleNamespace

import pytest

from airflow_edge_provider.agent.measure import pairing, tail
from airflow_edge_provider.agent.measure.rounds import Rounds
from airflow_edge_provider.records import Contrast
from airflow_edge_provider.timing import findings, latency


def pair(rng, *, spikes=0.0, ratio=1.0, interrupted=0.01, uneven=0.0, runs=75):
    """Two interleaved processes of a 10 ms model. Load comes in bursts, and interrupts either at random."""
    measured, load = [{"blocks": []}, {"blocks": []}], 1
    rates = [interrupted * rng.lognormvariate(0, uneven) for _ in measured]
    for _ in range(runs):
        load = rng.choice([1, 1, 1, 1.8]) if rng.random() < 0.05 else load
        for side, speed, share, rate in zip(measured, (1, ratio), (0, spikes), rates, strict=True):
            ms = 10 * speed * load * rng.lognormvariate(0, 0.02) * (3 if rng.random() < share else 1)
            side["blocks"].append([ms + (rng.expovariate(1 / 6) if rng.random() < rate * speed else 0)])
    return measured


def verdict(rng, most=16, **model):
    """As the agent does it: a suspect tail gets more processes."""
    rounds = [pair(rng, **model) for _ in range(pairing.MIN_PROCESSES)]
    while len(rounds) < most and (
        tail.lacks_runs(rounds, len(rounds) / most) or tail.is_suspect(rounds, latency.ALPHA)
    ):
        rounds.append(pair(rng, **model))
    return tail.judge(rounds, latency.ALPHA).verdict


def test_one_run_in_25_at_three_times_the_latency_is_found():
    rng = random.Random(0)
    assert [verdict(rng, spikes=0.04, runs=300) for _ in range(10)].count("slower") >= 9


def test_a_slow_model_gets_the_runs_that_its_tail_needs_where_the_budget_has_them():
    rng = random.Random(0)
    quiet = {"runs": 15, "interrupted": 0, "most": 24}  # 50 ms a run, for 45 s
    assert [verdict(rng, spikes=0.04, **quiet) for _ in range(20)].count("slower") >= 18
    rounds = [pair(rng, runs=15) for _ in range(4)]
    assert tail.lacks_runs(rounds, 0.2) and not tail.lacks_runs(rounds, 0.5)
    assert not tail.lacks_runs(rounds * 4, 0.2)


@pytest.mark.parametrize(("ratio", "ends"), [(0.5, False), (1, False), (1.3, True)])
def test_only_a_slower_median_ends_a_comparison_whose_tail_lacks_runs(ratio, ends):
    rng = random.Random(0)
    rounds = [pair(rng, ratio=ratio, runs=30, interrupted=0) for _ in range(6)]
    assert pairing.is_clear(rounds, 0.02, latency.ALPHA, pairing.error_share(6, last=False))
    args = {"processes": None, "runs": None, "min_runs": 0, "budget_s": None, "threshold": 0.02}
    task = SimpleNamespace(driver=lambda _: None)
    comparison = Rounds(task, [{"runtime": "onnxruntime"}] * 2, args | {"alpha": latency.ALPHA})
    assert comparison._enough(list(map(list, zip(*rounds, strict=True))), elapsed_s=5) == ends


@pytest.mark.parametrize(
    "model",
    [{}, {"interrupted": 0.2}, {"interrupted": 0.1, "uneven": 0.5}, {"ratio": 1.3}, {"ratio": 0.5}],
    ids=["unchanged", "crowded", "uneven processes", "slower throughout", "faster throughout"],
)
def test_load_and_a_change_of_the_median_are_no_slower_tail(model):
    rng = random.Random(1)
    assert "slower" not in [verdict(rng, **model) for _ in range(20)]


def test_a_baseline_with_the_worse_tail_and_one_unlucky_process_raise_nothing():
    rng = random.Random(2)
    assert tail.judge([pair(rng, spikes=0.1)[::-1] for _ in range(8)], latency.ALPHA).verdict is None
    rounds = [pair(rng, spikes=0.4), *(pair(rng) for _ in range(5))]
    assert tail.judge(rounds, latency.ALPHA).verdict is None


def test_processes_that_took_turns_are_judged_too_and_summaries_are_not():
    rng = random.Random(3)
    rounds = [
        [{"blocks": [[ms for (ms,) in side["blocks"]]]} for side in pair(rng, spikes=0.1, runs=600)]
        for _ in range(8)
    ]
    assert tail.judge(rounds, latency.ALPHA).verdict == "slower"
    assert tail.judge(rounds, 1e-12).verdict == "inconclusive"  # a night of very many cells
    assert tail.judge([[{"blocks": []}] * 2] * 8, latency.ALPHA) is None


def test_a_slower_phase_is_slower_even_where_the_whole_is_the_same():
    def processes(prefill_ms, decode_ms):
        phases = [{"prefill": [[prefill_ms + n / 100]] * 3, "decode": [[decode_ms]] * 3} for n in range(4)]
        return [{"blocks": [[100]] * 3, "phases": times} for times in phases]

    before, after = processes(80, 20), processes(70, 30)
    whole, phases = latency.judge(before, after, 0.02), latency.judge_phases(before, after, 0.02)
    judged = latency.with_phases(whole, phases.values())
    assert (whole.verdict, phases["prefill"].verdict, judged.verdict) == ("same", "faster", "slower")
    assert judged.p_slower < 0.001
    ids = {"baseline_id": "", "baseline_profile_id": "", "baseline_ms": 100, "candidate_ms": 100}
    contrast = Contrast(**judged._asdict(), **ids, threshold=0.02, processes=4, phases=phases)
    (found,) = findings.of_latency(contrast)
    assert found.kind == "slower" and "decode slower, +50.0%" in found.detail


def test_models_on_two_devices_get_an_interval_as_wide_as_the_devices_differ():
    before, after = ([{"blocks": [[ms + n / 1e4]]} for n in range(4)] for ms in (10, 10.3))
    assert latency.judge(before, after, 0.02).verdict == "slower"
    apart = latency.judge(before, after, 0.02, between_devices=0.05)
    assert apart.verdict == "inconclusive" and apart.ci95[1] == pytest.approx(1.03 * 1.05, rel=1e-3)


def test_a_sweeps_points_tie_by_latency_or_by_throughput():
    rng = random.Random(4)
    speeds = {0: 10, 1: 10.05, 3: 40, 4: 20}
    points = {
        index: [{"blocks": [[ms * rng.lognormvariate(0, 0.01)] for _ in range(20)]} for _ in range(5)]
        for index, ms in speeds.items()
    }
    assert latency.ties(points, dict.fromkeys(points, 1), 0.02) == {0: [1], 1: [0], 3: [], 4: []}
    assert latency.ties(points, {0: 1, 1: 1, 3: 4, 4: 4}, 0.02) == {0: [1, 3], 1: [0, 3], 3: [0, 1], 4: []}
    assert latency.ties({0: points[0][:1], 3: points[3][:1]}, {0: 1, 3: 1}, 0.02) == {0: [3], 3: [0]}


def test_points_whose_plotted_intervals_lie_apart_never_tie_and_equal_points_seldom_part():
    def point(ms):
        return [{"blocks": [[ms * rng.lognormvariate(0, 0.15)]]} for _ in range(3)]

    rng, parted, apart = random.Random(1), 0, 0
    for _ in range(150):
        points = dict(enumerate(map(point, (10, 10, 10, 10, 30, 57))))
        tied = latency.ties(points, dict.fromkeys(points, 1), 0.02)
        parted += not {1, 2, 3} <= {*tied[0]}
        for index in (4, 5):
            if latency.summarize(points[0]).ci95[1] < latency.summarize(points[index]).ci95[0]:
                apart += 1
                assert index not in tied[0]
    assert apart > 200 and parted <= 0.05 * 150
