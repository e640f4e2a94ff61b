"""What every operator promises, and that Airflow knows the provider."""

import inspect
import json
import re

import pytest

from airflow_edge_provider import operators
from tools import reference

ALL = [getattr(operators, name) for name in operators.__all__]
COMMANDS = {
    command: getattr(operators, name) for name, command in reference.COMMANDS.items() if "--" not in command
}


def arguments(operator):
    parameters = inspect.signature(operator.__init__).parameters
    return {name: one for name, one in parameters.items() if one.kind is one.KEYWORD_ONLY}


@pytest.mark.parametrize("operator", ALL)
def test_every_argument_is_documented(operator):
    text = operator.__doc__
    assert {"project", "store", "store_conn_id", "name", "tags", "timeout_s"} <= arguments(operator).keys()
    assert [name for name in arguments(operator) if f":param {name}:" not in text] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_an_argument_and_its_flag_share_a_name(command):
    from typer.testing import CliRunner

    from airflow_edge_provider.cli.main import app

    text = CliRunner().invoke(app, [*command.split(), "--help"]).output
    positional = {"model", "models", "candidate"} | ({"baseline"} if command == "compare" else set())
    airflow_only = {"store_conn_id", "deferrable", "model_factory", "tags"}
    if command in ("get", "promote"):  # they make no record
        airflow_only |= {"name", "commit", "check", "timeout_s"}
    names = arguments(COMMANDS[command]).keys() - positional - airflow_only
    assert sorted(name for name in names if not re.search(f"--{name.replace('_', '-')}[ ,]", text)) == []


def test_airflow_lists_the_provider_and_its_config_section(airflow):
    listed = airflow.command("providers", "list", "-o", "json").stdout
    providers = json.loads(listed[listed.index("[{") :].splitlines()[0])
    assert "airflow-edge-provider" in [each["package_name"] for each in providers]
    assert "store_conn_id" in airflow.command("config", "list", "--section", "edgebench").stdout


def test_inherited_arguments_reach_the_step_and_can_be_mapped():
    from airflow.sdk import DAG

    with DAG("mapped", default_args={"min_agreement": 0.5}):
        task = operators.InvokeOperator(task_id="one", model="m.onnx", device="pi", threads=2, min_cosine=0.7)
        mapped = operators.OrtQuantizeOperator.partial(task_id="many", model="m").expand(min_cosine=[0.9])
    step = task.build_step({})
    assert (step.min_agreement, step.min_cosine, step.threads, task.device) == (0.5, 0.7, 2, "pi")
    assert mapped.unmap({"min_cosine": 0.9}).build_step({}).min_cosine == 0.9
