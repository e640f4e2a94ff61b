"""An option is one field, from which its argument, flag, fleet key and documentation all come."""

import inspect
import pydoc
import subprocess
import sys
from dataclasses import replace
from typing import Annotated

import pytest
import typer
from airflow.sdk import DAG, BaseOperator
from airflow.serialization.serialized_objects import DagSerialization
from pydantic import Field
from typer.testing import CliRunner

from airflow_edge_provider import operators
from airflow_edge_provider.cli.steps import command_for
from airflow_edge_provider.engine.step import Source
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.fleet import fleet_dag
from airflow_edge_provider.operators.arguments import fields_of
from airflow_edge_provider.operators.base import DeviceOperator
from airflow_edge_provider.options import NotFor, OnlyFor, applies_to, mark_of
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.optimize import OptimizeStep
from tests.operators.test_contract import ALL
from tools import reference

HELP = "A file of further rewrite rules."


class RulesStep(OptimizeStep):
    """The optimize step with a new option, and its use."""

    rules: Source | None = Field(None, description=HELP)

    def plan(self, work, device):
        raise InputError(f"read {self.rules}", "")


class RulesOperator(DeviceOperator):
    """Optimize."""

    step_class = RulesStep


def test_a_new_field_is_an_argument():
    with DAG("rules", default_args={"rules": "{{ 'usual' }}.txt"}) as dag:
        task = RulesOperator(task_id="plain", model="m.onnx")
        mapped = RulesOperator.partial(task_id="mapped", model="m.onnx").expand(rules=["a.txt"])
    with pytest.raises(TypeError, match="rulez"):
        RulesOperator(task_id="misspelt", model="m.onnx", rulez="a.txt")
    with pytest.raises(TypeError, match="rulez"):
        RulesOperator.partial(task_id="misspelt", model="m.onnx", rulez="a.txt")
    with pytest.raises(TypeError, match="model"):
        RulesOperator(task_id="lacking")
    stored = DagSerialization.from_dict(DagSerialization.to_dict(dag))
    assert stored.get_task("plain").rules == "{{ 'usual' }}.txt"
    task.render_template_fields({})
    assert task.build_step({}).rules == "usual.txt"
    assert mapped.unmap({"rules": "a.txt"}).build_step({}).rules == "a.txt"


def test_a_new_field_is_documented(monkeypatch):
    shown = pydoc.render_doc(RulesOperator)
    assert f":param rules: {HELP}" in shown and "rules: 'Any' = None" in shown and ":param store:" in shown
    assert "rules: Any = None" in reference.stub_of(RulesOperator)
    monkeypatch.setitem(vars(operators), "OptimizeOnnxOperator", RulesOperator)
    assert f"| `rules` | path | {HELP} |" in reference.page()


def test_a_new_field_is_a_flag(tmp_path):
    app = typer.Typer(rich_markup_mode=None)
    app.command()(command_for(RulesStep))
    assert HELP in " ".join(CliRunner().invoke(app, ["--help"]).output.split())
    result = CliRunner().invoke(app, ["m.onnx", "--rules", "a.txt", "--store", str(tmp_path)])
    assert result.exception.cause == "read a.txt"


def test_a_new_field_is_a_fleet_key(tmp_path, monkeypatch):
    build = replace(catalog.OPTIMIZE, step=f"{__name__}:RulesStep", operator=f"{__name__}:RulesOperator")
    monkeypatch.setitem(catalog.RUNTIMES["onnxruntime"].precisions, "fp32", build)
    (tmp_path / "fleet.yaml").write_text(
        "models: {m: {source: m.onnx, level: basic, rules: a.txt}}\ndevices: {pi: {device: pi}}"
    )
    task = fleet_dag(tmp_path / "fleet.yaml").get_task("m.build_fp32")
    assert task.rules == str(tmp_path / "a.txt")


def test_a_new_field_is_refused_by_the_runtimes_that_do_not_take_it():
    class GraphsStep(ProfileStep):
        graphs: Annotated[int, OnlyFor(("tensorrt",))] = Field(1, description="CUDA graphs.")

    load_runtime("tensorrt").refuse(GraphsStep.of(model="m", graphs=2))
    load_runtime("litert").refuse(GraphsStep.of(model="m", graphs=1))
    with pytest.raises(InputError, match="graphs does not apply to LiteRT"):
        load_runtime("litert").refuse(GraphsStep.of(model="m", graphs=2))


def test_a_step_can_tell_a_default_from_an_argument():
    usual = operators.InvokeOperator(task_id="usual", model="m").build_step({})
    given = operators.InvokeOperator(task_id="given", model="m", min_agreement=0.9).build_step({})
    assert (usual.model_fields_set, given.model_fields_set) == ({"model"}, {"model", "min_agreement"})


@pytest.mark.parametrize("operator", ALL)
def test_the_declarations_are_sound(operator):
    fields = fields_of(operator)
    assert not fields.keys() & {*dir(operator), *inspect.signature(BaseOperator.__init__).parameters}
    for name, field in fields.items():
        named = [mark.runtimes for kind in (OnlyFor, NotFor) if (mark := mark_of(field, kind))]
        assert field.description and set().union(*named) <= catalog.RUNTIMES.keys(), name
        assert any(applies_to(field, runtime) for runtime in catalog.RUNTIMES), name


def test_the_reference_page_and_the_stub_are_current():
    assert reference.PAGE.read_text() == reference.page(), "run: make reference"
    assert reference.STUB.read_text() == reference.stub(), "run: make reference"


def test_importing_every_operator_loads_no_heavy_library():
    heavy = {"numpy", "onnx", "onnxruntime", "PIL", "boto3", "asyncssh"}
    code = f"import sys; from airflow_edge_provider.operators import *; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
