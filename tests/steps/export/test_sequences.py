import json
import re

import numpy as np
import pytest
import torch
from torch import nn

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.export.exporters.exporter import Exporter


class Pooled(nn.Module):
    """It takes its arguments as a Hugging Face encoder does."""

    def __init__(self, head=None):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 4), head or nn.Identity()

    def forward(self, input_ids, attention_mask):
        return self.head((self.table(input_ids) * attention_mask[..., None]).transpose(1, 2)).sum(2)


def test_a_frozen_sequence_length_is_said_and_the_remedy_works(export):
    example = {name: torch.ones(1, 7, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    (warning,) = export(model_factory=lambda: (Pooled(), example)).warnings
    assert "length of input_ids, attention_mask is fixed at the example's 7" in warning

    axes = json.loads(re.search(r"\{.*\}", warning)[0])
    free = export(model_factory=lambda: (Pooled(), example), dynamic_axes=axes)
    assert (free.input_specs[0].shape, free.warnings) == (["batch", "sequence"], [])
    assert export(model_factory=lambda: (Pooled(nn.Linear(7, 2)), example)).warnings == []


def test_batch_axes_says_which_axis_stays_dynamic(export, tmp_path):
    np.savez(tmp_path / "x.npz", input=np.random.default_rng(0).normal(size=(9, 5, 4)).astype("f"))
    options = {"inputs": tmp_path / "x.npz", "model_factory": lambda: nn.Softmax(0)}
    artifact = export(**options, batch_axes={"input": 1})
    assert artifact.input_specs[0].shape == [9, "batch", 4]
    assert artifact.details["second_sizes"] == [{"input": [9, 2, 4]}]
    with pytest.raises(InputError, match="batch_axes names 'x'"):
        export(**options, batch_axes={"x": 1})


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("needy_model:build", "install absent_library, which needy_model needs"),
        ("absent_package.model:build", "add its folder to PYTHONPATH"),
        ("json:build", "json was found"),
    ],
)
def test_an_import_error_names_what_is_missing(tmp_path, monkeypatch, name, remedy):
    (tmp_path / "needy_model.py").write_text("import absent_library\n")
    monkeypatch.syspath_prepend(tmp_path)
    reply = Exporter().call("load_function", {"name": name, "search_path": []})
    assert remedy in reply["problem"]["remedy"]


class Reshaping(nn.Module):
    """The tracer loses track of sizes that pass through a reshape."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        rows = self.head(x.reshape(-1, 4))
        each = rows.reshape(x.shape[0], -1, 3)
        return {"each": each, "first": self.head(x.flatten(1)[:, :4]), "rows": rows}


def test_output_axes_have_the_names_of_the_inputs_that_they_follow(export):
    axes = {"x": {0: "batch", 1: "tokens"}}
    artifact = export(model_factory=lambda: (Reshaping(), torch.ones(1, 5, 4)), dynamic_axes=axes)
    each, first, rows = (spec.shape for spec in artifact.output_specs)
    assert (each[:2], first) == (["batch", "tokens"], ["batch", 3])
    assert rows[0] not in ("batch", "tokens", "frames")
