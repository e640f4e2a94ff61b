"""Layers go by the names of the model's own nodes, and a comparison names the one that was inserted."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from airflow_edge_provider.agent.drivers.onnxruntime.driver import summarize_trace
from airflow_edge_provider.records import Layer, Profile
from airflow_edge_provider.steps.measure.profile import CompareStep, ProfileStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from airflow_edge_provider.timing.layers import attribute, renumbered
from tests.support.measurements import Described, measure
from tests.support.models import images, save, tensor

BLOCKS = ["stem", "middle", "top"]
CHANNELS = 16


def network(path, blocks, naming="own", external=False):
    """Convolutions of one shape. Nodes have their ``own`` names, are ``numbered``, or have ``none``."""
    nodes, weights, previous, width = [], {}, "image", 3

    def add(op_type, name, *more, **attributes):
        nonlocal previous
        name = name if naming == "own" else f"{op_type.lower()}_{len(nodes)}"
        output = name if naming == "none" else f"{name}_output"
        nodes.append(
            helper.make_node(
                op_type, [previous, *more], [output], "" if naming == "none" else name, **attributes
            )
        )
        previous = output

    for place, block in enumerate(blocks):
        shape = (width if block == "extra" else CHANNELS, width, 3, 3)
        width = shape[0]
        weights[f"w{place}"] = np.random.default_rng(list(block.encode())).normal(0, 0.1, shape).astype("f")
        add("Conv", block, f"w{place}", pads=[1] * 4)
        add("Relu", f"{block}_relu")
    weights["head"] = np.random.default_rng(0).normal(0, 1, (CHANNELS, 10)).astype("f")
    add("GlobalAveragePool", "pool")
    add("Flatten", "flatten")
    add("Gemm", "classifier", "head")
    nodes[-1].output[0] = "logits"
    ends = [tensor("image", ["N", 3, 16, 16])], [tensor("logits", ["N", 10])]
    return save(path, nodes, *ends, weights, external=external)


def names_of(store, profile):
    return [layer["name"] for layer in json.loads(store.files.read(profile.files["layers"]))]


@pytest.fixture
def build(run_step, tmp_path):
    data = images(tmp_path / "data.npz", samples=8)

    def built(model, precision):
        if precision == "fp32":
            return model
        limits = {"min_agreement": 0, "min_cosine": 0, "max_relative_error": 100}
        return run_step(QuantizeStep.of(model=model, calibration=data, recipe="static", **limits)).id

    return built


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("naming", ["own", "numbered", "none"])
def test_a_layer_inserted_anywhere_is_named_and_no_other(store, build, tmp_path, naming, precision):
    old = build(network(tmp_path / "old.onnx", BLOCKS, naming), precision)
    for place in range(len(BLOCKS) + 1):
        blocks = [*BLOCKS[:place], "extra", *BLOCKS[place:]]
        new = build(network(tmp_path / f"new{place}.onnx", blocks, naming, external=place == 2), precision)
        slower = measure(CompareStep.of(baseline=old, candidate=new), store)
        expected = "extra" if naming == "own" else f"conv_{2 * place}"
        assert [(change.name, change.baseline_ms) for change in slower.layer_changes] == [(expected, None)]
        assert slower.layer_changes[0].change_ms == pytest.approx(1, abs=0.05)
        before, after = (
            set(names_of(store, store.get(key, Profile)))
            for key in (slower.baseline_profile_id, slower.candidate_profile_id)
        )
        assert after - before == {expected} and before < after  # so a page's table agrees

        (removed,) = measure(CompareStep.of(baseline=new, candidate=old), store).layer_changes
        assert removed.name.removesuffix(" (removed)") == expected and removed.candidate_ms is None


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_profile_shows_the_models_nodes_and_marks_what_the_runtime_made(store, build, tmp_path, precision):
    profile = measure(ProfileStep.of(model=build(network(tmp_path / "m.onnx", BLOCKS), precision)), store)
    own = [name for name in names_of(store, profile) if not name.endswith(" (generated)")]
    assert own == [*BLOCKS, "pool", "flatten", "classifier"]
    assert not any("_token" in name for name in names_of(store, profile))
    assert {layer.name for layer in profile.slowest_layers[:4]} == {*BLOCKS, "classifier"}


def test_layers_that_fell_back_go_by_the_models_names_too(store, tmp_path):
    def leave_convolutions_to_the_cpu(value):
        for row in value["subjects"][0]["layers"]:
            row["provider"] = "CPUExecutionProvider" if "Conv" in row["op_type"] else "CUDAExecutionProvider"

    step = ProfileStep.of(model=network(tmp_path / "m.onnx", BLOCKS), target="gpu")
    profile = measure(step, store, Described("CUDA"), edit=leave_convolutions_to_the_cpu)
    assert profile.cpu_fallback_layers == BLOCKS
    assert profile.warnings[0].endswith("fell back to the CPU: stem, middle, top")


def test_fusions_that_keep_no_name_are_placed_by_their_order(store, tmp_path):
    nodes, previous = [], "x"
    for block in ("a", "b"):
        nodes += [
            helper.make_node("MatMul", [previous, "w"], [f"{block}1"], f"{block}/dense"),
            helper.make_node("Add", [f"{block}1", previous], [f"{block}2"], f"{block}/skip"),
            helper.make_node("LayerNormalization", [f"{block}2", "gain", "gain"], [block], f"{block}/norm"),
        ]
        previous = block
    weights = {"w": np.eye(8, dtype="f"), "gain": np.ones(8, "f")}
    model = save(tmp_path / "m.onnx", nodes, [tensor("x", [1, 4, 8])], [tensor("b", [1, 4, 8])], weights)
    layers = measure(ProfileStep.of(model=model), store).slowest_layers
    assert [layer.name for layer in layers if layer.op_type == "SkipLayerNormalization"] == [
        "a/norm",
        "b/norm",
    ]


def test_a_layer_that_other_load_interrupts_in_most_runs_keeps_its_own_time():
    events, args = [], {"op_name": "Conv", "provider": "CPU"}
    for run, microseconds in enumerate([100, 100, 5000, 1000, 5000, 5000]):  # the first two are left out
        events += [
            {"name": "model_run", "ts": run * 10_000, "dur": 9000},
            {
                "cat": "Node",
                "name": "a_kernel_time",
                "ts": run * 10_000 + 1,
                "dur": microseconds,
                "args": args,
            },
        ]
    assert [row["ms"] for row in summarize_trace(events)] == [1]


@pytest.mark.parametrize(("b_ms", "ratio", "named"), [(5, 1.8, ["new"]), (8, 1.8, ["new", "b"])])
def test_an_overstated_ratio_blames_no_untouched_layer(b_ms, ratio, named):
    def table(**times):
        return [Layer(name=name, op_type="Conv", compute_unit="CPU", ms=ms) for name, ms in times.items()]

    changes = attribute(table(a=5, b=5), table(a=5, b=b_ms, new=5), 10, ratio)
    assert [change.name for change in changes] == named


def test_a_name_that_is_no_number_is_trusted_over_the_structure():
    old, new = {"stem": ("A", "1")}, {"extra": ("A", "2"), "stem": ("B", "3")}
    assert renumbered(old, new) == {"stem": "stem"}


@given(st.lists(st.sampled_from("ABC"), max_size=12), st.data(), st.booleans())
def test_numbered_layers_find_their_counterparts_after_an_insertion(structures, data, retrained):
    place = data.draw(st.integers(0, len(structures)))
    old = [(structure, f"weights {number}") for number, structure in enumerate(structures)]
    # New weights leave only the structure to go by.
    new = [(structure, f"new {weights}") for structure, weights in old] if retrained else list(old)
    new.insert(place, ("D" if retrained else "A", "inserted"))
    names = renumbered(*({f"n{number}": layer for number, layer in enumerate(side)} for side in (old, new)))
    assert names == {f"n{number}": f"n{number + (number >= place)}" for number in range(len(old))}
