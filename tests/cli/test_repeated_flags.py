"""A second value for one flag or key is refused, not taken in place of the first."""

import pytest
from typer.testing import CliRunner

from airflow_edge_provider.cli.main import app
from airflow_edge_provider.errors import InputError


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("profile m.onnx --threads 1 --threads=2", "--threads takes one value, but was given '1' and '2'"),
        ("invoke m.onnx --inputs a.npz --inputs b.npz", "--inputs takes one value"),
        ("compile tflite m.onnx --precision fp16 --precision int8", "--precision takes one value"),
        ("log --project a --project b", "--project takes one value"),
        ("profile m.onnx --shapes x=1x3 --shapes x=2x3", "--shapes gives 'x' more than one value"),
        ("profile m.onnx --shapes x=1x3,x=2x3", "--shapes gives 'x' more than one value"),
        ("profile m.onnx --batch-axes x=1,x=none", "--batch-axes gives 'x' more than one value"),
        ("profile m.onnx --tag a=1 --tag a=2", "--tag gives 'a' more than one value"),
        ("profile m.onnx --threads 2 --threads 2 --tag a=1 --tag b=2", "'m.onnx' does not exist"),
    ],
)
def test_two_values_for_one_flag_are_refused(command, message):
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, command.split(), catch_exceptions=False)
