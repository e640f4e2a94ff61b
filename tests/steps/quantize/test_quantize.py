import json
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, JobError, RejectedError
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.quantize import worker as quantize_worker
from airflow_edge_provider.steps.quantize.step import QuantizeStep, quantize_on_worker
from tests.support import models
from tests.support.quantize_models import chain, convolutions, matmul, normal, pointwise, rows, run


@pytest.fixture
def quantize(run_step):
    return lambda model, device="local", **options: run_step(QuantizeStep.of(model=model, **options), device)


@pytest.fixture
def data(tmp_path):
    return rows(tmp_path / "rows.npz")


@pytest.fixture
def builds(monkeypatch):
    """One entry for each time that the worker really quantizes."""
    calls, real = [], quantize_worker.build
    monkeypatch.setattr(quantize_worker, "build", lambda *given: calls.append(given) or real(*given))
    return calls


def operators(artifact):
    return Counter(node.op_type for node in onnx.load(artifact.uri).graph.node)


@pytest.mark.parametrize("recipe", ["auto", "static", "dynamic"])
def test_the_recorded_accuracy_is_that_of_the_stored_file(quantize, cnn, images, tmp_path, recipe):
    validation = models.images(tmp_path / "validation.npz", seed=2)
    artifact = quantize(cnn, calibration=images, validation=validation, recipe=recipe)
    samples = np.load(validation)["image"][:, None]
    before, after = (
        np.concatenate([run(path, image=each) for each in samples]) for path in (cnn, artifact.uri)
    )
    assert (artifact.precision, artifact.verified, artifact.cached) == ("int8", True, False)
    assert artifact.accuracy.max_diff == pytest.approx(np.abs(before - after).max(), rel=1e-4)
    assert artifact.accuracy.max_diff > 0
    assert artifact.accuracy.top1_agreement == np.mean(before.argmax(1) == after.argmax(1))
    assert artifact.device.runtimes["onnxruntime"].version


def test_a_record_holds_what_builds_it_again(quantize, cnn, images):
    first = quantize(cnn, calibration=images, recipe="static", exclude_nodes=["conv0"])
    again = quantize(first.parents[0], **first.build["options"])
    assert (again.sha256, again.cached) == (first.sha256, True)


def test_random_data_is_unverified_and_never_rejected(quantize, tmp_path):
    artifact = quantize(chain(tmp_path / "m.onnx", fragile=[2]))
    assert (artifact.accuracy.passed, artifact.accuracy.verified, artifact.verified) == (False, False, False)
    assert "random data" in artifact.warnings[0]
    assert len(artifact.details["tried"]) == 1


def test_random_calibration_is_still_judged_on_real_validation_data(quantize, tmp_path):
    np.savez(tmp_path / "large.npz", x=normal(0, 40, 32, scale=100))
    with pytest.raises(RejectedError, match="relative error"):
        quantize(chain(tmp_path / "m.onnx"), validation=tmp_path / "large.npz", recipe="static")


def test_one_recipe_that_fails_is_rejected_and_no_model_is_stored(quantize, store, data, tmp_path):
    with pytest.raises(RejectedError, match="below min_cosine") as caught:
        quantize(chain(tmp_path / "m.onnx", fragile=[2]), calibration=data, recipe="static")
    assert "auto" in caught.value.remedy
    assert not list((tmp_path / "store").rglob("*.onnx"))


def test_excluded_nodes_stay_float_and_a_misspelt_one_is_named(quantize, data, tmp_path):
    model = chain(tmp_path / "m.onnx", fragile=[2])
    artifact = quantize(model, calibration=data, recipe="dynamic", exclude_nodes=["layer2"])
    assert (operators(artifact)["MatMul"], operators(artifact)["MatMulInteger"]) == (1, 5)
    with pytest.raises(InputError, match="did you mean 'layer2'"):
        quantize(model, calibration=data, exclude_nodes=["layer_2"])


@pytest.mark.parametrize("per_channel", [True, False])
def test_per_channel_sets_the_number_of_scales(quantize, data, tmp_path, per_channel):
    artifact = quantize(chain(tmp_path / "m.onnx", layers=1), calibration=data, per_channel=per_channel)
    sizes = {
        each.name: numpy_helper.to_array(each).size for each in onnx.load(artifact.uri).graph.initializer
    }
    assert sizes["w0_scale"] == (32 if per_channel else 1)


def test_percentile_calibration_survives_an_outlier_that_ruins_minmax(quantize, data, tmp_path):
    samples = normal(1, 800, 32)
    samples[0, 0] = 1000
    np.savez(tmp_path / "outlier.npz", x=samples)
    options = {"calibration": tmp_path / "outlier.npz", "validation": data, "recipe": "static"}
    model = chain(tmp_path / "m.onnx", layers=1)
    with pytest.raises(RejectedError):
        quantize(model, **options)
    assert quantize(model, calibration_method="percentile", **options).accuracy.cosine > 0.999


def test_labels_and_a_metric_reach_the_gate(quantize, tmp_path):
    weight = normal(1, 32, 4)
    model = matmul(tmp_path / "m.onnx", weight)
    data = rows(tmp_path / "labelled.npz", labels=(normal(0, 64, 32) @ weight).argmax(1))
    accuracy = quantize(model, calibration=data, max_accuracy_drop=0.1).accuracy
    assert (accuracy.reference_score, accuracy.score) == (1, accuracy.top1_agreement)

    def exact(outputs, labels):
        return np.isin(outputs["y"].round(4), (normal(0, 64, 32) @ weight).round(4)).mean()

    with pytest.raises(RejectedError, match="the metric fell"):
        quantize(model, calibration=data, metric=exact, recipe="static")


def test_the_tensorrt_recipe_gives_the_pairs_that_its_parser_takes(store, cnn, images, tmp_path):
    work = Workspace(store, tmp_path)
    step = QuantizeStep.of(model=cnn, calibration=images, recipe="tensorrt")
    artifact = quantize_on_worker(work, resolve(work, str(cnn)), step)
    graph = onnx.load(work.path(artifact.files["model"])).graph
    stored = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    producers = {node.output[0]: node.op_type for node in graph.node}
    pairs = [node for node in graph.node if node.op_type == "DequantizeLinear"]
    assert len(pairs) == 6
    for node in pairs:
        assert stored[node.input[2]].dtype == np.int8
        assert not stored[node.input[2]].any()
        assert producers[node.input[0]] == "QuantizeLinear"
    assert artifact.accuracy.passed


def test_the_tensorrt_recipe_is_not_blamed_for_overflow_on_this_cpu(quantize, tmp_path):
    ones = np.ones((64, 64, 1, 1), np.float32), np.zeros(64, np.float32)
    np.savez(tmp_path / "ones.npz", image=1 + normal(0, 8, 64, 8, 8, scale=0.01))
    model = convolutions(tmp_path / "m.onnx", ones, ones)
    assert (
        quantize(model, calibration=tmp_path / "ones.npz", recipe="tensorrt").accuracy.relative_error < 0.02
    )


class TestData:
    def test_half_of_the_calibration_data_is_held_out(self, quantize, builds, data, tmp_path):
        artifact = quantize(chain(tmp_path / "m.onnx"), calibration=data)
        split = builds[0][2]
        seen, held = (
            {each["x"].tobytes() for each in side.batches()} for side in (split.calibration, split.validation)
        )
        assert (len(seen), len(held), seen & held) == (32, 32, set())
        assert {each.tobytes() for each in np.load(data)["x"][artifact.details["held_out"]]} == held

    @pytest.mark.parametrize(
        ("calibration", "validation", "counts"),
        [((0, 64), (0, 64), (32, 32)), ((0, 64), (48, 64), (48, 16)), ((0, 16), (0, 64), (16, 48))],
    )
    def test_samples_in_both_sets_serve_only_one(self, quantize, tmp_path, calibration, validation, counts):
        for name, span in (("c.npz", calibration), ("v.npz", validation)):
            np.savez(tmp_path / name, x=normal(0, 64, 32)[slice(*span)])
        artifact = quantize(
            chain(tmp_path / "m.onnx"),
            calibration=tmp_path / "c.npz",
            validation=tmp_path / "v.npz",
            recipe="static",
        )
        assert (artifact.details["calibration_samples"], artifact.accuracy.samples) == counts
        assert "in both" in artifact.warnings[0]

    def test_a_single_sample_verifies_nothing(self, quantize, tmp_path):
        assert not quantize(chain(tmp_path / "m.onnx"), calibration=rows(tmp_path / "one.npz", 1)).verified

    def test_a_fixed_batch_is_padded_and_the_padding_not_counted(self, quantize, tmp_path):
        model = models.cnn(tmp_path / "m.onnx", batch=4)
        data = models.images(tmp_path / "images.npz", samples=42)
        assert quantize(model, calibration=data, min_agreement=0.8).accuracy.samples == 21


class TestCache:
    def test_an_unchanged_model_is_quantized_once(self, quantize, builds, cnn, images, tmp_path):
        first = quantize(cnn, calibration=images)
        second = quantize(cnn, calibration=images.rename(tmp_path / "moved.npz"))
        assert (len(builds), second.cached, second.sha256) == (1, True, first.sha256)
        assert (second.accuracy, second.id != first.id) == (first.accuracy, True)
        assert second.build["options"]["calibration"].endswith("moved.npz")

    def test_changed_external_weights_data_or_options_rebuild(self, quantize, builds, images, tmp_path):
        model = models.cnn(tmp_path / "m.onnx", external=True)
        options = {"calibration": images, "recipe": "static", "min_agreement": 0.5, "min_cosine": 0.9}
        graph, first = model.read_bytes(), quantize(model, **options)
        models.cnn(model, external=True, seed=5)
        assert model.read_bytes() == graph
        assert quantize(model, **options).sha256 != first.sha256
        models.images(images, seed=7)
        quantize(model, **options)
        quantize(model, **options, per_channel=False)
        assert len(builds) == 4

    def test_a_rejection_is_not_searched_for_again(self, quantize, builds, cli, cnn, images):
        first = cli("quantize", cnn, "--calibration", images, "--min-cosine", "1", code=1)
        assert "Worst layers" in first.stderr
        with pytest.raises(RejectedError, match="Worst layers"):
            quantize(cnn, calibration=images, min_cosine=1)
        assert not builds

    def test_a_metric_is_asked_again_although_the_model_is_reused(self, quantize, builds, cnn, images):
        scores = iter([1, 1, 1, 0.99, 1, 0, 1, 0])
        options = {"calibration": images, "recipe": "static", "metric": lambda *_: next(scores)}
        quantize(cnn, **options)
        again = quantize(cnn, **options)
        assert (again.cached, again.accuracy.score, len(builds)) == (True, 0.99, 1)
        with pytest.raises(RejectedError, match="the metric fell"):
            quantize(cnn, **options)

    def test_a_hit_imports_nothing_heavy(self, quantize, cnn, images):
        quantize(cnn, calibration=images)
        command = [
            sys.executable,
            "-X",
            "importtime",
            "-m",
            "airflow_edge_provider",
            "quantize",
            cnn,
            "--json",
        ]
        done = subprocess.run([*command, "--calibration", images], capture_output=True, text=True, check=True)
        imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
        assert json.loads(done.stdout)["cached"]
        assert "pydantic" in imported
        assert not imported & {"numpy", "onnx", "onnxruntime", "airflow"}


class TestKnownFailures:
    """What goes wrong when ONNX Runtime's quantizer is called directly."""

    @pytest.fixture
    def pictures(self, tmp_path):
        np.savez(tmp_path / "pictures.npz", image=normal(0, 16, 4, 8, 8))
        return tmp_path / "pictures.npz"

    def test_preprocessing_needs_no_sympy_and_leaves_no_litter_or_unused_import(
        self, cli, pictures, tmp_path
    ):
        model = convolutions(tmp_path / "m.onnx", pointwise(0, 8, 4), pointwise(2, 8, 8), batch_norm=True)
        (blocked := tmp_path / "blocked").mkdir()
        (blocked / "sympy.py").write_text(
            "raise ModuleNotFoundError(\"No module named 'sympy'\", name='sympy')"
        )
        before = set(tmp_path.iterdir())
        record = cli.json("quantize", model, "--calibration", pictures, env={"PYTHONPATH": str(blocked)})
        result = onnx.load(record["uri"])
        assert "BatchNormalization" not in {node.op_type for node in result.graph.node}
        assert [entry.domain for entry in result.opset_import] == [""]
        assert {path.name for path in set(tmp_path.iterdir()) - before} <= {"store", "local-work"}

    @pytest.mark.parametrize(("opset", "ir_version"), [(11, 6), (9, 4)])
    def test_an_old_opset_is_raised_so_that_per_channel_loads(
        self, quantize, pictures, tmp_path, opset, ir_version
    ):
        model = convolutions(tmp_path / "m.onnx", pointwise(0, 8, 4), opset=opset, ir_version=ir_version)
        artifact = quantize(model, calibration=pictures, recipe="static")
        assert artifact.details["opset"] == 13
        assert run(artifact.uri, image=normal(1, 1, 4, 8, 8)).shape == (1, 8, 8, 8)

    def test_the_result_claims_the_lowest_ir_version(self, quantize, pictures, tmp_path):
        model = convolutions(tmp_path / "m.onnx", pointwise(0, 8, 4), ir_version=10)
        assert quantize(model, calibration=pictures).details["ir_version"] == 8

    def test_a_float16_model_is_refused(self, quantize, tmp_path):
        with pytest.raises(InputError, match="float16") as caught:
            quantize(matmul(tmp_path / "m.onnx", np.ones((8, 8), np.float16)))
        assert "float32" in caught.value.remedy

    @pytest.mark.parametrize("recipe", ["static", "dynamic"])
    def test_a_product_of_ones_is_right_or_rejected(self, quantize, tmp_path, recipe):
        model = matmul(tmp_path / "m.onnx", np.ones((64, 32), np.float32))
        np.savez(
            tmp_path / "ones.npz",
            x=np.linspace(0.99, 1, 8, dtype=np.float32)[:, None] * np.ones(64, np.float32),
        )
        ones, options = np.ones((1, 64), np.float32), {"calibration": tmp_path / "ones.npz", "recipe": recipe}
        assert run(quantize(model, **options).uri, x=ones) == pytest.approx(64, rel=0.02)

        # 8-bit weights overflow on some processors only; the gate must say which kind this one is.
        unchecked = quantize(model, **options, reduce_range=False, max_relative_error=9)
        if run(unchecked.uri, x=ones).max() < 50:
            with pytest.raises(RejectedError, match="relative error"):
                quantize(model, **options, reduce_range=False)
        else:
            assert quantize(model, **options, reduce_range=False).accuracy.passed

    @pytest.mark.parametrize("value", [np.inf, np.nan])
    def test_a_sample_that_is_not_finite_is_named(self, quantize, tmp_path, value):
        samples = normal(0, 16, 32)
        samples[11, 3] = value
        np.savez(tmp_path / "bad.npz", x=samples)
        with pytest.raises(InputError, match=r"sample 11 of .*bad\.npz.*'x'"):
            quantize(chain(tmp_path / "m.onnx"), calibration=tmp_path / "bad.npz")
        assert not any(path.is_file() for path in (tmp_path / "store").rglob("*"))

    def test_an_activation_that_overflows_is_named(self, quantize, data, tmp_path):
        with pytest.raises(InputError, match="'y' becomes NaN or infinite"):
            quantize(
                matmul(tmp_path / "m.onnx", np.full((32, 4), 3e38, np.float32)),
                calibration=data,
                recipe="static",
            )

    def test_convolutions_are_never_quantized_dynamically(self, quantize, cnn, images, pictures, tmp_path):
        assert operators(quantize(cnn, calibration=images, recipe="dynamic"))["Conv"] == 2
        searched = quantize(cnn, calibration=images).details
        assert {each["kind"] for each in searched["tried"]} == {"static"}
        assert searched["worker_speedup"] > 0
        with pytest.raises(InputError, match="use the recipe static"):
            quantize(
                convolutions(tmp_path / "m.onnx", pointwise(0, 8, 4)), calibration=pictures, recipe="dynamic"
            )


class TestOddModels:
    def test_an_int8_model_or_one_without_layers_is_refused(self, quantize, cnn, data, tmp_path):
        with pytest.raises(InputError, match="already quantized"):
            quantize(quantize(cnn))
        ends = [models.tensor("x", ["N", 32])], [models.tensor("y", ["N", 32])]
        with pytest.raises(InputError, match="no layer"):
            quantize(
                models.save(tmp_path / "m.onnx", [helper.make_node("Relu", ["x"], ["y"])], *ends),
                calibration=data,
            )

    @pytest.mark.parametrize("recipe", ["auto", "static", "dynamic", "tensorrt"])
    def test_unnamed_gemms_constant_weights_control_flow_and_a_label_output(
        self, quantize, data, tmp_path, recipe
    ):
        make, tensor = helper.make_node, models.tensor
        branches = {
            f"{side}_branch": helper.make_graph(
                [make(operator, ["hidden:0"], [side])], side, [], [tensor(side, None)]
            )
            for side, operator in (("then", "Relu"), ("else", "Neg"))
        }
        nodes = [
            make("Constant", [], ["w"], value=numpy_helper.from_array(normal(0, 16, 32))),
            make("Gemm", ["x", "w", "b"], ["hidden:0"], transB=1),
            make("ReduceMax", ["x"], ["top"], keepdims=0),
            make("Cast", ["top"], ["flag"], to=TensorProto.BOOL),
            make("If", ["flag"], ["a/b"], **branches),
            make("Gemm", ["a/b", "v"], ["scores"]),
            make("ArgMax", ["scores"], ["label"], axis=1, keepdims=0),
        ]
        outputs = [tensor("label", ["N"], TensorProto.INT64), tensor("scores", ["N", 3])]
        weights = {"b": normal(1, 16), "v": normal(2, 16, 3)}
        model = models.save(tmp_path / "m.onnx", nodes, [tensor("x", ["N", 32])], outputs, weights)
        artifact = quantize(model, calibration=data, recipe=recipe, min_cosine=0.98)
        assert artifact.details["int8_layers"] == 2
        assert set(artifact.accuracy.outputs) == {"label", "scores"}
        assert 0 < artifact.accuracy.relative_error < 0.1


def test_timeout_s_bounds_the_work_on_the_worker(run_step, tmp_path):
    step = QuantizeStep.of(model=chain(tmp_path / "m.onnx"), calibration=rows(tmp_path / "many.npz", 20_000))
    with pytest.raises(JobError, match="deadline"):
        run_step(step, timeout_s=0.2)
