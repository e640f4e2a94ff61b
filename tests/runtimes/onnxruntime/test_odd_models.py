"""Models that are not one float image in and one vector out, profiled and invoked."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from airflow_edge_provider.agent.drivers.onnxruntime.driver import summarize_trace
from airflow_edge_provider.errors import InputError, JobError, RejectedError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from tests.support import models
from tests.support.models import save, tensor

QUICK = {"runs": 3, "processes": 1, "settle_s": 0}
make = helper.make_node


@pytest.fixture
def invoke(run_step, tmp_path):
    """The outputs of a model that is also checked against itself."""

    def run(model, arrays):
        np.savez(tmp_path / "inputs.npz", **arrays)
        record = run_step(InvokeStep.of(model=model, inputs=tmp_path / "inputs.npz", reference=model))
        assert record.accuracy.passed and record.accuracy.verified
        outputs = {name: array.tolist() for name, array in np.load(record.uri, allow_pickle=False).items()}
        assert [spec.name for spec in record.output_specs] == list(outputs)
        return outputs

    return run


@pytest.fixture
def layers(run_step):
    def profile(model, **options):
        record = run_step(ProfileStep.of(model=model, **QUICK, **options))
        assert record.latency_ms.median > 0
        return {layer.name: layer for layer in record.slowest_layers}

    return profile


def test_scalars_bools_strings_and_odd_names(invoke, layers, tmp_path):
    nodes = [
        make("Mul", ["input:0", "a/b"], ["file"], 'say "hi" \\ größer'),
        make("Not", ["../flag"], ["not flag"], "not"),
        make("StringNormalizer", ["text"], ["loud"], "upper", case_change_action="UPPER", locale="C.UTF-8"),
    ]
    inputs = [
        tensor("input:0", ["N", 2]),
        tensor("a/b", []),
        tensor("../flag", ["N"], TensorProto.BOOL),
        tensor("text", ["N"], TensorProto.STRING),
    ]
    outputs = [
        tensor("file", ["N", 2]),
        tensor("not flag", ["N"], TensorProto.BOOL),
        tensor("loud", ["N"], TensorProto.STRING),
    ]
    model = save(tmp_path / "m.onnx", nodes, inputs, outputs)
    arrays = {"input:0": [[1.0, 2], [3, 4]], "a/b": 2.0, "../flag": [True, False], "text": ["a", "café"]}
    assert invoke(model, arrays) == {
        "file": [[2, 4], [6, 8]],
        "not flag": [False, True],
        "loud": ["A", "CAFÉ"],
    }
    assert set(layers(model)) == {'say "hi" \\ größer', "not", "upper"}


def test_a_model_of_scalars_alone_gives_one_value_for_each_sample(invoke, layers, tmp_path):
    model = save(
        tmp_path / "m.onnx", [make("Neg", ["x"], ["y"], "neg")], [tensor("x", [])], [tensor("y", [])]
    )
    assert invoke(model, {"x": [1.0, 2, 3]}) == {"y": [-1, -2, -3]}
    assert set(layers(model)) == {"neg"}


@pytest.mark.parametrize("classes", [["cat", "dog"], [7, 3]])
def test_a_classical_classifier_gives_its_maps_as_scores_and_keys(invoke, layers, tmp_path, classes):
    text = isinstance(classes[0], str)
    kind = TensorProto.STRING if text else TensorProto.INT64
    first = {"classlabels_strings" if text else "classlabels_ints": classes, "domain": "ai.onnx.ml"}
    second = {"classlabels_strings" if text else "classlabels_int64s": classes, "domain": "ai.onnx.ml"}
    weights = {"coefficients": [1.0, 0, 0, 1], "intercepts": [0.0, 0]}
    nodes = [
        make("LinearClassifier", ["x"], ["label", "scores"], "linear", **weights, **first),
        make("ZipMap", ["scores"], ["probability"], "zip", **second),
    ]
    maps = helper.make_map_type_proto(kind, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    outputs = [
        tensor("label", [None], kind),
        helper.make_value_info("probability", helper.make_sequence_type_proto(maps)),
    ]
    graph = helper.make_graph(nodes, "classifier", [tensor("x", [None, 2])], outputs)
    imports = [helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=8), model := tmp_path / "m.onnx")

    found = invoke(model, {"x": [[3.0, 1], [1, 2]]})
    assert found["label"] == classes
    rows = zip(found["probability.keys"], found["probability"], strict=True)
    assert [dict(zip(*row, strict=True)) for row in rows] == [
        dict(zip(classes, scores, strict=True)) for scores in ([3, 1], [1, 2])
    ]
    assert set(layers(model)) == {"linear", "zip"}


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([2, 2], {"parts.0": [[0, 1], [4, 5]], "parts.1": [[2, 3], [6, 7]]}),
        ([1, 3], {"parts.0": [[0], [4]], "parts.1": [[1, 2, 3], [5, 6, 7]]}),
    ],
)
def test_a_sequence_output_keeps_the_samples_along_the_first_axis(invoke, tmp_path, sizes, expected):
    node = make("SplitToSequence", ["x", "sizes"], ["parts"], axis=1)
    output = helper.make_tensor_sequence_value_info("parts", TensorProto.FLOAT, None)
    model = save(tmp_path / "m.onnx", [node], [tensor("x", ["N", 4])], [output], {"sizes": np.array(sizes)})
    assert invoke(model, {"x": np.arange(8.0).reshape(2, 4)}) == expected


def test_a_sequence_input_is_refused_by_name(run_step, tmp_path):
    given = helper.make_tensor_sequence_value_info("parts", TensorProto.FLOAT, [2])
    node = make("ConcatFromSequence", ["parts"], ["y"], axis=0)
    model = save(tmp_path / "m.onnx", [node], [given], [tensor("y", [None])])
    with pytest.raises(InputError, match="input 'parts' has the type sequence"):
        run_step(ProfileStep.of(model=model, **QUICK))


def test_opset_7_with_its_weights_listed_as_inputs(invoke, layers, tmp_path):
    inputs = [tensor("x", [1, 2]), tensor("w", [2])]
    nodes, weights = [make("Add", ["x", "w"], ["y"], "add")], {"w": np.array([10, 20], np.float32)}
    model = save(tmp_path / "m.onnx", nodes, inputs, [tensor("y", [1, 2])], weights, opset=7, ir_version=3)
    assert invoke(model, {"arr_0": [[1.0, 2], [3, 4]]}) == {"y": [[11, 22], [13, 24]]}
    assert set(layers(model)) == {"add"}


def test_a_loop_runs_and_its_body_is_timed(invoke, layers, tmp_path):
    flags = [tensor(name, [], TensorProto.BOOL) for name in ("go", "again")]
    body = helper.make_graph(
        [make("Identity", ["go"], ["again"], "keep"), make("Add", ["sum", "x"], ["more"], "step")],
        "body",
        [tensor("i", [], TensorProto.INT64), flags[0], tensor("sum", ["N", 2])],
        [flags[1], tensor("more", ["N", 2])],
    )
    nodes = [make("Loop", ["times", "", "x"], ["y"], "loop", body=body)]
    model = save(
        tmp_path / "m.onnx", nodes, [tensor("x", ["N", 2])], [tensor("y", ["N", 2])], {"times": np.array(3)}
    )
    assert invoke(model, {"x": [[1.0, 2]]}) == {"y": [[4, 8]]}
    assert {"loop", "step"} <= set(layers(model))


def test_the_time_of_a_body_is_not_counted_twice():
    def node(name, operator, start, length):
        args = {"op_name": operator, "provider": "CPU"}
        return {"cat": "Node", "name": f"{name}_kernel_time", "ts": start, "dur": length, "args": args}

    # The runtime writes an event when it ends.
    events = [
        node("step", "Add", 200, 1000),
        node("branch", "If", 100, 3000),
        node("step", "Add", 4000, 1000),
        node("loop", "Loop", 0, 8000),
        node("after", "Relu", 8000, 500),
        {"name": "model_run", "ts": 0, "dur": 9000},
    ]
    times = {row["name"]: row["ms"] for row in summarize_trace(events)}
    assert times == {"loop": 4, "branch": 2, "step": 2, "after": 0.5}


def test_a_dimension_other_than_the_batch_needs_shapes(run_step, tmp_path):
    ends = [tensor("ids", ["batch", "tokens"])], [tensor("y", ["batch", "tokens"])]
    model = save(tmp_path / "m.onnx", [make("Neg", ["ids"], ["y"])], *ends)
    with pytest.raises(InputError, match="'tokens' has no size"):
        run_step(ProfileStep.of(model=model, **QUICK))
    profile = run_step(ProfileStep.of(model=model, shapes={"ids": [2, 7]}, **QUICK))
    assert profile.settings["shapes"] == {"ids": [2, 7]}


def test_a_model_that_fails_on_its_random_inputs_says_so(run_step, tmp_path):
    node = make("Gather", ["x", "far"], ["y"], "lookup")
    model = save(tmp_path / "m.onnx", [node], [tensor("x", ["N"])], [tensor("y", [])], {"far": np.array(9)})
    with pytest.raises(JobError, match="lookup") as caught:
        run_step(ProfileStep.of(model=model, **QUICK))
    assert "random inputs" in caught.value.remedy


class TestReference:
    def test_another_model_is_rejected_on_real_data_and_only_unverified_on_random(
        self, run_step, cnn, images, tmp_path
    ):
        other = models.cnn(tmp_path / "other.onnx", seed=3)
        with pytest.raises(RejectedError, match=r"on local: output 'logits': top-1 agreement \d+/32"):
            run_step(InvokeStep.of(model=other, inputs=images, reference=cnn))
        accuracy = run_step(InvokeStep.of(model=other, reference=cnn)).accuracy
        assert (accuracy.passed, accuracy.verified) == (False, False)

    def test_labels_give_real_accuracy_and_padding_is_not_counted(self, run_step, tmp_path):
        ends = [tensor("x", [4, 3])], [tensor("logits", [4, 3])]
        model = save(tmp_path / "m.onnx", [make("Relu", ["x"], ["logits"])], *ends)
        np.savez(tmp_path / "data.npz", x=np.eye(3)[[0, 1, 2, 0, 1]], labels=[0, 1, 2, 0, 0])
        accuracy = run_step(
            InvokeStep.of(model=model, inputs=tmp_path / "data.npz", reference=model)
        ).accuracy
        assert (accuracy.samples, accuracy.score, accuracy.reference_score) == (5, 0.8, 0.8)
