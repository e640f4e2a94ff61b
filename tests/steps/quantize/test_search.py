import numpy as np
import onnx
import pytest

from airflow_edge_provider.errors import RejectedError
from airflow_edge_provider.steps.quantize import trials
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support.quantize_models import chain, convolutions, normal, pointwise, rows


@pytest.fixture
def search(run_step, tmp_path):
    data = rows(tmp_path / "rows.npz", 160)
    return lambda model, **options: run_step(
        QuantizeStep.of(**{"model": model, "calibration": data, **options})
    )


@pytest.fixture
def speeds(monkeypatch):
    """In place of the clock, which would be flaky: a speed for each kind, less for each float layer."""
    by_kind = {"static": 2.0, "dynamic": 2.0}

    def timed(_, trial):
        trial.speedup = by_kind[trial.recipe.kind] - 0.1 * len(trial.recipe.float_layers)
        return trial.speedup

    monkeypatch.setattr(trials.Validator, "time", timed)
    return by_kind


def test_exactly_the_layers_that_cause_the_loss_stay_float(search, speeds, tmp_path):
    artifact = search(chain(tmp_path / "m.onnx", fragile=[1, 4], layers=8))
    details = artifact.details
    assert sorted(details["recipe"]["float_layers"]) == ["layer1", "layer4"]
    assert {each["name"] for each in details["worst_layers"][:2]} == {"layer1", "layer4"}
    assert not details["tried"][0]["passed"]
    assert artifact.accuracy.cosine > 0.99


def test_a_model_that_is_mostly_float_says_so(search, tmp_path):
    artifact = search(chain(tmp_path / "m.onnx", fragile=[0, 2], layers=3), tune_dense=False)
    assert "the gate needed 2 layers in float, so INT8 has only 1" in artifact.warnings


def test_a_safe_pass_wins_over_a_faster_one_that_may_be_luck(search, speeds, tmp_path):
    model = chain(tmp_path / "m.onnx", fragile=[1], layers=10)
    options = {"tune_dense": False, "reduce_range": True, "calibration_method": "minmax", "min_agreement": 0}
    closest = search(model, **options)
    assert closest.details["recipe"]["float_layers"] == ["layer1"]
    allowed = 1.1 * (1 - closest.accuracy.cosine)
    safe = search(model, **options, min_cosine=1 - allowed)
    assert len(safe.details["recipe"]["float_layers"]) > 1 and 1 - safe.accuracy.cosine < allowed / 1.2


def test_a_fragile_convolution_is_found(search, speeds, tmp_path):
    layers = [pointwise(2 * index, 16, 16) for index in range(5)]
    layers[0][0][:, 0] /= 1000
    images = normal(0, 32, 16, 8, 8)
    images[:, 0] *= 1000
    np.savez(tmp_path / "images.npz", image=images)
    artifact = search(convolutions(tmp_path / "m.onnx", *layers), calibration=tmp_path / "images.npz")
    assert artifact.details["recipe"]["float_layers"] == ["conv0"]


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_the_fastest_candidate_that_passes_wins(search, speeds, tmp_path, kind):
    speeds[kind] = 3.0
    details = search(chain(tmp_path / "m.onnx")).details
    assert [each["passed"] for each in details["tried"]] == [True, True]
    assert (details["recipe"]["kind"], details["worker_speedup"]) == (kind, 3.0)


def test_at_equal_speed_the_more_accurate_wins_and_slower_than_float_is_said(search, speeds, tmp_path):
    speeds.update(static=0.81, dynamic=0.8)
    artifact = search(chain(tmp_path / "m.onnx"))
    assert artifact.accuracy.relative_error == min(
        each["relative_error"] for each in artifact.details["tried"]
    )
    assert artifact.details["recipe"]["kind"] == "dynamic"
    assert "0.80 times the speed of FP32" in artifact.warnings[0]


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
    artifact = search(chain(tmp_path / "easy.onnx"), time_budget_s=1e-6)
    assert len(artifact.details["tried"]) == 1
    assert any("ran out of time" in each for each in artifact.warnings)
    with pytest.raises(RejectedError, match="raise time_budget_s"):
        search(chain(tmp_path / "hard.onnx", fragile=[2]), time_budget_s=1e-6)


def test_a_hopeless_candidate_is_cut_short_but_a_winner_sees_every_sample(search, monkeypatch, tmp_path):
    monkeypatch.setattr(trials, "_SCREEN_FROM_S", 0)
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
    onnx.helper.set_model_props(graph, {"task": "TinyModel"})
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
