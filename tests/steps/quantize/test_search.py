import re
from collections import Counter
from itertools import count

import numpy as np
import onnx
import pytest

from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.cli.describe import headline
from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.engine.runner import open_runner
from airflow_edge_provider.errors import RejectedError
from airflow_edge_provider.records import Accuracy
from airflow_edge_provider.steps.quantize import search as searching
from airflow_edge_provider.steps.quantize import sensitivity, trials
from airflow_edge_provider.steps.quantize.costs import Costs
from airflow_edge_provider.steps.quantize.messages import no_gain
from airflow_edge_provider.steps.quantize.noise import narrow_margin
from airflow_edge_provider.steps.quantize.search import Search
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support.quantize_models import chain, convolutions, normal, pointwise, rows


@pytest.fixture
def search(run_step, tmp_path):
    data = rows(tmp_path / "rows.npz", 160)
    return lambda model, **options: run_step(
        QuantizeStep.of(**{"model": model, "calibration": data, **options})
    )


def test_exactly_the_layers_that_cause_the_loss_stay_float(search, tmp_path):
    artifact = search(chain(tmp_path / "m.onnx", fragile=[1, 4], layers=8))
    details = artifact.details
    assert sorted(details["recipe"]["float_layers"]) == ["layer1", "layer4"]
    assert {each["name"] for each in details["worst_layers"][:2]} == {"layer1", "layer4"}
    assert not details["tried"][0]["passed"]
    assert artifact.accuracy.cosine > 0.99


def test_a_model_that_is_mostly_float_says_so(search, tmp_path):
    artifact = search(chain(tmp_path / "m.onnx", fragile=[0, 2], layers=3), tune_dense=False)
    assert "the gate needed 2 layers in float, so INT8 has only 1" in artifact.warnings


def test_a_safe_pass_wins_over_a_faster_one_that_may_be_luck(search, tmp_path):
    model = chain(tmp_path / "m.onnx", fragile=[1], layers=10)
    options = {"tune_dense": False, "reduce_range": True, "calibration_method": "minmax", "min_agreement": 0}
    closest = search(model, **options)
    assert closest.details["recipe"]["float_layers"] == ["layer1"]
    allowed = 1.1 * (1 - closest.accuracy.cosine)
    safe = search(model, **options, min_cosine=1 - allowed)
    assert len(safe.details["recipe"]["float_layers"]) > 1 and 1 - safe.accuracy.cosine < allowed / 1.2


def test_a_fragile_convolution_is_found(search, tmp_path):
    layers = [pointwise(2 * index, 16, 16) for index in range(5)]
    layers[0][0][:, 0] /= 1000
    images = normal(0, 32, 16, 8, 8)
    images[:, 0] *= 1000
    np.savez(tmp_path / "images.npz", image=images)
    artifact = search(convolutions(tmp_path / "m.onnx", *layers), calibration=tmp_path / "images.npz")
    assert artifact.details["recipe"]["float_layers"] == ["conv0"]


def test_a_second_recipe_is_tried_only_where_it_could_be_clearly_faster(search, tmp_path):
    [only] = search(chain(tmp_path / "m.onnx")).details["tried"]
    assert (only["kind"], only["with_margin"]) == ("dynamic", True)


@pytest.mark.parametrize("clock", [lambda turn: 1 + turn, lambda turn: 9 / (1 + turn)])
def test_passing_candidates_are_timed_but_the_clock_does_not_choose(search, tmp_path, monkeypatch, clock):
    turns = count()
    monkeypatch.setattr(trials.Validator, "speedup", lambda *_: clock(next(turns)))
    details = search(chain(tmp_path / "m.onnx", fragile=[1, 4], layers=8), tune_dense=False).details
    assert sorted(details["recipe"]["float_layers"]) == ["layer1", "layer4"]
    assert all(bool(each["speedup"]) == each["passed"] for each in details["tried"])


def test_a_file_that_is_neither_faster_nor_smaller_says_to_keep_float(search, tmp_path, monkeypatch):
    monkeypatch.setattr(trials.Validator, "speedup", lambda *_: 0.8)
    artifact = search(chain(tmp_path / "m.onnx", fragile=[0, 2], layers=3), tune_dense=False)
    assert artifact.warnings[-1].startswith("keep FP32, or FP16 for half the size: on the worker this INT8")
    assert headline(artifact).endswith("no gain: keep FP32 or FP16")
    assert no_gain("INT8", 0.8, 0.3) == ["on the worker this INT8 model runs at 0.80 times the speed of FP32"]
    assert no_gain("INT8", 1.5, 0.8) == []


def test_progress_names_the_limit_that_a_candidate_missed(search, tmp_path, caplog):
    caplog.set_level("INFO", trials.__name__)
    search(chain(tmp_path / "m.onnx", fragile=[2]))
    assert re.search(r"fails: .*below min_cosine 0\.99", caplog.text)


@pytest.mark.parametrize("calls_in_time", [1, 3, 6])
def test_a_larger_budget_goes_on_to_the_file_that_one_search_gives(
    search, store, tmp_path, monkeypatch, calls_in_time
):
    model, done = chain(tmp_path / "m.onnx", fragile=[1, 4], layers=8), []
    attempt, compare = trials.Validator.attempt, sensitivity.compare_outputs
    monkeypatch.setattr(trials.Validator, "attempt", lambda *a, **k: done.append(a[2]) or attempt(*a, **k))
    monkeypatch.setattr(
        sensitivity, "compare_outputs", lambda *a, **k: done.append("layer") or compare(*a, **k)
    )
    # Another limit gives this search a checkpoint of its own, and the same choices.
    whole = search(model, tune_dense=False, max_accuracy_drop=0.021)
    once, done[:] = Counter(done), []

    def has_time(self, seconds):
        self.out_of_time = len(done) >= calls_in_time
        return not self.out_of_time

    step = QuantizeStep.of(model=model, calibration=tmp_path / "rows.npz", tune_dense=False, time_budget_s=1)
    with monkeypatch.context() as patch, open_runner(step, store, open_device("local")) as runner:
        patch.setattr(Search, "_has_time", has_time)
        with pytest.raises(RejectedError, match="raise time_budget_s") as caught:
            runner.run()
        runner.record_failure(caught.value)
    resumed = search(model, tune_dense=False)
    assert resumed.sha256 == whole.sha256 and Counter(done) == once


@pytest.mark.parametrize(
    ("agreement", "score", "samples", "narrow"),
    [
        (0.98, 0.916, 250, None),
        (0.94, 0.92, 250, "max_accuracy_drop"),  # so many changed answers cancelled out by luck
        (0.98, 0.904, 250, "max_accuracy_drop"),
        (0.96, 0.912, 5000, None),
        (0.91, 0.92, 250, "min_agreement"),
        (1.0, 0.92, 20, None),
    ],
)
def test_a_margin_allows_for_luck_on_the_validation_data(agreement, score, samples, narrow):
    figures = dict.fromkeys(("max_diff", "mean_diff", "cosine")) | {
        "agreement": agreement,
        "samples": samples,
    }
    accuracy = Accuracy(
        **figures, metric="top1", reference_score=0.92, score=score, passed=True, verified=True
    )
    assert narrow_margin(accuracy, AccuracyOptions()) == narrow


def test_a_margin_that_cannot_be_had_costs_no_speed(search, tmp_path, monkeypatch):
    monkeypatch.setattr(searching, "narrow_margin", lambda *_: "max_accuracy_drop")
    details = search(
        chain(tmp_path / "m.onnx", layers=8), tune_dense=False, calibration_method="minmax"
    ).details
    tried = [each for each in details["tried"] if each["kind"] == details["recipe"]["kind"]]
    best = max(tried, key=lambda each: each["agreement"])  # the first of equals
    assert len(details["recipe"]["float_layers"]) == best["float_layers"] < tried[-1]["float_layers"]


def test_neighbours_that_round_the_same_tensor_go_to_float_together(tmp_path):
    model = convolutions(tmp_path / "m.onnx", *(pointwise(2 * index, 32, 32) for index in range(6)))
    costs = Costs(Quantizer(model, [], tmp_path), {"image": normal(0, 64, 32, 8, 8)})
    noise = {frozenset([f"conv{index}"]): 0.01 for index in range(6)} | {frozenset(["conv2", "conv3"]): 1.0}
    steps = list(costs.steps(Recipe("static"), noise))
    assert steps[0] == (("conv2", "conv3"), pytest.approx(0.04)) and len(steps[-1].float_layers) == 5
    together, apart = (Recipe("static", float_layers=("conv1", other)) for other in ("conv2", "conv4"))
    assert costs.time(together) < costs.time(apart)


def test_where_nothing_passes_the_best_figures_and_worst_layers_are_given(search, tmp_path):
    with pytest.raises(
        RejectedError, match=r"The best .* cosine 0\.99\d\d.*Worst layers[^:]*: layer2 \(\d+%\)"
    ):
        search(chain(tmp_path / "m.onnx", fragile=[2]), max_relative_error=1e-6)


def test_the_users_settings_hold_in_every_candidate(search, tmp_path):
    options = {"exclude_nodes": ["layer0"], "reduce_range": True, "calibration_method": "percentile"}
    details = search(chain(tmp_path / "m.onnx", fragile=[3]), **options).details
    assert {"layer0", "layer3"} <= set(details["recipe"]["float_layers"])
    assert {(each["reduce_range"], each["calibration_method"]) for each in details["tried"]} == {
        (True, "percentile")
    }


def test_a_spent_budget_ends_the_search_after_one_candidate(search, tmp_path):
    model = chain(tmp_path / "easy.onnx")
    whole = search(model, time_budget_s=1e-6)
    assert not whole.details["out_of_time"]
    # Under this limit the first candidate passes narrowly, so the search would go on.
    artifact = search(model, time_budget_s=1e-6, min_cosine=1 - 1.1 * (1 - whole.accuracy.cosine))
    assert len(artifact.details["tried"]) == 1
    assert any("too narrowly to be sure of min_cosine" in each for each in artifact.warnings)
    assert any("ran out of time" in each for each in artifact.warnings)
    with pytest.raises(RejectedError, match="raise time_budget_s"):
        search(chain(tmp_path / "hard.onnx", fragile=[2]), time_budget_s=1e-6)


def test_a_hopeless_candidate_is_cut_short_but_a_winner_sees_every_sample(search, tmp_path):
    model = chain(tmp_path / "m.onnx", fragile=[2])
    artifact = search(model)
    assert (artifact.details["tried"][0]["samples"], artifact.accuracy.samples) == (32, 80)
    recipe = artifact.details["recipe"]
    options = {name: recipe[name] for name in ("reduce_range", "calibration_method", "tune_dense")}
    held = np.load(tmp_path / "rows.npz")["x"][artifact.details["held_out"]]
    np.savez(tmp_path / "held.npz", x=held)
    direct = search(
        model,
        recipe=recipe["kind"],
        exclude_nodes=recipe["float_layers"],
        validation=tmp_path / "held.npz",
        **options,
    )
    assert direct.accuracy.cosine == pytest.approx(artifact.accuracy.cosine)


def test_a_narrow_pass_tries_other_ranges_but_keeps_the_weights_that_run_anywhere(search, tmp_path):
    np.savez(tmp_path / "images.npz", image=normal(0, 16, 4, 8, 8))
    model = convolutions(tmp_path / "m.onnx", pointwise(0, 8, 4))
    graph = onnx.load(model)
    graph.graph.node[-1].output[0] = graph.graph.output[0].name = "logits"
    onnx.save(graph, model)

    def tried(min_agreement):
        artifact = search(model, calibration=tmp_path / "images.npz", min_agreement=min_agreement)
        details = artifact.details["tried"]
        assert artifact.accuracy.relative_error == min(each["relative_error"] for each in details)
        return [(each["calibration_method"], each["reduce_range"]) for each in details]

    assert tried(0.5) == [("minmax", True)]
    assert tried(0.9) == [("minmax", True), ("mse", True)]


def test_8_bit_weights_are_tried_only_when_asked(search, tmp_path):
    model = chain(tmp_path / "m.onnx", fragile=[2])
    tried = search(model).details["tried"]
    assert not tried[0]["passed"] and {each["reduce_range"] for each in tried} == {True}
    with pytest.raises(RejectedError, match="turn off reduce_range if no device is x86 without VNNI"):
        search(model, max_relative_error=1e-6)
    # The limits are wide, since this worker may be one that overflows.
    asked = search(model, reduce_range=False, max_relative_error=9, min_cosine=0, min_agreement=0)
    assert {each["reduce_range"] for each in asked.details["tried"]} == {False}
