"""``custom_ops``, with the real library of onnxruntime-extensions."""

import shutil
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from tests.support.cells import QUICK, night
from tests.support.environments import environment
from tests.support.models import save, tensor


@pytest.fixture
def library(tmp_path):
    python = environment("{}.{}".format(*sys.version_info), "onnxruntime-extensions==0.15.2")
    (found,) = python.parents[1].glob("lib/*/site-packages/onnxruntime_extensions/_extensions_pydll*.so")
    return shutil.copy(found, tmp_path / "my ops.so")


@pytest.fixture
def model(tmp_path):
    node = helper.make_node("NegPos", ["x"], ["negative", "positive"], "split", domain="ai.onnx.contrib")
    outputs = [tensor(name, ["N", 4]) for name in node.output]
    path = save(tmp_path / "custom.onnx", [node], [tensor("x", ["N", 4])], outputs)
    proto = onnx.load(path)
    proto.opset_import.add(domain="ai.onnx.contrib", version=1)
    onnx.save(proto, path)
    return path


@pytest.fixture
def foreign(tmp_path):
    (tmp_path / "other-processor.so").write_bytes(b"\x7fELF" + bytes(100))
    return tmp_path / "other-processor.so"


def test_libraries_travel_to_the_device_and_serve_the_reference(
    run_step, board, model, library, foreign, tmp_path
):
    x = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
    np.savez(tmp_path / "x.npz", x=x)
    step = InvokeStep.of(
        model=model, inputs=tmp_path / "x.npz", reference=model, custom_ops=[foreign, library]
    )
    invocation = run_step(step, board)
    assert invocation.accuracy.passed and list(invocation.settings["custom_ops"]) == [
        foreign.name,
        "my ops.so",
    ]
    np.testing.assert_array_equal(np.load(invocation.uri)["positive"], np.maximum(x, 0))
    assert list((tmp_path / "board").rglob("my ops.so"))


def test_the_flag_and_a_cells_option_reach_the_profile(cli, store, model, library):
    profile = cli.json(
        "profile", model, "--custom-ops", library, "--runs", 3, "--processes", 1, "--settle-s", 0
    )
    assert [layer["name"] for layer in profile["slowest_layers"]] == ["split"]
    assert night(store, model, custom_ops=[str(library)], **QUICK).cells[0].status == "ok"


def test_each_mistake_has_its_remedy(run_step, model, foreign, tmp_path):
    for libraries, message in [
        ([], r"(?s)NegPos.*Remedy: give the library that has this custom operator in custom_ops"),
        (
            [foreign],
            r"(?s)no library of custom_ops loads: .*other-processor.so.*Remedy: add one that is built",
        ),
        ([tmp_path], "is a folder"),
        ([tmp_path / "absent.so"], "absent.so"),
    ]:
        with pytest.raises(InputError, match=message):
            run_step(ProfileStep.of(model=model, custom_ops=libraries, **QUICK))
