"""Mistakes that trtexec would pass, or report only after a long build."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.tflite.step import TfliteStep
from tests.standins import trtexec_models as models


def refused(jetson, **options):
    with pytest.raises(InputError) as caught:
        jetson.compile(**options)
    assert caught.value.remedy and jetson.builds == []
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {}}, "'image' has the dynamic shape"),
        ({"shapes": {"imag": [1, 3, 8, 8]}}, "did you mean 'image'"),
        ({"shapes": {"image": [1, 3, 9, 9]}}, "the model takes"),
        ({"shapes": {"image": [1, 3]}}, "the model takes"),
        ({"shapes": {"image": {"min": [1, 3, 8, 8], "max": [2, 3, 8, 8]}}}, "lacks opt"),
        ({"shapes": {"image": {"min": [4], "opt": [2], "max": [8]}}}, "min <= opt <= max"),
        ({"precision": "int8"}, "INT8 needs scales"),
        (
            {"precision": "fp8"},
            "'fp8' is not valid\nRemedy: did you mean 'fp32'? The choices are fp16, fp32, int8",
        ),
        ({"calibration_cache": "scales.cache"}, "set precision to int8"),
        ({"trtexec_args": ["--int8"]}, "repeats or contradicts"),
        ({"trtexec_args": "--noTF32 --stronglyTyped"}, "would cancel the precision"),
        ({"plugins": ["absent.so"]}, "absent.so"),
        ({"tensorrt_version": "10.30"}, "it has 10.3.0 at"),
    ],
)
def test_bad_options(jetson, options, message):
    assert message in refused(jetson, **options)


@pytest.mark.parametrize("option", ["calibration", "validation"])
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.zeros(3), "b": np.zeros(3)}, "'image' is missing"),
        ({"image": np.full((2, 3, 8, 8), "text")}, "float32"),
    ],
)
def test_data_with_a_missing_or_wrong_typed_input(jetson, option, arrays, message):
    np.savez(jetson.folder / "bad.npz", **arrays)
    options = {"calibration": jetson.data, option: jetson.folder / "bad.npz"}
    assert message in refused(jetson, precision="int8", **options)


def test_validation_data_outside_the_shape_range(jetson):
    shapes = {"image": {"min": [20, 3, 8, 8], "opt": [20, 3, 8, 8], "max": [32, 3, 8, 8]}}
    assert "the engine was built for" in refused(jetson, shapes=shapes, validation=jetson.data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("TRT-8600-EntropyCalibration2\n", "is empty"),
        ('{"image": 0.1}', "not a calibration cache"),
        ("TRT-8600-EntropyCalibration2\ninput: 3c00f9f4\n", "no scale for the input 'image'"),
        (None, "scales.cache"),
    ],
)
def test_an_unusable_cache(jetson, content, message):
    cache = jetson.folder / "scales.cache"
    if content is not None:
        cache.write_text(content)
    assert message in refused(jetson, precision="int8", calibration_cache=cache)


def test_the_cache_of_another_model_with_the_same_input_and_output(jetson):
    other = models.classifier(jetson.folder / "other.onnx", prefix="other/")
    cache = models.calibration_cache(jetson.folder / "scales.cache", other)
    assert "is another model's" in refused(jetson, precision="int8", calibration_cache=cache)


def test_a_cache_on_11_with_the_way_forward(jetson):
    jetson.trtexec.configure(version="11.0.0")
    cache = models.calibration_cache(jetson.folder / "scales.cache", jetson.model)
    assert "give calibration data instead" in refused(jetson, precision="int8", calibration_cache=cache)


@pytest.mark.parametrize(
    ("zero_point", "options", "message"),
    [
        (np.uint8(0), {"precision": "int8"}, "'quantize' uses uint8"),
        (np.int8(3), {"precision": "int8"}, "zero point other than 0"),
        (np.int8(0), {}, "set precision to int8"),
        (np.int8(0), {"precision": "int8", "dla_core": 0}, "DLA does not run Q/DQ"),
        (np.int8(0), {"precision": "int8", "calibration_cache": "x"}, "has its own Q/DQ scales"),
    ],
)
def test_a_qdq_model_that_does_not_suit(jetson, zero_point, options, message):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], "quantize"),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
    ]
    weights = {"scale": np.array(0.1, np.float32), "zero": np.array(zero_point)}
    ends = [models.tensor("x", [1, 4])], [models.tensor("y", [1, 4])]
    model = models.save(jetson.folder / "qdq.onnx", nodes, *ends, weights)
    assert message in refused(jetson, model=model, shapes={}, **options)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [("x", TensorProto.DOUBLE, "is of type float64"), ("a,b", TensorProto.FLOAT, "rename the input")],
)
def test_an_input_that_trtexec_cannot_take(jetson, name, kind, message):
    ends = [models.tensor(name, [1], kind)], [models.tensor("y", [1], kind)]
    model = models.save(jetson.folder / "odd.onnx", [helper.make_node("Neg", [name], ["y"])], *ends)
    assert message in refused(jetson, model=model, shapes={})


def test_one_dimension_with_two_sizes(jetson):
    ends = [models.tensor(name, ["n"]) for name in "ab"], [models.tensor("y", ["n"])]
    model = models.save(jetson.folder / "sum.onnx", [helper.make_node("Add", ["a", "b"], ["y"])], *ends)
    assert "the dimension 'n'" in refused(jetson, model=model, shapes={"a": [1], "b": [2]})


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"version": "8.0.1"}, "oldest that works is 8.2"), ({"fault": "no_gpu"}, "no CUDA-capable device")],
)
def test_an_install_that_cannot_work(jetson, settings, message):
    jetson.trtexec.configure(**settings)
    assert message in refused(jetson)


def test_an_ort_file_is_refused_by_both_compilers(jetson):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = model = str(jetson.folder / "net.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(jetson.model, options)
    assert ".ort format" in refused(jetson, model=model)
    with pytest.raises(InputError, match=r"\.ort format"):
        jetson.run(TfliteStep.of(model=model))
