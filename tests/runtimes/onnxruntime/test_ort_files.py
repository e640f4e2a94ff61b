"""Models in ONNX Runtime's own ``.ort`` format."""

import random

import onnxruntime
import pytest

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support.cells import QUICK


@pytest.fixture
def ort_file(cnn):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(cnn.with_suffix(".ort"))
    onnxruntime.InferenceSession(cnn, options)
    return cnn.with_suffix(".ort")


def test_it_is_profiled_and_checked_against_its_source(run_step, ort_file, cnn, images):
    ours, source = (
        load_runtime("onnxruntime").read_model(ort_file),
        load_runtime("onnxruntime").read_model(cnn),
    )
    assert (ours.input_specs, ours.output_specs, ours.precision) == (
        source.input_specs,
        source.output_specs,
        "fp32",
    )
    profile = run_step(ProfileStep.of(model=ort_file, **QUICK | {"layers": True}))
    assert {"conv0", "conv1", "classifier"} <= {layer.name for layer in profile.slowest_layers}
    accuracy = run_step(InvokeStep.of(model=ort_file, inputs=images, reference=cnn)).accuracy
    assert accuracy.passed and accuracy.verified and accuracy.max_diff < 1e-4


def test_it_cannot_be_converted_and_the_error_says_what_can(run_step, ort_file, images):
    with pytest.raises(InputError, match=r"(?s)\.ort format.*Remedy: give the"):
        run_step(QuantizeStep.of(model=ort_file, calibration=images))


def test_a_damaged_file_is_read_or_refused_but_never_a_traceback(ort_file):
    whole, rng, refused = ort_file.read_bytes(), random.Random(0), 0
    for trial in range(200):
        content = bytearray(whole[: rng.randrange(8, len(whole))] if trial % 4 == 0 else whole)
        for _ in range(4):
            content[rng.randrange(7, len(content))] ^= rng.randrange(256)
        ort_file.write_bytes(whole[:8] + content[8:])
        try:
            load_runtime("onnxruntime").read_model(ort_file)
        except InputError:
            refused += 1
    assert refused >= 50
