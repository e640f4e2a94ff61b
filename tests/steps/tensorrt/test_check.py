"""Every engine is compared with ONNX Runtime, and only real data makes it verified."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from airflow_edge_provider.errors import RejectedError
from tests.standins import trtexec_models as models


def test_without_data_an_engine_is_compared_on_random_values_and_stays_unverified(jetson):
    engine, again = jetson.compile(), jetson.compile()
    assert engine.accuracy.passed and engine.accuracy.max_diff > 0
    assert not engine.verified and engine.warnings[-1].startswith("unverified")
    assert (again.accuracy, len(jetson.trtexec.calls("--loadInputs"))) == (engine.accuracy, 2)


@pytest.mark.parametrize("options", [{}, {"precision": "int8", "calibration": True}])
def test_a_wrong_engine_is_rejected_without_validation_data(jetson, options):
    jetson.trtexec.configure(fault="wrong_outputs")
    with pytest.raises(RejectedError, match="does not match"):
        jetson.compile(**options | ({"calibration": jetson.data} if options else {}))
    assert not jetson.store.latest_artifact(["tensorrt"]).verified


def test_where_noise_may_flip_a_choice_a_difference_on_it_only_warns(jetson):
    jetson.trtexec.configure(fault="wrong_outputs")
    nodes = [make_node("ArgMax", ["x"], ["i"], axis=1), make_node("Cast", ["i"], ["y"], to=TensorProto.FLOAT)]
    ends = [models.tensor("x", [1, 50])], [models.tensor("y", [1, 1])]
    engine = jetson.compile(model=models.save(jetson.folder / "top.onnx", nodes, *ends), shapes={})
    assert not engine.accuracy.passed and "differs from its ONNX model on random data" in str(engine.warnings)


def test_calibration_data_verifies_an_engine_of_any_precision_unless_it_does_not_fit(jetson):
    engine = jetson.compile(calibration=jetson.data)
    assert engine.verified and engine.accuracy.samples == 16
    wide = {"image": {"min": [20, 3, 8, 8], "opt": [20, 3, 8, 8], "max": [32, 3, 8, 8]}}
    engine = jetson.compile(calibration=jetson.data, shapes=wide)
    assert engine.accuracy.passed and not engine.verified and "calibration cannot check" in engine.warnings[0]


def test_an_engine_that_onnx_runtime_cannot_check_says_so(jetson):
    (plugin := jetson.folder / "fancy.so").write_text("Fancy")
    model = models.classifier(jetson.folder / "fancy.onnx", more=["my.Fancy"])
    engine = jetson.compile(model=model, plugins=[plugin])
    assert engine.accuracy is None and not engine.verified and "could not be compared" in engine.warnings[0]


def test_layers_and_throughput_that_cannot_be_read_cost_neither_the_engine_nor_its_timings(jetson):
    jetson.trtexec.configure(fault="bad_extras")
    profile = jetson.profile(jetson.compile(), streams=2, runs=20)
    assert profile.latency_ms.median == pytest.approx(1.35, rel=0.01) and profile.slowest_layers
    assert profile.details["throughput_qps"] is None and "no throughput" in str(profile.warnings)


@pytest.mark.parametrize("place", [{}, {"dla_core": 0}])
def test_samples_that_set_the_scales_do_not_verify_the_engine(jetson, place):
    images = np.load(jetson.data)["image"]
    np.savez(one := jetson.folder / "one.npz", image=images[:1])
    assert not jetson.compile(precision="int8", calibration=one, **place).verified
    engine = jetson.compile(precision="int8", calibration=jetson.data, validation=jetson.data, **place)
    assert (engine.verified, engine.accuracy.samples) == (True, len(images) // 2)
