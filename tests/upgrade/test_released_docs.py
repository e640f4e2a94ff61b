"""Every command and snippet in the released manual still works.

They run in a copy of ``release-2/``, on tiny models. A board is the tests' own sshd.
"""

import configparser
import glob
import importlib
import json
import os
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import typer
import yaml
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node
from PIL import Image
from typer.testing import CliRunner

from airflow_edge_provider import hooks, operators
from airflow_edge_provider.cli.main import app
from airflow_edge_provider.devices.address import Address
from airflow_edge_provider.history import History
from airflow_edge_provider.steps.export.step import ExportStep
from tests.standins import tflite_models, trtexec
from tests.support import models
from tests.support.pages import client_of
from tests.upgrade.test_release_2 import PINNED, SECOND

REPO = Path(__file__).parents[2]
BLOCKS = yaml.safe_load(Path(__file__).with_name("release-2-docs.yaml").read_text())

# What the manual writes, and what stands for it here.
STAND_INS = {
    "ARTIFACT_ID": PINNED["net", "board", "int8"]["artifact_id"],
    "--best net/pi5": "--best finder/board",
    "net/pi5": "net/board",
    "--device pi5": "--device board",
    "--project vision": "--project default",
    "--duration-s 12": "--duration-s 1",
    "old/bin/python": shlex.quote(sys.executable),
    "net.onnx net.tflite": "dense.onnx dense.tflite",
}
# Commands that are not run, by what they need. Other tests run most of them, on stand-ins if need be.
# After one of these, `latest` is a model of the stored nights.
NOT_RUN = {
    "a phone or an account": r"--ai-hub|--phone|adb://",
    "an accelerator or a library for one": r"--target (openvino|qnn|external)|--custom-ops",
    "the converter's private environment": r"compile tflite",
    "a large or special model": r"detr-resnet-50|compile genai|invoke int4/|speech\.onnx",
    "MLflow or a browser": r"models:/|--mlflow-experiment|--netron",
    "an Airflow of its own": r"edgebench (run|demo)\b",
}
QUICK = {"--runs": "10", "--processes": "1", "--settle-s": "0"}
OTHER_PROGRAMS = ("ssh", "ssh-copy-id", "sudo", "aws", "python3", "python3.12", "/opt/onnx2tf/bin/pip")


def blocks(language):
    return [
        pytest.param(block[language], id=Path(block["page"]).stem) for block in BLOCKS if language in block
    ]


@pytest.fixture(autouse=True)
def _in_the_users_folder(upgraded):
    upgraded("release-2")


@pytest.fixture
def files():
    """The models and data that the commands name."""
    classifier = onnx.load("first.onnx")
    for tensor in (*classifier.graph.input, *classifier.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_value = 1
    for name in ("model", "resnet50", "epoch1", "epoch2"):
        onnx.save(classifier, f"{name}.onnx")
    pool = [
        make_node("GlobalAveragePool", ["pixel_values"], ["pooled"]),
        make_node("Flatten", ["pooled"], ["y"]),
    ]
    ends = [models.tensor("pixel_values", ["N", 3, 224, 224])], [models.tensor("y", ["N", 3])]
    shutil.copy(models.save(Path("net.onnx"), pool, *ends), "slow.onnx")
    dense = [make_node("MatMul", ["pixels:0", "w"], ["sums"]), make_node("Tanh", ["sums"], ["scores"])]
    ends = [models.tensor("pixels:0", [1, 32])], [models.tensor("scores", [1, 32])]
    models.save(Path("dense.onnx"), dense, *ends, {"w": tflite_models.WEIGHTS.T})
    tflite_models.write_tflite(Path("dense.tflite"))
    _write_text_model()
    _write_detectors()
    for part, count in (("train", 4), ("val", 3)):
        for colour, name in enumerate("abc"):
            Path("photos", part, name).mkdir(parents=True)
            for index in range(count):
                pixel = np.eye(3, dtype=int)[colour] * 200 + 10 * index + count
                Image.new("RGB", (8, 8), tuple(pixel.tolist())).save(f"photos/{part}/{name}/{index}.png")


def _write_text_model():
    nodes = [
        make_node("Mod", ["input_ids", "words"], ["ids"]),
        make_node("Gather", ["table", "ids"], ["embedded"]),
        make_node("ReduceMean", ["embedded"], ["mean"], axes=[1], keepdims=0),
        make_node("MatMul", ["mean", "head"], ["embedding"]),
    ]
    random = np.random.default_rng(0)
    weights = {name: random.uniform(size=(32, 32)).astype("f") for name in ("table", "head")}
    ends = (
        [models.tensor("input_ids", ["N", "tokens"], TensorProto.INT64)],
        [models.tensor("embedding", ["N", 32])],
    )
    models.save(Path("minilm.onnx"), nodes, *ends, weights | {"words": np.array(32)})
    Path("reviews.csv").write_text("text\n" + "".join(f"I give it {stars} stars\n" for stars in range(40)))


def _write_detectors():
    """The stored one, for pixels from 0 to 1."""
    model = onnx.load("finder.onnx")
    weights, bias = model.graph.initializer[:2]
    old = numpy_helper.to_array(weights)
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) - old.sum((1, 2, 3)), bias.name))
    weights.CopyFrom(numpy_helper.from_array(old * 2, weights.name))
    for name in ("detector.onnx", "new.onnx"):
        onnx.save(model, name)
    shutil.copytree("photos", "val")
    shutil.copy("photos.json", "val.json")


def parse(arguments):
    """The command, once its own parser has accepted the arguments."""
    command = typer.main.get_command(app)
    while hasattr(command, "resolve_command"):
        context = command.make_context("edgebench", list(arguments))
        name, command, arguments = command.resolve_command(context, list(arguments))
    if "--help" not in arguments:
        command.make_context(name, list(arguments))
    return command


class ReachedDeviceError(Exception):
    pass


def check_without_running(arguments, monkeypatch):
    """A step's command also checks its options, and is stopped when it would open its device."""

    def stop(written, **_):
        Address.parse(written)
        raise ReachedDeviceError

    if "--lock-timeout-s" in flags_of(parse(arguments)):
        with monkeypatch.context() as patch, pytest.raises(ReachedDeviceError):
            patch.setattr("airflow_edge_provider.cli.devices.open_device", stop)
            patch.setenv("XDG_STATE_HOME", os.path.abspath("stopped"))  # or it would count as a failed build
            CliRunner().invoke(app, arguments, catch_exceptions=False)


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts}


def run(arguments, board):
    flags = flags_of(parse(arguments))
    for url in filter(lambda word: word.startswith("ssh://"), arguments):
        Address.parse(url)
    arguments = [board.url if word.startswith("ssh://") else word for word in arguments]
    arguments = [path for word in arguments for path in (sorted(glob.glob(word)) or [word])]
    arguments += [word for pair in QUICK.items() if pair[0] in flags for word in pair]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0 and result.output, (arguments, result.output)


@pytest.mark.parametrize("script", blocks("sh"))
def test_commands(script, files, sshd, store, tmp_path, monkeypatch):
    standin = trtexec.install(tmp_path / "bin")
    board = sshd.device(tmp_path / "board", trtexec_path=str(standin.path))
    for written, here in STAND_INS.items():
        script = script.replace(written, here)
    for line in script.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "edgebench" and re.search("|".join(NOT_RUN.values()), line):
            check_without_running(arguments, monkeypatch)
        elif program == "edgebench":
            run(arguments, board)
        elif program not in OTHER_PROGRAMS:
            AROUND[program](arguments, monkeypatch, store)


def _export(arguments, monkeypatch, store):
    assert arguments == ["PYTHONPATH=dags"]
    monkeypatch.setenv("PYTHONPATH", str(REPO / "dags"), prepend=os.pathsep)
    monkeypatch.syspath_prepend(REPO / "dags")


def _python(arguments, *_):
    runpy.run_module(arguments[1], run_name="__main__")


def _make(arguments, *_):
    assert re.search(rf"^{arguments[0]}:", (REPO / "Makefile").read_text(), re.M)


def _pip(arguments, *_):
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    if extras := re.fullmatch(r"\.\[(.*)\]", arguments[-1]):
        assert set(extras[1].split(",")) <= set(project["optional-dependencies"])
        assert (REPO / arguments[2]).is_file()


def _curl(arguments, monkeypatch, store):
    address = arguments[-1].removeprefix("$AIRFLOW_URL/edgebench").replace("vision", "default")
    assert client_of(store.location).get(address).json()["night"]["id"] == SECOND["id"]


def _airflow(arguments, monkeypatch, store):
    """The connection that the command adds opens as a device. It is not contacted."""
    from airflow_edge_provider.devices.address import open_device

    given = dict(zip(arguments[3::2], arguments[4::2], strict=True))
    connection = {key: given[f"--conn-{key}"] for key in ("host", "login", "extra")}
    monkeypatch.setenv("AIRFLOW_CONN_PI5", json.dumps({"conn_type": given["--conn-type"], **connection}))
    assert open_device(arguments[2]).name == "pi5"


# Programs that are not ours, on lines that rely on something of ours.
AROUND = {
    "export": _export,
    "python": _python,
    "make": _make,
    "pip": _pip,
    "curl": _curl,
    "airflow": _airflow,
}
FIRST_FLEET = yaml.safe_load(blocks("yaml")[0].values[0])


@pytest.mark.parametrize("text", blocks("yaml"))
def test_fleet_files_make_dags(text, tmp_path, monkeypatch):
    from airflow_edge_provider.fleet import fleet_dag

    values = yaml.safe_load(text)
    if "jobs" in values:  # a GitHub workflow
        (line,) = re.findall(r"run: edgebench (.*)", text)
        check_without_running(shlex.split(line), monkeypatch)
        return
    # A fragment gets the models or devices that it leaves out.
    rest = {key: FIRST_FLEET[key] for key in ("models", "devices") if key not in values}
    Path("fleet.yaml").write_text(text + (yaml.safe_dump(rest) if rest else ""))
    tasks = " ".join(fleet_dag(tmp_path / "fleet.yaml").task_ids)
    assert all(name in tasks for name in ["gate", *(values | rest)["models"], *(values | rest)["devices"]])


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, board, run_step, monkeypatch):
    from airflow.sdk import DAG

    from airflow_edge_provider.fleet import FleetTaskGroup, fleet_dag

    Path("fleet.yaml").write_text(yaml.safe_dump(FIRST_FLEET))
    for name, value in board.connection("pi5").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "pandas", pandas := Mock())  # which is no dependency of ours
    names = {name: getattr(module, name) for module in (operators, hooks) for name in module.__all__}
    names |= {
        "FleetTaskGroup": FleetTaskGroup,
        "fleet_dag": fleet_dag,
        "History": History,
        "SomeNotifier": Mock,
    }
    names |= {"numpy": np, "images": np.zeros((2, 3, 224, 224), "f"), "classes": [0, 1]}
    names |= {"PROFILE_ID": PINNED["net", "board", "int8"]["profile_id"]}
    code = code.replace('project="vision"', 'project="default"').replace('model="resnet50"', 'model="net"')
    Path("snippet.py").write_text(code)
    with DAG("outer") as dag:
        made = runpy.run_path(os.path.abspath("snippet.py"), names)
    if "dag" in made or "Operator" in code or "TaskGroup" in code:
        assert any(task.endswith("gate") for task in made.get("dag", dag).task_ids)
    elif "build" in made:
        torch = importlib.import_module("torch")
        made["build"].__globals__.update(torch=torch, MyNet=lambda: torch.nn.Conv2d(3, 1, 1, 32))
        torch.save(torch.nn.Conv2d(3, 1, 1).state_dict(), "weights.pt")
        assert run_step(ExportStep.of(model_factory=made["build"])).accuracy.passed
    elif "savez" in code:
        ends = [models.tensor("pixel_values", ["N", 3, 224, 224])], [models.tensor("y", ["N", 3, 224, 224])]
        model = models.save(Path("net.onnx"), [make_node("Relu", ["pixel_values"], ["y"])], *ends)
        exported = run_step(ExportStep.of(model=model, inputs="validation.npz"))
        assert (exported.details["data"]["inputs"]["samples"], exported.warnings) == (2, [])
    elif "pandas" in code:
        (rows,) = pandas.DataFrame.call_args.args
        pivoted = {(row["run_at"], row["device"], row["variant"]): row["median_ms"] for row in rows}
        assert len(pivoted) == len(rows) == 4 and all(pivoted.values())


def test_the_settings_exist_and_the_iam_policy_is_still_enough():
    from airflow_edge_provider.provider_info import get_provider_info

    written = configparser.ConfigParser()
    for block in blocks("ini"):
        written.read_string(*block.values)
    assert written.sections() == ["api", "edgebench"]  # the first is for Qualcomm's client
    assert set(written["edgebench"]) <= set(get_provider_info()["config"]["edgebench"]["options"])

    ((policy,),) = (block.values for block in blocks("json"))
    today = (REPO / "docs" / "device-farm.md").read_text()  # whose policy the Device Farm tests check
    needed, allowed = (set(re.findall(r'"devicefarm:\w+"', text)) for text in (today, policy))
    assert needed and needed <= allowed
