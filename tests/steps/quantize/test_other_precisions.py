"""Tuned dense layers, 16-bit activations and 4-bit weights."""

from collections import Counter

import numpy as np
import onnx
import pytest

from airflow_edge_provider.errors import InputError, RejectedError
from airflow_edge_provider.fleet.config import load_fleet
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support.quantize_models import chain, convolutions, matmul, normal, pointwise, rows


@pytest.fixture
def quantize(run_step, tmp_path):
    data = rows(tmp_path / "rows.npz", 48)
    return lambda model, device="local", **options: run_step(
        QuantizeStep.of(**{"model": model, "calibration": data, **options}), device
    )


def operators(artifact):
    return Counter(node.op_type for node in onnx.load(artifact.uri).graph.node)


def test_a_loud_channel_is_balanced_so_that_its_layer_need_not_stay_float(quantize, tmp_path):
    model = chain(tmp_path / "m.onnx", loud=[1], layers=2)
    with pytest.raises(RejectedError):
        quantize(model, recipe="dynamic")
    tuned = quantize(model, recipe="dynamic", tune_dense=True)
    assert (tuned.details["calibration_samples"], tuned.accuracy.samples) == (24, 24)
    found = quantize(model).details
    assert (found["recipe"]["tune_dense"], found["int8_layers"]) == (True, 2)


def test_int16_is_an_option_and_the_last_step_of_the_search(quantize, tmp_path):
    images = normal(0, 16, 8, 8, 8)
    images[:, :, 0, 0] = 200  # one bright pixel sets the scale
    np.savez(tmp_path / "images.npz", image=images)
    model = convolutions(tmp_path / "m.onnx", pointwise(0, 8, 8))
    options = {"calibration": tmp_path / "images.npz", "max_relative_error": 0.005}
    with pytest.raises(RejectedError):
        quantize(model, activations="int8", **options)
    searched, asked = (
        quantize(model, **options),
        quantize(model, activations="int16", recipe="static", reduce_range=True, **options),
    )
    assert searched.sha256 == asked.sha256
    assert onnx.TensorProto.UINT16 in {tensor.data_type for tensor in onnx.load(asked.uri).graph.initializer}
    assert [any("16 bits" in text for text in built.warnings) for built in (searched, asked)] == [True, False]
    with pytest.raises(InputError, match="dynamic has no int16 activations"):
        quantize(model, activations="int16", recipe="dynamic")


def test_int4_packs_the_weights_and_is_gated(quantize, tmp_path):
    model = matmul(tmp_path / "m.onnx", normal(0, 32, 512), "embedding")
    artifact = quantize(model, recipe="int4")
    assert (artifact.precision, artifact.verified, operators(artifact)) == ("int4", True, {"MatMulNBits": 1})
    assert artifact.size_bytes < 0.17 * model.stat().st_size
    with pytest.raises(RejectedError, match=r"INT4 candidates .* below min_cosine"):
        quantize(model, recipe="int4", min_cosine=0.9999)


def test_int4_leaves_a_fragile_layer_in_float_on_a_device_too(quantize, board, tmp_path):
    model = chain(tmp_path / "m.onnx", fragile=[1], layers=2)
    remote, local = quantize(model, board, recipe="int4"), quantize(model, recipe="int4")
    assert (remote.details["recipe"]["float_layers"], remote.sha256) == (["layer1"], local.sha256)
    assert (operators(remote)["MatMulNBits"], remote.cached) == (1, False)


def test_int4_ranks_layers_on_other_samples_than_the_gates_even_untuned(quantize, tmp_path):
    model = matmul(tmp_path / "m.onnx", normal(0, 32, 512), "embedding")
    assert quantize(model, recipe="int4", tune_dense=False).accuracy.samples == 24


def test_int4_names_the_recipe_for_a_model_without_dense_layers(quantize, tmp_path):
    with pytest.raises(InputError, match="use the recipe static"):
        quantize(convolutions(tmp_path / "m.onnx", pointwise(0, 8, 8)), recipe="int4", calibration=None)


def test_a_fleets_variant_int4_has_that_recipe_whatever_the_model_says(tmp_path):
    def recipes(variants):
        (tmp_path / "fleet.yaml").write_text(
            "models: {m: {source: m.onnx, recipe: static}}\n"
            f"devices: {{d: {{device: local, variants: {variants}}}}}\n"
        )
        return [
            cell.build.options["recipe"] for cell in load_fleet(tmp_path / "fleet.yaml").devices["d"].cells
        ]

    assert recipes("[int8, int4]") == ["static", "int4"]
    with pytest.raises(InputError, match="does not apply to int4"):
        recipes("{int4: {recipe: dynamic}}")
