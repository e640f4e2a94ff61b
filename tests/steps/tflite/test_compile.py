"""The real onnx2tf. Its environment is made once, in the user's cache folder."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx import TensorProto, helper, numpy_helper

from airflow_edge_provider.errors import InputError, RejectedError
from airflow_edge_provider.fleet.config import load_fleet
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.tflite.step import TfliteStep
from tests.support import models, shapes
from tests.support.cells import failure_of
from tests.support.quantize_models import normal, with_one_head

FEW_SAMPLES = "the gate saw only 16 samples; give more validation data"


def in_litert(artifact, feed):
    """Through the file's own signature, as an app would run it."""
    return Interpreter(artifact.uri).get_signature_runner()(**feed)


def in_onnxruntime(path, feed):
    session = onnxruntime.InferenceSession(path)
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, feed), strict=True))


@pytest.fixture(scope="module")
def mobilenet(tmp_path_factory):
    """MobileNetV2 with seeded weights, and batch statistics that keep its signal alive."""
    import torch
    from torch import nn

    def conv(inputs, outputs, kernel=1, stride=1, groups=1, linear=False):
        layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        norm = nn.BatchNorm2d(outputs, momentum=1.0)
        if not linear:  # untrained and centred on zero, it would amplify any rounding from layer to layer
            nn.init.constant_(norm.bias, 1.5)
        return [layer, norm, nn.Identity() if linear else nn.ReLU6()]

    class Block(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return x + y if self.residual else y

    torch.manual_seed(0)
    layers, width = conv(3, 32, 3, 2), 32
    stages = [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]
    for expansion, outputs, count, stride in stages:
        for index in range(count):
            wide = width * expansion
            expand = conv(width, wide) if expansion > 1 else []
            depthwise = conv(wide, wide, 3, 1 if index else stride, wide)
            layers.append(Block(*expand, *depthwise, *conv(wide, outputs, linear=True)))
            layers[-1].residual, width = index > 0, outputs
    model = nn.Sequential(
        *layers, *conv(320, 1280), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    )
    assert sum(each.numel() for each in model.parameters()) == 3_504_872
    folder = tmp_path_factory.mktemp("mobilenet")
    data = models.images(folder / "data.npz", samples=32, size=224)
    image = torch.from_numpy(np.load(data)["image"])
    with torch.no_grad():
        model.train()(image[:16])
    path = folder / "mobilenet_v2.onnx"
    torch.onnx.export(
        model.eval(), (image[:1],), path, input_names=["image"], output_names=["logits"], dynamo=False
    )
    return path, data


@pytest.mark.system
@pytest.mark.xdist_group("mobilenet")
@pytest.mark.parametrize(("precision", "share", "cosine"), [("fp16", 0.52, 0.9999), ("int8", 0.31, 0.99)])
def test_mobilenet_v2_runs_in_litert_and_matches_onnx_runtime(precision, share, cosine, mobilenet, run_step):
    path, data = mobilenet
    step = TfliteStep.of(
        model=path, precision=precision, calibration=data, min_agreement=0.7, model_task="classification"
    )
    artifact = run_step(step)
    assert artifact.accuracy.passed and artifact.accuracy.verified
    not_of_speed = [warning for warning in artifact.warnings if "the speed of FP32" not in warning]
    assert not_of_speed == ([FEW_SAMPLES] if precision == "int8" else [])
    assert artifact.size_bytes < share * path.stat().st_size
    assert artifact.accuracy.samples == len(artifact.details.get("held_out", range(32)))
    feed = {"image": np.load(data)["image"][:1]}
    got, wanted = in_litert(artifact, feed)["logits"][0], in_onnxruntime(path, feed)["logits"][0]
    assert got.dtype == np.float32
    assert got @ wanted / np.linalg.norm(got) / np.linalg.norm(wanted) > cosine
    again = run_step(step)
    assert (artifact.cached, again.cached, again.sha256) == (False, True, artifact.sha256)


@pytest.mark.system
def test_names_layouts_and_the_source_survive(tmp_path, run_step):
    """Equal dimensions hide a wrong layout, and onnx2tf renames what has a colon."""
    random = np.random.default_rng(0)
    nodes = [
        helper.make_node("Conv", ["images:0", "w"], ["conv"], pads=[1] * 4),
        helper.make_node("Relu", ["conv"], ["z/features"]),
        helper.make_node("MaxPool", ["z/features"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Gather", ["table", "ids"], ["a:embedded"]),
    ]
    path = models.save(
        tmp_path / "awkward.onnx",
        nodes,
        [models.tensor("images:0", ["N", 4, 8, 8]), models.tensor("ids", ["N", "S"], TensorProto.INT64)],
        [
            models.tensor("z/features", ["N", 4, 8, 8]),
            models.tensor("pooled", ["N", 4, 4, 4]),
            models.tensor("a:embedded", ["N", "S", 4]),
        ],
        {"w": random.normal(size=(4, 4, 3, 3)).astype("f"), "table": random.normal(size=(50, 4)).astype("f")},
        external=True,
    )
    before = {each: each.read_bytes() for each in tmp_path.glob("awkward*")}
    artifact = run_step(TfliteStep.of(model=path, precision="fp32", shapes={"ids": [1, 5]}))
    assert {each: each.read_bytes() for each in tmp_path.glob("awkward*")} == before
    assert [(spec.name, spec.shape) for spec in artifact.input_specs] == [
        ("images:0", [1, 4, 8, 8]),
        ("ids", [1, 5]),
    ]
    assert artifact.details["mapping"]["transposed_outputs"] == {"pooled": [0, 3, 1, 2]}
    assert artifact.accuracy.passed and not artifact.accuracy.verified
    feed = {"images:0": random.normal(size=(1, 4, 8, 8)).astype("f"), "ids": np.arange(5)[None]}
    got = in_litert(artifact, feed)
    for name, wanted in in_onnxruntime(path, feed).items():
        np.testing.assert_allclose(got[name], wanted, atol=1e-4)
    assert run_step(InvokeStep.of(model=artifact, reference=path)).accuracy.passed


@pytest.mark.system
def test_int8_that_fails_the_gate_is_rejected_and_not_stored(cnn, images, tmp_path, run_step):
    with pytest.raises(RejectedError, match=r"(?s)fails the accuracy gate.*use fp16"):
        run_step(TfliteStep.of(model=cnn, precision="int8", calibration=images, max_relative_error=1e-4))
    assert not list(Path(tmp_path, "store").rglob("*.tflite"))


@pytest.mark.system
def test_a_padded_max_pool_as_in_resnet_is_fully_int8(images, tmp_path, run_step):
    nodes = [
        helper.make_node("Conv", ["image", "w"], ["conv"], pads=[1] * 4),
        helper.make_node("MaxPool", ["conv"], ["y"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    ]
    weights = {"w": np.random.default_rng(0).normal(size=(8, 3, 3, 3)).astype("f")}
    ends = [models.tensor("image", [1, 3, 16, 16])], [models.tensor("y", [1, 8, 8, 8])]
    path = models.save(tmp_path / "stem.onnx", nodes, *ends, weights)
    artifact = run_step(TfliteStep.of(model=path, precision="int8", calibration=images, target="npu"))
    assert artifact.details["recipe"] == "full" and "NPU" not in str(artifact.warnings)
    assert "PADV2" in [each["op_name"] for each in Interpreter(artifact.uri)._get_ops_details()]


@pytest.mark.system
def test_dense_layers_whose_activations_have_no_one_range_get_int8_weights(tmp_path, run_step):
    random = np.random.default_rng(0)
    ends = [models.tensor("x", [1, 4, 64])], [models.tensor("y", [1, 4, 64])]
    weights = {"w": random.normal(size=(64, 64)).astype("f")}
    path = models.save(
        tmp_path / "dense.onnx", [helper.make_node("MatMul", ["x", "w"], ["y"])], *ends, weights
    )
    samples = random.normal(size=(16, 4, 64)).astype("f")
    samples[0] *= 1000
    np.savez(seen := tmp_path / "outlier.npz", x=samples[:8])
    np.savez(everything := tmp_path / "all.npz", x=samples)
    options = {"calibration": seen, "validation": everything, "target": "npu"}
    artifact = run_step(TfliteStep.of(model=path, precision="int8", **options))
    assert artifact.accuracy.samples == 8 and "used only to calibrate" in artifact.warnings[1]
    assert artifact.details["recipe"] == "dynamic" and "only weights are int8" in artifact.warnings[0]
    assert artifact.size_bytes < path.stat().st_size / 2


@pytest.mark.system
def test_a_detector_passes_with_its_joined_head_and_all_after_it_in_float(
    tmp_path_factory, tmp_path, run_step
):
    trained = shapes.detector(tmp_path_factory)
    model = with_one_head(trained.model, tmp_path / "m.onnx")
    artifact = run_step(TfliteStep.of(model=model, precision="int8", **trained.options()))
    details, accuracy = artifact.details, artifact.accuracy
    assert (details["recipe"], details["float_layers"], details["int8_layers"]) == (
        "mixed",
        ["head"],
        5,
    )
    assert (accuracy.metric, accuracy.score) == ("map", pytest.approx(accuracy.reference_score, abs=0.01))
    operators = [each["op_name"] for each in Interpreter(artifact.uri)._get_ops_details()]
    assert operators.count("QUANTIZE") == operators.count("DEQUANTIZE") == 1


@pytest.mark.system
def test_a_loud_channel_is_balanced_and_full_int8_passes_at_a_batch_of_two(tmp_path, run_step):
    model = onnx.load(models.cnn(tmp_path / "m.onnx", batch=2))
    stored = {each.name: each for each in model.graph.initializer}
    loud = np.float32([300] + [1] * 7)[:, None, None]
    for name, factors in (("w0", loud[:, None]), ("w1", 1 / loud)):
        stored[name].CopyFrom(numpy_helper.from_array(numpy_helper.to_array(stored[name]) * factors, name))
    onnx.save(model, tmp_path / "m.onnx")
    data = models.images(tmp_path / "images.npz", samples=64)
    options = {"calibration": data, "validation": models.images(tmp_path / "more.npz", seed=2)}
    artifact = run_step(TfliteStep.of(model=tmp_path / "m.onnx", precision="int8", target="npu", **options))
    assert (artifact.details["recipe"], artifact.details["int8_layers"]) == ("full", 3)


@pytest.mark.system
def test_products_with_stored_matrices_are_fully_int8(tmp_path, run_step):
    """One matrix is used twice, and then there is one for each head."""
    nodes = [helper.make_node("MatMul", [x, w], [y]) for x, w, y in ("xwa", "awb", "bvy")]
    weights = {"w": normal(0, 32, 32), "v": normal(1, 2, 32, 8)}
    ends = [models.tensor("x", [1, 2, 4, 32])], [models.tensor("y", [1, 2, 4, 8])]
    path = models.save(tmp_path / "dense.onnx", nodes, *ends, weights)
    np.savez(data := tmp_path / "data.npz", x=normal(2, 32, 2, 4, 32))
    artifact = run_step(TfliteStep.of(model=path, precision="int8", calibration=data, target="npu"))
    assert (artifact.details["recipe"], artifact.details["int8_layers"]) == ("full", 3)
    operators = [each["op_name"] for each in Interpreter(artifact.uri)._get_ops_details()]
    assert (operators.count("FULLY_CONNECTED"), operators.count("BATCH_MATMUL")) == (2, 1)


@pytest.mark.system
def test_an_operator_that_onnx2tf_lacks_is_named(tmp_path, run_step):
    node = helper.make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml")
    graph = helper.make_graph([node], "test", [models.tensor("x", [1, 4])], [models.tensor("y", [1, 4])])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    (path := tmp_path / "m.onnx").write_bytes(
        helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    )
    with pytest.raises(InputError, match=r"(?s)onnx2tf cannot convert the operator BINARIZER"):
        run_step(TfliteStep.of(model=path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "int8 needs calibration"),
        ({"precision": "int4"}, "precision"),
        ({"python": "/no/such/python"}, "not an executable"),
        ({"python": sys.executable}, r"(?s)lacks onnx2tf.*pip install onnx2tf=="),
    ],
)
def test_bad_options_are_refused_before_any_conversion(options, message, cnn, run_step):
    with pytest.raises(InputError, match=message):
        run_step(TfliteStep.of(model=cnn, **options))


def gated_network(path):
    """Hard-swish, a squeeze-and-excitation gate, SiLU and GELU, as PyTorch exports them."""
    import torch
    from torch import nn

    class Gate(nn.Sequential):
        def forward(self, x):
            return x * super().forward(x.mean((2, 3), keepdim=True))

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 64, 3, padding=1), nn.Hardswish()),
        *(nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Hardswish()),
        Gate(nn.Conv2d(64, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.Hardsigmoid()),
        *(nn.Conv2d(64, 64, 1), nn.SiLU(), nn.Conv2d(64, 64, 1), nn.GELU(), nn.Conv2d(64, 64, 1)),
    )
    example = (torch.zeros(1, 3, 16, 16),)
    torch.onnx.export(model.eval(), example, path, input_names=["image"], output_names=["y"], dynamo=False)
    return path


@pytest.mark.system
@pytest.mark.parametrize(("target", "recipe"), [("cpu", "mixed"), ("external", "full")])
def test_modern_layers_run_in_xnnpack_for_a_cpu_and_in_integers_for_an_npu(
    target, recipe, images, tmp_path, run_step
):
    model = gated_network(tmp_path / "m.onnx")
    options = {"precision": "int8", "calibration": images, "target": target, "model_task": "values"}
    artifact = run_step(TfliteStep.of(model=model, **options))
    assert artifact.details["recipe"] == recipe and "NPU" not in str(artifact.warnings)
    interpreter = Interpreter(artifact.uri)
    types = {each["index"]: each["dtype"] for each in interpreter.get_tensor_details()}
    operators = interpreter._get_ops_details()
    in_float = [each["op_name"] for each in operators if types[each["outputs"][0]] == np.float32]
    if recipe == "full":
        assert in_float == ["DEQUANTIZE"]
    else:
        interpreter.allocate_tensors()
        (delegated,) = interpreter._get_ops_details()[len(operators) :]
        assert list(delegated["outputs"]) == [interpreter.get_output_details()[0]["index"]]
        assert interpreter.get_input_details()[0]["index"] in delegated["inputs"]

    # Rounding alone leaves some channels a large part of a step off.
    feeds = [{"image": image[None]} for image in np.load(images)["image"]]
    errors = [in_litert(artifact, feed)["y"] - in_onnxruntime(model, feed)["y"] for feed in feeds]
    assert np.abs(np.mean(errors, axis=(0, 1, 3, 4))).max() < 0.25 * np.std(errors)


@pytest.mark.system
def test_a_search_that_ran_out_of_time_goes_on_from_there(
    tmp_path_factory, tmp_path, store, run_step, caplog
):
    trained = shapes.detector(tmp_path_factory)
    model = with_one_head(trained.model, tmp_path / "m.onnx")
    options = {"model": model, "precision": "int8", **trained.options()}
    assert "raise time_budget_s" in failure_of(TfliteStep.of(**options, time_budget_s=1e-3), store).remedy
    caplog.clear()
    with caplog.at_level("INFO"):
        artifact = run_step(TfliteStep.of(**options))
    assert caplog.text.count("known from an earlier search: mixed") == 1
    assert artifact.details["float_layers"] == ["head"] and artifact.details["worker_speedup"] > 0


@pytest.mark.parametrize(
    ("target", "variant", "built_for"),
    [("external", "int8", "npu"), ("nnapi", "int8", "npu"), ("gpu", "int8", None), ("npu", "fp16", "npu")],
)
def test_a_fleet_builds_for_the_npu_that_a_cell_runs_on(target, variant, built_for, tmp_path):
    (fleet := tmp_path / "fleet.yaml").write_text(
        "models: {net: {source: m.onnx, calibration: photos}}\n"
        f"devices: {{b: {{device: b, runtime: litert, target: {target}, variants: [{variant}]}}}}"
    )
    (cell,) = load_fleet(fleet).devices["b"].cells
    assert cell.build.options.get("target") == built_for
