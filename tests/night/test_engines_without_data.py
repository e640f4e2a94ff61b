"""An engine that no real data has checked is unverified, yet its latency is still watched."""

import pytest
from onnx import TensorProto
from onnx.helper import make_node
from typer.testing import CliRunner

from airflow_edge_provider.cli.main import app
from tests.steps.tensorrt.conftest import jetson  # noqa: F401
from tests.support import models
from tests.support.cells import kinds, night

OPTIONS = {"processes": 3, "runs": 20, "settle_s": 0, "layers": False}


def top_class(path, layers):
    nodes = [make_node("Neg", [f"x{index}"], [f"x{index + 1}"]) for index in range(layers)]
    nodes += [
        make_node("ArgMax", [f"x{layers}"], ["index"], axis=1),
        make_node("Cast", ["index"], ["y"], to=TensorProto.FLOAT),
    ]
    return models.save(path, nodes, [models.tensor("x0", [1, 50])], [models.tensor("y", [1, 1])])


@pytest.mark.parametrize("differs_on_random_data", [False, True])
def test_it_is_pinned_compared_and_accepted_by_the_offered_command(jetson, differs_on_random_data):  # noqa: F811
    if differs_on_random_data:
        jetson.trtexec.configure(fault="wrong_outputs")
    first, slower = (
        jetson.compile(model=top_class(jetson.folder / f"{layers}.onnx", layers), shapes={})
        for layers in (2, 4)
    )
    assert not first.verified and first.accuracy.passed != differs_on_random_data
    (cell,) = night(jetson.store, first, variant="fp16", **OPTIONS).cells
    assert (cell.pinned, cell.outcome) == (True, "unverified")

    red = night(jetson.store, slower, variant="fp16", **OPTIONS)
    assert (red.status, kinds(red.cells[0], "error")) == ("failed", ["slower", "larger"])

    command = red.summary.rpartition("edgebench ")[2].split()
    assert CliRunner().invoke(app, command).exit_code == 0
    after = night(jetson.store, slower, variant="fp16", **OPTIONS)
    assert (after.status, after.cells[0].baseline_id) == ("passed", slower.id)
