"""The statistics, on seeded samples. No test here looks at a clock."""

import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from airflow_edge_provider.agent.measure import pairing
from airflow_edge_provider.timing import latency

times = st.floats(1e-3, 1e4)
processes = st.lists(st.lists(times, min_size=1, max_size=30), min_size=1, max_size=6)


def process(*blocks):
    return {"blocks": [list(block) for block in blocks]}


def pair(rng, ratio, process_sd=0.005, blocks=30):
    """Two interleaved processes on a machine whose load comes and goes."""
    offsets = [rng.lognormvariate(0, process_sd), ratio * rng.lognormvariate(0, process_sd)]
    measured, load = [process(), process()], 1
    for _ in range(blocks):
        load = rng.choice([1, 1, 1.8]) if rng.random() < 0.2 else load
        for side, offset in zip(measured, offsets, strict=True):
            spike = 3 if rng.random() < 0.05 else 1
            side["blocks"].append([5 * load * offset * spike * rng.lognormvariate(0, 0.01) for _ in range(2)])
    return measured


def compare(rng, ratio, most=10, **noise):
    """As the agent does it: measure until the stopping rule is content."""
    rounds = []
    while True:
        rounds.append(pair(rng, ratio, **noise))
        last = len(rounds) == most
        share = pairing.error_share(len(rounds), last)
        if last or (share and pairing.is_clear(rounds, 0.02, latency.ALPHA, share)):
            return latency.judge(*zip(*rounds, strict=True), 0.02, error_share=share), len(rounds)


@given(st.floats(-40, 40), st.integers(1, 80))
def test_students_distribution_equals_scipys(t, df):
    assert pairing.t_cdf(t, df) == pytest.approx(stats.t.cdf(t, df), abs=1e-7)


@given(st.floats(0.6, 0.9995), st.integers(1, 80))
def test_its_quantile_equals_scipys(probability, df):
    assert pairing.t_quantile(probability, df) == pytest.approx(stats.t.ppf(probability, df), rel=1e-6)


@given(processes)
def test_the_figures_are_in_order(samples):
    figures = latency.summarize([process(runs) for runs in samples])
    assert figures.min == min(map(min, samples)) <= figures.median <= max(map(max, samples))
    if len(samples) == 1:
        assert figures.ci95 is None
    else:
        assert figures.ci95[0] <= figures.median <= figures.ci95[1]


@pytest.mark.parametrize(("runs", "p90", "p99"), [(99, None, None), (101, 91, None), (1001, 901, 991)])
def test_a_tail_is_reported_only_from_enough_runs(runs, p90, p99):
    figures = latency.summarize([process(range(1, runs + 1))])
    assert (figures.p90, figures.p99) == (p90, p99)


@given(st.integers(0, 10**6), st.floats(0.5, 2))
def test_swapping_the_models_inverts_the_ratio(seed, ratio):
    rng = random.Random(seed)
    ours, theirs = zip(*(pair(rng, ratio, blocks=5) for _ in range(3)), strict=True)
    forward, back = latency.judge(ours, theirs, 0.02), latency.judge(theirs, ours, 0.02)
    assert forward.ratio * back.ratio == pytest.approx(1)
    assert forward.ci95[0] * back.ci95[1] == pytest.approx(1)
    assert forward.p_slower + back.p_slower == pytest.approx(1)


@pytest.mark.parametrize(
    ("ratio", "ci95", "verdict"),
    [
        (1.05, (1.03, 1.07), "slower"),
        (1.05, (0.99, 1.11), "inconclusive"),  # large, but not clear
        (1.01, (1.005, 1.015), "same"),  # clear, but not large
        (1.015, (1.005, 1.025), "inconclusive"),
        (1.0, (0.9, 1.1), "inconclusive"),
        (0.95, (0.93, 0.97), "faster"),
        (3.0, None, "inconclusive"),  # one process has no interval
    ],
)
def test_a_verdict_needs_a_clear_and_large_difference(ratio, ci95, verdict):
    assert latency.verdict_of(ratio, ci95, 0.02) == verdict


def test_the_interval_covers_the_truth_19_times_in_20():
    rng = random.Random(1)
    covered = 0
    for _ in range(300):
        rounds = [pair(rng, 1.03, process_sd=0.02, blocks=8) for _ in range(4)]
        low, high = latency.judge(*zip(*rounds, strict=True), 0.02).ci95
        covered += low <= 1.03 <= high
    assert 0.92 <= covered / 300 <= 0.98


@given(st.integers(3, 300))
def test_the_looks_spend_the_error_rate_once(last):
    shares = [pairing.error_share(count, count == last) for count in range(1, last + 1)]
    assert sum(shares) == pytest.approx(1) and min(shares) >= 0


@pytest.mark.parametrize(("ratio", "blocks"), [(1.0, 4), (1.02, 4), (1.0, 20), (1.03, 20)])
def test_the_interval_holds_wherever_the_comparison_stopped(ratio, blocks):
    rng = random.Random(6)
    trials = [compare(rng, ratio, most=15, process_sd=0.012, blocks=blocks) for _ in range(300)]
    assert len({count for _, count in trials}) >= 3
    assert sum(judged.ci95[0] <= ratio <= judged.ci95[1] for judged, _ in trials) >= 0.94 * 300


def test_more_runs_in_a_process_do_not_pass_for_more_processes():
    rounds = [[process([5.0] * 5000), process([5.0 * ratio] * 5000)] for ratio in (1.10, 0.97, 1.04)]
    assert latency.judge(*zip(*rounds, strict=True), 0.02).verdict == "inconclusive"


@pytest.mark.parametrize(("ratio", "verdict"), [(1.0, "same"), (1.05, "slower"), (0.95, "faster")])
def test_changing_load_neither_makes_nor_hides_a_difference(ratio, verdict):
    rng = random.Random(2)
    verdicts = Counter(compare(rng, ratio)[0].verdict for _ in range(100))
    assert verdicts[verdict] >= 97 and set(verdicts) <= {verdict, "inconclusive"}


def test_a_noisy_device_measures_longer_and_ends_inconclusive_rather_than_wrong():
    rng = random.Random(3)
    trials = [compare(rng, 1.0, process_sd=0.05, blocks=6) for _ in range(200)]
    verdicts = Counter(judged.verdict for judged, _ in trials)
    assert verdicts["slower"] <= latency.ALPHA * 200 and verdicts["inconclusive"] >= 170
    assert sum(count == 10 for _, count in trials) >= 180


def test_a_burst_of_heavy_load_counts_for_less_than_a_quiet_stretch():
    rng = random.Random(5)

    def disturbed():  # the scheduler adds whole ticks, and happens to favour the baseline
        return [
            process(*([rng.choice(ticks) + rng.random()] for _ in range(30)))
            for ticks in ([10, 14], [14, 18])
        ]

    rounds = [pair(rng, 1.0, process_sd=0.002) for _ in range(5)] + [disturbed(), disturbed()]
    judged = latency.judge(*zip(*rounds, strict=True), 0.02)
    assert judged.ratio == pytest.approx(1, abs=0.02) and judged.verdict != "slower"


@given(st.lists(st.lists(st.tuples(times, times), min_size=1, max_size=40), min_size=1, max_size=6))
def test_any_samples_give_a_ratio_within_those_seen(groups):
    rounds = [[process(*([pair[side]] for pair in group)) for side in (0, 1)] for group in groups]
    judged, seen = (
        latency.judge(*zip(*rounds, strict=True), 0.02),
        [b / a for group in groups for a, b in group],
    )
    assert min(seen) * 0.999 <= judged.ratio <= max(seen) * 1.001
    assert judged.ci95 is None or judged.ci95[0] <= judged.ratio <= judged.ci95[1]


def test_a_clear_answer_stops_early():
    assert compare(random.Random(4), 1.5, most=50)[1] == pairing.MIN_PROCESSES


def test_a_tool_that_gives_only_summaries_is_still_judged_by_process():
    def summary(ms):
        return {"blocks": [], "summary": {"median": None, "mean": ms, "min": ms - 1, "count": 50}}

    baseline, candidate = [summary(ms) for ms in (10, 20, 15)], [summary(ms) for ms in (11, 22.1, 16.4)]
    judged = latency.judge(baseline, candidate, 0.02)
    assert judged.verdict == "slower" and math.isclose(judged.ratio, 1.1, abs_tol=0.005)
    assert latency.count_runs(baseline) == 150 and latency.summarize(baseline).p90 is None
