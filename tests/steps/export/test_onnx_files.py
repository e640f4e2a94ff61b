from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from airflow_edge_provider.errors import InputError, RejectedError
from airflow_edge_provider.onnx_graph import opsets
from airflow_edge_provider.steps.export import onnx_file as export_onnx
from airflow_edge_provider.steps.export import source as export_source
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from tests.support import models
from tests.support.environments import environment
from tests.support.models import save, tensor


def softmax(path, opset=11, shape=("N", 3, 4), **options):
    """Softmax changed its meaning in opset 13, so relabelling the file would not pass for converting it."""
    node = helper.make_node("Softmax", ["x"], ["y"], axis=1)
    return save(path, [node], [tensor("x", shape)], [tensor("y", shape)], opset=opset, **options)


def test_a_file_is_taken_byte_for_byte_unless_an_opset_is_asked_for(export, tmp_path):
    path = softmax(tmp_path / "old.onnx")
    artifact = export(model=path)
    assert Path(artifact.uri).read_bytes() == path.read_bytes()
    assert (artifact.model, artifact.details["opset"], artifact.cached) == ("old", 11, False)
    renamed = export(model=path, name="detector")
    assert (renamed.model, renamed.cached) == ("detector", True)


def test_an_opset_that_is_asked_for_is_delivered_with_the_same_outputs(export, tmp_path):
    path = softmax(tmp_path / "old.onnx")
    artifact = export(model=path, opset=17)
    assert onnx.load(artifact.uri).opset_import[0].version == 17
    assert artifact.details["second_sizes"] == [{"x": [2, 3, 4]}]
    feed = {"x": np.arange(12, dtype=np.float32).reshape(1, 3, 4)}
    before, after = (onnxruntime.InferenceSession(each).run(None, feed)[0] for each in (path, artifact.uri))
    np.testing.assert_allclose(after, before, atol=1e-6)


def test_a_conversion_that_changes_the_outputs_is_rejected(export, tmp_path, monkeypatch):
    def relabel(model, opset):
        model.opset_import[0].version = opset
        return model

    monkeypatch.setattr(export_onnx, "with_opset", relabel)
    with pytest.raises(RejectedError, match="output 'y'"):
        export(model=softmax(tmp_path / "old.onnx"), opset=17)


def test_an_opset_that_cannot_be_delivered_fails(export, tmp_path):
    node = helper.make_node("Mish", ["x"], ["y"])
    path = save(tmp_path / "new.onnx", [node], [tensor("x", [4])], [tensor("y", [4])], opset=18)
    with pytest.raises(InputError, match="from opset 18 to 17: Mish"):
        export(model=path, opset=17)


def test_opset_18s_new_forms_of_old_operators_go_back_to_17(export, tmp_path):
    nodes = [
        helper.make_node("Split", ["x"], ["a", "b"], axis=1, num_outputs=2),
        helper.make_node("Pad", ["a", "pads"], ["padded"]),
        helper.make_node("Resize", ["b", "", "scales"], ["large"], antialias=0),
        helper.make_node("ReduceMean", ["large", "axes"], ["mean"], noop_with_empty_axes=0),
    ]
    weights = {"pads": np.array([0, 1, 0, 1]), "scales": np.float32([1, 2]), "axes": np.array([-1])}
    outputs = [tensor("padded", [2, 5]), tensor("mean", [2, 1])]
    path = save(tmp_path / "new.onnx", nodes, [tensor("x", [2, 6])], outputs, weights, opset=18)
    artifact = export(model=path, opset=17)
    onnx.checker.check_model(onnx.load(artifact.uri), full_check=True)
    assert (artifact.details["opset"], artifact.accuracy.max_diff) == (17, 0)


def test_large_weights_survive_a_conversion(tmp_path):
    weight = np.random.default_rng(0).normal(size=(600, 600)).astype(np.float32)
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    path = save(
        tmp_path / "m.onnx", [node], [tensor("x", [1, 600])], [tensor("y", [1, 600])], {"w": weight}, 11
    )
    converted = opsets.with_opset(onnx.load(path), 17)
    assert np.array_equal(onnx.numpy_helper.to_array(converted.graph.initializer[0]), weight)


def test_a_rewritten_model_has_the_lowest_ir_and_no_unused_imports(export, tmp_path):
    model = onnx.load(softmax(tmp_path / "m.onnx", opset=17, ir_version=10))
    model.opset_import.add(domain="ai.onnx.ml", version=5)
    onnx.save(model, tmp_path / "m.onnx")
    written = onnx.load(export(model=tmp_path / "m.onnx", opset=17).uri)
    assert (written.ir_version, len(written.opset_import)) == (8, 1)


@pytest.mark.system
def test_an_old_runtime_names_both_ir_versions_and_runs_the_rewritten_model(export, run_step, sshd, tmp_path):
    old = sshd.device(tmp_path / "old", python=str(environment("3.8", "onnxruntime==1.16.3")))
    path = softmax(tmp_path / "m.onnx", opset=17, ir_version=10)
    np.savez(tmp_path / "x.npz", x=np.zeros((1, 3, 4)))
    with pytest.raises(InputError, match=r"IR version 10.*1\.16\.3 reads up to 9"):
        run_step(InvokeStep.of(model=path, inputs=tmp_path / "x.npz"), old)
    record = run_step(InvokeStep.of(model=export(model=path, opset=17), inputs=tmp_path / "x.npz"), old)
    np.testing.assert_allclose(np.load(record.uri)["y"], 1 / 3)


def test_external_weights_stay_part_of_the_artifact_through_a_conversion(export, tmp_path):
    hashes = set()
    for seed in (0, 1):
        path = models.cnn(tmp_path / "m.onnx", seed=seed, external=True)
        for artifact in (export(model=path), export(model=path, opset=18)):
            assert len(artifact.files["model"].parts) == 2 and artifact.accuracy.passed
            hashes.add(artifact.sha256)
    assert len(hashes) == 4


def test_a_file_that_the_worker_cannot_run_passes_unchecked_but_is_never_converted(export, tmp_path):
    model = onnx.load(softmax(tmp_path / "m.onnx"))
    model.graph.node[0].domain = "vendor"
    model.opset_import.add(domain="vendor", version=1)
    onnx.save(model, tmp_path / "m.onnx")
    artifact = export(model=tmp_path / "m.onnx")
    assert artifact.accuracy is None and "not checked" in artifact.warnings[0]
    with pytest.raises(InputError, match="cannot be checked"):
        export(model=tmp_path / "m.onnx", opset=17)


def test_a_conversion_needs_sizes_for_its_check(export, tmp_path):
    path = softmax(tmp_path / "m.onnx", shape=["N", "tokens", 4])
    assert export(model=path).accuracy is None
    with pytest.raises(InputError, match="'tokens' has no size"):
        export(model=path, opset=17)
    assert export(model=path, opset=17, shapes={"x": [1, 5, 4]}).accuracy.passed


def test_a_stored_artifact_can_be_converted(export, cnn):
    first = export(model=cnn)
    second = export(model=first, opset=18)
    assert (second.parents, second.model, second.details["opset"]) == ([first.id], "cnn", 18)


def test_strings_bools_scalars_and_control_flow_convert(export, tmp_path):
    def branch(op):
        return helper.make_graph([helper.make_node(op, ["a/b"], [op])], op, [], [tensor(op, [])])

    nodes = [
        helper.make_node("If", ["flag:0"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs")),
        helper.make_node("Identity", ["text"], ["echo"]),
    ]
    inputs = [
        tensor("flag:0", [], TensorProto.BOOL),
        tensor("a/b", []),
        tensor("text", ["N"], TensorProto.STRING),
    ]
    outputs = [tensor("y", []), tensor("echo", ["N"], TensorProto.STRING)]
    artifact = export(model=save(tmp_path / "m.onnx", nodes, inputs, outputs, opset=11), opset=17)
    assert artifact.accuracy.passed and set(artifact.accuracy.outputs) == {"y", "echo"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", b"", "empty"),
        ("m.onnx", b"hello", "not an ONNX model"),
        ("m.pt2", b"PK\x03\x04cut", "truncated"),
        ("m.keras", b"", "empty"),
        ("m.safetensors", b"x", "weights, but no model"),
    ],
)
def test_a_bad_file_is_named_and_the_store_stays_empty(export, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        export(model=tmp_path / name)
    assert not list((tmp_path / "store").rglob("*"))


def test_an_archive_past_the_unpacked_limit_is_refused(export, tmp_path, monkeypatch):
    monkeypatch.setattr(export_source, "MAX_SOURCE_BYTES", 10_000)
    with open(tmp_path / "m.pt2", "wb") as file:
        np.savez_compressed(file, np.zeros(10_000))
    with pytest.raises(InputError, match="unpacks to"):
        export(model=tmp_path / "m.pt2")
