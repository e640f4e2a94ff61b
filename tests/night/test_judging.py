import random

from scipy import stats

from airflow_edge_provider.night import judging as night
from airflow_edge_provider.night.false_alarms import control_false_alarms
from airflow_edge_provider.records import Night
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.report.summary import summarize
from tests.support.cells import cell, kinds


def slower(device, p_slower):
    found = [finding("slower", "by 3%")]
    return cell(
        device=device,
        verdict="slower",
        ratio=1.03,
        ratio_ci95=(1.01, 1.05),
        p_slower=p_slower,
        findings=found,
    )


def test_false_alarms_are_bounded_for_the_whole_night():
    rng = random.Random(0)
    red = red_per_cell = 0
    for _ in range(150):
        p_values = [rng.random() for _ in range(100)]  # no model changed
        cells = [
            slower(str(index), p) if p < 0.025 else cell(device=str(index), verdict="same", p_slower=p)
            for index, p in enumerate(p_values)
        ]
        red_per_cell += night.status_of(cells) == "failed"
        red += night.status_of(control_false_alarms(cells)) == "failed"
    assert red_per_cell > 120 and red <= stats.binom.ppf(0.99, 150, 0.05)


def test_a_clear_slowdown_survives_among_many_and_a_doubtful_one_is_shown_as_doubtful():
    quiet = [cell(device=str(index), verdict="same", p_slower=0.5) for index in range(100)]
    clear, doubtful, *_ = control_false_alarms([slower("a", 1e-6), slower("b", 0.01), *quiet])
    assert (clear.verdict, kinds(clear, "error")) == ("slower", ["slower"])
    assert (doubtful.verdict, kinds(doubtful, "warning")) == ("inconclusive", ["inconclusive"])
    assert control_false_alarms([slower("b", 0.01)])[0].verdict == "slower"


def test_the_best_variant_is_the_fastest_that_passed():
    cells = night.mark_best(
        [
            cell(variant="fp32", median_ms=5),
            cell(variant="int8", median_ms=6),
            cell(variant="guess", median_ms=1, verified=False),
            cell(variant="broken", median_ms=1, status="rejected"),
            cell(device="other", variant="fp32", median_ms=9),
            cell(device="other", variant="int8", median_ms=4),
        ]
    )
    assert [ran.key[1:] for ran in cells if ran.best] == [("board", "fp32"), ("other", "int8")]
    assert cells[0].findings[0].detail == "fp32 is faster here than int8"


def test_only_an_optional_devices_absence_and_a_variant_that_never_passed_only_warn():
    def without(device, status, **fields):
        return cell(device=device, status=status, findings=[finding(status, "why")], **fields)

    cells = [
        without("optional", "offline", optional=True),
        without("new", "rejected"),
        cell(device="new", variant="other"),
        without("alone", "rejected"),
        without("optional", "failed", optional=True, variant="no source"),
        without("needed", "offline"),
        without("worked", "rejected"),
        cell(device="worked", variant="other"),
        without("absent", "missing", optional=True),
        slower("optional but slower", 0).model_copy(update={"optional": True}),
    ]
    downgraded = night.downgrade_expected(cells, {("net", "worked", "fp32")})
    assert [cell.has_error for cell in downgraded] == [
        False,
        False,
        False,
        True,
        True,
        True,
        True,
        False,
        True,
        True,
    ]


def test_drift_and_doubt_warn_until_they_are_made_errors():
    cells = [cell(findings=[finding("device_changed", "hot"), finding("inconclusive", "noisy")])]
    assert night.status_of(cells) == "passed"
    assert night.status_of(night.with_severities(cells, {"inconclusive": "error"})) == "failed"
    assert night.status_of(night.with_severities([slower("a", 0)], {"slower": "warning"})) == "passed"


def test_the_summary_is_one_screen_with_regressions_first():
    dead = [
        cell(str(number), status="offline", findings=[finding("offline", "no route")]) for number in range(50)
    ]
    odd = [
        cell(device=f"d{number}", findings=[finding("inconclusive", f"{number} " * 900)])
        for number in range(50)
    ]
    regressed = slower("pi", 0).model_copy(update={"artifact_id": "artifact-1"})
    lines = summarize(
        Night.model_construct(project="vision", status="failed", cells=[*odd, *dead, regressed])
    ).splitlines()
    assert lines[0] == (
        "vision: night failed. 101 cells: 1 slower, 50 offline, 50 inconclusive. "
        "1 compared with a baseline, 100 not compared."
    )
    assert lines[1] == "ERROR net fp32 on pi, slower: by 3%"
    assert lines[2] == "ERROR 0 fp32 on board and 49 more of board, offline: no route"
    assert lines[-1].endswith("edgebench promote artifact-1")
    assert len(lines) < 20 and max(map(len, lines)) < 400


def test_a_slower_tail_must_be_clearer_among_many_cells():
    def tailed(name, p_value):
        found = [finding("slower_tail", "4% of its runs are slow")] if p_value <= 0.01 else []
        return cell(model=name, verdict="same", p_slower=0.5, p_slower_tail=p_value, findings=found)

    cells = [tailed("clear", 1e-5), tailed("lucky", 0.009), *(tailed(str(n), 1) for n in range(48))]
    clear, lucky, *_ = control_false_alarms(cells)
    assert [found.kind for found in (*clear.findings, *lucky.findings)] == ["slower_tail", "inconclusive"]
    assert lucky.verdict == "same" and "among 50 comparisons" in lucky.findings[0].detail
    assert control_false_alarms(cells[1:2]) == cells[1:2]


def test_a_doubtful_slowdown_that_may_be_large_is_not_compared():
    wide = slower("a", 0.04).model_copy(update={"ratio": 1.3, "ratio_ci95": (1.01, 1.7)})
    doubtful, _ = control_false_alarms([wide, cell(device="b", verdict="same", p_slower=0.5)])
    assert doubtful.speed_evidence.kind == "missing"
