"""What build steps record, and when an earlier record may stand for a new build."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from airflow_edge_provider.errors import InputError, RejectedError
from airflow_edge_provider.records import parse_record
from airflow_edge_provider.runtimes.tensorrt.installs import Target
from airflow_edge_provider.steps import held_out
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.optimize import OptimizeStep
from airflow_edge_provider.steps.tensorrt import precision
from airflow_edge_provider.steps.tensorrt import step as tensorrt
from airflow_edge_provider.steps.tflite import conversion
from airflow_edge_provider.steps.tflite import step as tflite
from airflow_edge_provider.steps.tflite import worker as tflite_worker
from tests.steps.tensorrt.conftest import jetson  # noqa: F401
from tests.support.models import save, tensor


@pytest.fixture
def int4(tmp_path):
    nodes = [
        helper.make_node("DequantizeLinear", ["narrow", "scale"], ["w"]),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    path = tmp_path / "int4.onnx"
    ends = [tensor("x", [1, 2])], [tensor("y", [1, 2])]
    model = onnx.load(save(path, nodes, *ends, {"scale": np.array(0.5, np.float32)}, opset=21, ir_version=10))
    model.graph.initializer.append(helper.make_tensor("narrow", TensorProto.INT4, [2, 2], [1, 2, -3, 4]))
    onnx.save(model, path)
    return path


def test_a_record_keeps_unknown_keys_their_order_and_their_numbers(run_step, cnn):
    details = {"from_a_later_release": [1], "tolerance": 1, "opset": "unknown"}
    stored = run_step(ExportStep.of(model=cnn)).to_dict() | {"details": details, "build": {"by": "a plugin"}}
    again = parse_record(stored).to_dict()
    assert repr(again) == repr(stored)


def test_recorded_options_leave_out_secrets_and_rebuild_the_step():
    url = "https://user:secret@127.0.0.1/data.npz"
    assert ExportStep.of(model="m.onnx", inputs=url, opset=13).build()["options"] == {"opset": 13}
    recorded = OptimizeStep.of(model="m.onnx", inputs=url).build()["options"]
    assert recorded.keys() == OptimizeStep.model_fields.keys() - {"model", "inputs"}
    assert OptimizeStep.of(model="m.onnx", **recorded) == OptimizeStep.of(model="m.onnx")
    options = tflite.TfliteStep.of(model="m.onnx", calibration=url).build()["options"]
    assert options.keys() == {"calibration", "precision"} and "secret" not in options["calibration"]


def test_the_held_out_samples_stay_those_that_cache_keys_were_made_from():
    assert held_out.half([b"a", b"b", b"c", b"a", b"d", b"c"]) == [1, 2, 5]


def test_an_engine_that_an_older_gate_passed_is_checked_again(jetson, monkeypatch):  # noqa: F811
    with monkeypatch.context() as older:
        older.setattr(tensorrt, "GATE_VERSION", 1)
        assert jetson.compile(validation=jetson.data).accuracy.passed
    jetson.trtexec.configure(fault="wrong_outputs")
    with pytest.raises(RejectedError):
        jetson.compile(validation=jetson.data)
    assert len(jetson.builds) == 1


@pytest.mark.system
def test_a_tflite_file_that_an_older_gate_passed_is_checked_again(run_step, cnn, monkeypatch):
    step = tflite.TfliteStep.of(model=cnn, precision="fp32")
    with monkeypatch.context() as older:
        older.setattr(conversion, "GATE_VERSION", 1)
        assert run_step(step).accuracy.passed and run_step(step).cached

    def convert(*_):
        raise RejectedError("converted and checked again", "")

    monkeypatch.setattr(tflite_worker, "convert", convert)
    with pytest.raises(RejectedError, match="checked again"):
        run_step(step)


def test_an_int4_build_is_unverified_without_real_data_as_an_int8_one_is(run_step, int4):
    imported = run_step(ExportStep.of(model=int4))
    optimized = run_step(OptimizeStep.of(model=imported))
    assert (imported.precision, imported.verified) == ("int4", True)
    assert (optimized.precision, optimized.verified) == ("int4", False)


def test_an_engine_from_an_int4_model_does_not_claim_a_precision_silently(run_step, int4):
    source = run_step(ExportStep.of(model=int4))
    with pytest.raises(InputError, match="4-bit weights"):
        precision.check_precision(tensorrt.TensorrtStep.of(model=source, precision="int8"), source)
    prepared = precision.prepare(
        None, tensorrt.TensorrtStep.of(model=source), source, Target(version="11.0.0")
    )
    assert "precision has no effect on an int4 model" in prepared.warnings[0]
