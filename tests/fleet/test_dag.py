import subprocess
import sys
import textwrap

import pytest

FLEET = """
project: vision
schedule: "0 2 * * *"
models:
  resnet: {source: "s3://bucket/resnet.onnx"}
  "my model/v2": {source: "my.models:build"}
devices:
  pi: {device: pi, queue: lab, models: [resnet]}
  pi 2: {device: pi2}
  rock: {device: rock, models: [resnet], variants: [int8], build_on: device}
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "fleet.yaml").write_text(FLEET)
    return tmp_path / "fleet.yaml"


def test_tasks_are_named_for_their_cells_and_devices_share_a_build(path):
    from airflow_edge_provider.fleet import fleet_dag

    dag = fleet_dag(path)
    upstream = {task.task_id: sorted(task.upstream_task_ids) for task in dag.tasks}
    cells = upstream.pop("report")
    assert upstream == {
        "resnet.export": [],
        "resnet.build_int8": ["resnet.export"],
        "resnet.build_int8_on_rock": ["resnet.export"],
        "resnet.fp32_on_pi": ["resnet.export"],
        "resnet.fp32_on_pi_2": ["resnet.export"],
        "resnet.int8_on_pi": ["resnet.build_int8"],
        "resnet.int8_on_pi_2": ["resnet.build_int8"],
        "resnet.int8_on_rock": ["resnet.build_int8_on_rock"],
        "my_model_v2.export": [],
        "my_model_v2.build_int8": ["my_model_v2.export"],
        "my_model_v2.fp32_on_pi_2": ["my_model_v2.export"],
        "my_model_v2.int8_on_pi_2": ["my_model_v2.build_int8"],
        "gate": ["report"],
    }
    assert len(cells) == 7 and (dag.dag_id, dag.schedule) == ("edgebench_vision", "0 2 * * *")
    task = dag.get_task("resnet.fp32_on_pi")
    assert (task.queue, task.deferrable, task.retries) == ("lab", True, 2)


def test_a_task_group_joins_the_users_dag_and_keeps_its_defaults(path):
    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.sdk import DAG

    from airflow_edge_provider.fleet import FleetTaskGroup

    with DAG("mine", default_args={"retries": 7}):
        train, ship = EmptyOperator(task_id="train"), EmptyOperator(task_id="ship")
        fleet = FleetTaskGroup(path)
        train >> fleet >> ship
    assert train.downstream_task_ids == {"fleet.resnet.export", "fleet.my_model_v2.export"}
    assert ship.upstream_task_ids == {"fleet.gate"} and fleet.gate.retries == 7


def test_parsing_a_dag_touches_no_network_and_imports_no_runtime(path):
    code = f"""
        import sys, airflow.sdk
        used = []
        network = ("socket.connect", "socket.getaddrinfo")
        sys.addaudithook(lambda event, _: event in network and used.append(event))
        before = set(sys.modules)
        from airflow_edge_provider import fleet, operators
        for name in operators.__all__:
            getattr(operators, name)
        fleet.fleet_dag({str(path)!r})
        heavy = {{"onnx", "onnxruntime", "torch", "numpy", "boto3", "asyncssh", "paramiko", "s3fs", "mlflow"}}
        print(used, sorted(heavy & set(sys.modules) - before))
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["[] []"], done.stdout + done.stderr


def dag_of(tmp_path, text):
    from airflow_edge_provider.fleet import fleet_dag

    (tmp_path / "fleet.yaml").write_text(textwrap.dedent(text))
    return fleet_dag(tmp_path / "fleet.yaml")


def test_any_option_is_rendered_and_no_name_is(tmp_path):
    dag = dag_of(
        tmp_path,
        """
        models: {"net {{ 1 }}": {source: n.onnx, min_cosine: "{{ params.cosine }}"}}
        devices: {"pi {{ 2 }}": {device: "{{ params.board }}", variants: [int8]}}
        """,
    )
    export, build, cell = (dag.get_task(f"net_1.{name}") for name in ("export", "build_int8", "int8_on_pi_2"))
    build.model = "the export"
    for task in (export, build, cell):
        task.render_template_fields({"params": {"cosine": 0.5, "board": "pi5"}})
    assert (export.name, build.min_cosine, cell.device) == ("net {{ 1 }}", "0.5", "pi5")
    assert (cell.cells[0]["model"], cell.cells[0]["device"]) == ("net {{ 1 }}", "pi {{ 2 }}")


def test_the_schedule_is_in_the_files_time_zone_or_else_in_airflows(tmp_path):
    from airflow.sdk import timezone

    timezone.initialize("Asia/Tokyo")
    try:
        assert dag_of(tmp_path, FLEET).timetable.timezone.name == "Asia/Tokyo"
    finally:
        timezone.initialize("UTC")
    berlin = f"{FLEET}timezone: Europe/Berlin\n"
    assert dag_of(tmp_path, berlin).timetable.timezone.name == "Europe/Berlin"
    assert dag_of(tmp_path, f"{berlin}assets: [model]").timetable.timetable.timezone.name == "Europe/Berlin"


def test_a_stuck_night_ends_before_the_next_one(tmp_path):
    assert dag_of(tmp_path, FLEET).dagrun_timeout.total_seconds() == 23 * 3600
    assert dag_of(tmp_path, f"{FLEET}night_timeout_s: 600").dagrun_timeout.total_seconds() == 600


def test_assets_are_referred_to_and_not_defined_again(tmp_path):
    from airflow.sdk import Asset

    dag = dag_of(tmp_path, f"{FLEET}assets: [trained, 's3://models/net/']")
    assert list(dag.timetable.asset_condition.objects) == [
        Asset.ref(name="trained"),
        Asset.ref(uri=Asset(name="producer", uri="s3://models/net/").uri),
    ]
