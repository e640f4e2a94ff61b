import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.onnx_graph import graph
from airflow_edge_provider.onnx_graph.graph import read_facts
from tests.support import models
from tests.support.models import save, tensor


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return models.cnn(tmp_path_factory.mktemp("graph") / "m.onnx", channels=2)


def test_specs_cover_scalars_unknown_sizes_sequences_and_old_weights(tmp_path):
    inputs = [
        tensor("a", []),
        tensor("b", [-1, "n", None, 2], TensorProto.STRING),
        tensor("c", None),
        tensor("w", [1]),
    ]
    outputs = [helper.make_tensor_sequence_value_info("s", TensorProto.FLOAT, None)]
    node = helper.make_node("SequenceConstruct", ["a"], ["s"])
    facts = read_facts(save(tmp_path / "m.onnx", [node], inputs, outputs, {"w": np.float32([1])}, 11, 3))
    assert [(each.name, each.dtype, each.shape) for each in facts.input_specs] == [
        ("a", "float32", []),
        ("b", "string", [None, "n", None, 2]),
        ("c", "float32", None),
    ]
    assert facts.output_specs[0].dtype == "sequence"
    assert facts.details == {"opset": 11, "ir_version": 3, "nodes": 1, "qdq": False}


@pytest.mark.parametrize(
    ("op", "dtype", "precision"),
    [("MatMul", "float32", "fp32"), ("MatMul", "float16", "fp16"), ("MatMulInteger", "int8", "int8")],
)
def test_precision_follows_the_weights_and_operators(tmp_path, op, dtype, precision):
    node, weights = helper.make_node(op, ["x", "w"], ["y"]), {"w": np.ones((4, 4), dtype)}
    path = save(tmp_path / "m.onnx", [node], [tensor("x", [1, 4])], [tensor("y", [1, 4])], weights)
    assert read_facts(path).precision == precision


def test_a_file_cut_anywhere_is_refused(whole, tmp_path):
    content = whole.read_bytes()
    for length in range(len(content)):
        (tmp_path / "cut.onnx").write_bytes(content[:length])
        with pytest.raises(InputError, match=r"cut\.onnx is (truncated|empty)"):
            read_facts(tmp_path / "cut.onnx")


@given(place=st.floats(0, 0.999), noise=st.binary(min_size=1, max_size=4))
def test_damage_gives_facts_or_an_input_error(whole, place, noise):
    content = bytearray(whole.read_bytes())
    start = int(place * len(content))
    content[start : start + len(noise)] = noise
    whole.with_name("damaged.onnx").write_bytes(content)
    try:
        assert read_facts(whole.with_name("damaged.onnx")).to_dict()["output_specs"]
    except InputError as error:
        assert error.remedy


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"version https://git-lfs.github.com/spec/v1", "git lfs pull"), (b"\x80\x04K\x01.", "a pickle")],
)
def test_lookalikes_are_named(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_facts(tmp_path / "m.onnx")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "m.onnx", "wb") as file:
        file.truncate(graph.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="at most 2 GiB"):
        read_facts(tmp_path / "m.onnx")


@pytest.mark.parametrize("location", ["../weights", "/tmp/weights", "a/../../weights", "..\\weights", ""])
def test_weights_outside_the_models_folder_are_refused(tmp_path, location):
    model = onnx.load(models.cnn(tmp_path / "m.onnx", external=True), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside its own folder"):
        read_facts(tmp_path / "m.onnx")


def test_external_weights_are_listed_and_a_short_file_is_refused(tmp_path):
    path, weights = models.cnn(tmp_path / "m.onnx", external=True), tmp_path / "m.onnx.data"
    assert read_facts(path).companions == ["m.onnx.data"]
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"m\.onnx\.data.* is truncated"):
        read_facts(path)
