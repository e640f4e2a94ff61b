"""A URL's password and signature reach the task, but not Airflow's database."""

import json
import traceback

import pytest
from airflow.sdk import DAG
from airflow.sdk._shared.secrets_masker import reset_secrets_masker
from airflow.sdk.execution_time.task_runner import _serialize_rendered_fields
from airflow.serialization.serialized_objects import DagSerialization

from airflow_edge_provider import operators
from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.fleet import fleet_dag
from tests.operators.test_contract import ALL, arguments

URL = "https://me:hunter2@example.com/{{ 'net' }}.onnx?X-Amz-Signature=abcdef"


@pytest.fixture(autouse=True)
def _forget_masks():
    yield
    reset_secrets_masker()


def assert_clean(value):
    text = json.dumps(value)
    assert "example.com/" in text and "hunter2" not in text and "abcdef" not in text


@pytest.mark.parametrize("operator", ALL)
def test_every_templated_argument(operator):
    required = {name: "x" for name, taken in arguments(operator).items() if taken.default is taken.empty}
    given = dict.fromkeys(operator.template_fields, URL) | {"tags": {"sources": [URL]}}
    with DAG("secrets") as dag:
        task = operator(task_id="task", **required | given)
    assert_clean(DagSerialization.to_dict(dag))

    task = task.prepare_for_execution()
    task.render_template_fields({})
    assert task.store == task.tags["sources"][0] == URL.replace("{{ 'net' }}", "net")
    assert_clean(_serialize_rendered_fields(task))


def test_mapped_tasks_and_outputs_beside_a_secret():
    with DAG("secrets") as dag:
        export = operators.ExportOnnxOperator(task_id="export", model="net.onnx")
        tagged = operators.ProfileOperator(task_id="tagged", model="m", tags={"a": URL, "b": export.output})
        mapped = operators.ProfileOperator.partial(task_id="mapped", inputs=URL).expand(model=[URL])
        operators.ProfileOperator.partial(task_id="by_kwargs").expand_kwargs([{"model": URL}])
    assert_clean(DagSerialization.to_dict(dag))
    assert tagged.upstream_task_ids == {"export"}

    task = mapped.unmap({"model": mapped.expand_input.value["model"][0]})
    task.render_template_fields({})
    assert task.model == task.inputs == URL.replace("{{ 'net' }}", "net")


BARE_LOGINS = [
    "pi:hunter2@board",
    "pi:x@hunter2@board:2222",
    "pi:hunter2@board?python=py",
    "pi:/hunter2 x@board/",
    "board:hunter2@board",
    "me@corp:hunter2@board?proxy_jump=me:hunter2@gate",
    "pi@board?private_key_passphrase=x@hunter2",
    "board?password=hunter2",
]


@pytest.mark.parametrize("device", BARE_LOGINS)
@pytest.mark.parametrize("wrap", [str, lambda text: [text], lambda text: {"all": ["local", text]}])
def test_a_login_that_lacks_its_scheme(device, wrap):
    with DAG("secrets") as dag:
        task = operators.ProfileOperator(task_id="task", model="models:/net@best", device=wrap(device))
    serialized = json.dumps(DagSerialization.to_dict(dag))
    task = task.prepare_for_execution()
    task.render_template_fields({})
    assert task.device == wrap(device)
    for text in (serialized, json.dumps(_serialize_rendered_fields(task))):
        assert "hunter2" not in text and "models:/net@best" in text and "board" in text
    with pytest.raises(InputError, match="does not name a device") as refusal:
        open_device(task.address())
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("operator", ALL)
def test_every_argument_of_a_mapped_task(operator):
    given = {name: {"deep": [BARE_LOGINS[2], URL]} for name in arguments(operator).keys() - {"trigger_rule"}}
    others = {name: value for name, value in given.items() if name != "name"}
    with DAG("secrets") as dag:
        mapped = operator.partial(task_id="list", **others).expand(name=BARE_LOGINS)
        by_key = operator.partial(task_id="dict", **others).expand(name={"first": BARE_LOGINS[0]})
        operator.partial(task_id="kwargs").expand_kwargs([given])
    assert_clean(DagSerialization.to_dict(dag))

    task = mapped.unmap({"name": next(iter(by_key.expand_input.value["name"].items()))})
    task.render_template_fields({})
    assert task.name == ("first", BARE_LOGINS[0])
    assert all(getattr(task, name)["deep"][0] == BARE_LOGINS[2] for name in others)


@pytest.mark.parametrize(
    "devices",
    [
        {"pi": {"device": BARE_LOGINS[2]}},
        {"pi": {"device": BARE_LOGINS}},
        {"pi": BARE_LOGINS[2]},
        {BARE_LOGINS[2]: {}},
        BARE_LOGINS,
    ],
)
def test_a_fleet_files_error_which_airflow_stores_holds_no_password(devices, tmp_path):
    (tmp_path / "fleet.yaml").write_text(
        json.dumps({"models": {"m": {"source": "m.onnx"}}, "devices": devices})
    )
    with pytest.raises(InputError, match="board") as refusal:
        fleet_dag(tmp_path / "fleet.yaml")
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


def test_a_fleets_templates(tmp_path):
    models = {"m": {"source": "m.onnx", "validation": "data.npz", "metric": URL}}
    devices = {"pi": {"device": "pi:hunter2@{{ params.host }}?python=py"}}
    (tmp_path / "fleet.yaml").write_text(json.dumps({"models": models, "devices": devices}))
    assert_clean(DagSerialization.to_dict(fleet_dag(tmp_path / "fleet.yaml")))
