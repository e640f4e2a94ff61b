"""Losses that add up while every green night is promoted."""

import math
import random
from types import SimpleNamespace

import pytest

from airflow_edge_provider.accuracy.findings import of_accuracy
from airflow_edge_provider.night import loss
from airflow_edge_provider.night.false_alarms import control_false_alarms
from airflow_edge_provider.records import Accuracy, Loss
from airflow_edge_provider.records.findings import finding
from tests.support.cells import cell, kinds

BLANK = Accuracy(max_diff=0, mean_diff=0, cosine=None, passed=True, verified=True, samples=5000)


def slower_nights(ratios, error=0.003):
    carried, flagged = Loss(), []
    for index, ratio in enumerate(ratios):
        contrast = SimpleNamespace(
            ratio=ratio, ci95=(ratio / math.exp(1.96 * error), ratio * math.exp(1.96 * error))
        )
        total = loss.add_latency(carried, contrast)
        found = list(loss.of_latency(carried, total, 0.02))
        flagged += [index] * len(found)
        carried = loss.carried_on(cell(loss=total, findings=found))
    return flagged


def test_small_slowdowns_add_up_and_start_afresh_once_accepted():
    assert slower_nights([1.008] * 7) == [2, 5]
    assert slower_nights([0.8, 1.015, 1.015]) == [2]  # an earlier gain is no credit
    assert slower_nights([1.015, 0.985] * 10) == []


def test_noise_alone_rarely_adds_up():
    rng = random.Random(0)
    assert len(slower_nights([rng.lognormvariate(0, 0.007) for _ in range(5000)], error=0.007)) <= 2


def test_doubt_about_tonights_step_leaves_the_sum_standing():
    found = [finding("slower", "by 3%"), finding("slower", "added up")]
    (checked,) = control_false_alarms(
        [cell(verdict="slower", ratio=1.03, ratio_ci95=(1.01, 1.05), p_slower=0.2, findings=found)]
    )
    assert kinds(checked) == ["inconclusive", "slower"]


@pytest.mark.parametrize(
    ("figure", "values", "expected"),
    [
        ("score", [0.970, 0.957, 0.942, 0.93], [2]),
        ("score", [0.90, 0.970, 0.957, 0.942], [3]),
        ("score", [0.970, 0.957, 0.970, 0.957], []),
        ("agreement", [0.99, 0.975, 0.96], [2]),
        ("cosine", [0.998, 0.9965, 0.994], [2]),
    ],
)
def test_small_falls_in_accuracy_add_up(figure, values, expected):
    carried, flagged = Loss(), []
    for index in range(1, len(values)):
        before, after = (BLANK.model_copy(update={figure: value}) for value in values[index - 1 : index + 1])
        assert not list(of_accuracy(before, after, 0.02))
        found = list(loss.of_summed_accuracy(carried, before, after, 0.02))
        flagged += [index] * len(found)
        total = loss.add_accuracy(carried, before, after)
        carried = loss.carried_on(cell(loss=total, findings=found))
    assert flagged == expected
