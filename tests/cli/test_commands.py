import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.cli.flags import parse_pairs, parse_shapes
from tests.support.cells import artifact_of
from tests.support.environments import environment

QUICK = ("--runs", 5, "--processes", 1, "--settle-s", 0)


def test_a_model_goes_from_export_to_invoke_and_shows_in_the_log(cli, board, cnn, images):
    device = ("--device", board.url)
    exported = cli.json("export", cnn, "--tag", "step=one")
    recipe = ("--calibration", images, "--recipe", "static", "--min-agreement", 0.5)
    quantized = cli.json("quantize", "latest", *recipe, *device)
    table = cli("profile", "latest", *device, *QUICK, "--name", "[bold]night")
    invocation = cli.json("invoke", quantized["id"], "--inputs", images, *device)

    assert quantized["parents"] == [exported["id"]] and quantized["precision"] == "int8"
    assert all(text in table.stdout for text in ("cnn (int8)", "median", "slowest layers", "[bold]night"))
    assert "process 1" in table.stderr
    (direct,) = onnxruntime.InferenceSession(quantized["uri"]).run(None, dict(np.load(images)))
    np.testing.assert_array_equal(np.load(invocation["uri"])["logits"], direct)

    def log(*filters):
        return [record["kind"] for record in cli.json("log", *filters)]

    assert log() == ["invocation", "profile", "artifact", "artifact"]
    assert log("--model", "cnn", *device, "--kind", "artifact") == ["artifact"] and log("--model", "x") == []
    cli("tag", invocation["id"], "step=one", "note=a=b")
    assert log("--tag", "step=one") == ["invocation", "artifact"]
    assert cli.json("show", "latest") == invocation | {"tags": {"step": "one", "note": "a=b"}}
    assert invocation["id"] in cli("log").stdout
    assert [device["name"] for device in cli.json("list-devices")] == ["local", invocation["device"]["name"]]


def test_settings_come_from_flags_then_the_environment_then_init(cli, tmp_path):
    unset = {"AIRFLOW__EDGEBENCH__STORE": "", "XDG_DATA_HOME": str(tmp_path / "data")}

    def shown(*flags, env):
        values = cli.json("show", *flags, env=env)
        return Path(values["store"]).name, values["project"]

    assert shown(env=unset) == ("edgebench", "default")
    cli("init", "--store", "saved", "--project", "vision", env=unset)
    assert shown(env=unset) == ("saved", "vision") and (tmp_path / "saved" / "format.json").exists()
    assert shown(env={}) == ("store", "vision")
    assert shown("--store", "flag", "--project", "p", env={}) == ("flag", "p")


def test_doctor_says_what_a_device_has_and_lacks(cli, board, sshd, tmp_path):
    checks = {check["name"]: check for check in cli.json("doctor", board.url)["checks"]}
    assert checks["ONNX Runtime"]["ok"] and onnxruntime.__version__ in checks["ONNX Runtime"]["detail"]
    assert not checks["TensorRT"]["ok"] and "trtexec" in checks["TensorRT"]["remedy"]
    bare = sshd.device(tmp_path / "bare", python=environment("3.8"))
    assert "pip install onnxruntime" in cli("doctor", bare.url, code=1).stderr


@pytest.mark.parametrize("arguments", [["--help"], ["show"], ["show", "latest"], ["log"]])
def test_reading_commands_import_neither_airflow_nor_a_runtime(store, cnn, arguments):
    artifact_of(store, cnn)
    command = [sys.executable, "-X", "importtime", "-m", "airflow_edge_provider", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"airflow", "onnx", "onnxruntime", "torch", "numpy"}


@given(
    st.dictionaries(
        st.text("abc_/:.0 é", min_size=1).map(lambda text: f"x{text}x"),
        st.lists(st.integers(0, 9999), max_size=5),
    ),
    st.sampled_from(["x", ","]),
)
def test_shapes_are_read_as_they_are_written(shapes, between):
    text = ",".join(f"{name}={between.join(map(str, dims))}" for name, dims in shapes.items())
    assert not shapes or parse_shapes(text) == shapes


@given(st.dictionaries(st.text(min_size=1).filter(lambda key: "=" not in key), st.text()))
def test_a_tags_value_is_any_text(tags):
    assert parse_pairs([f"{key}={value}" for key, value in tags.items()]) == tags


def test_an_id_is_promoted_in_its_own_project(cli, cnn):
    artifact_id = json.loads(cli("export", cnn, "--project", "vision", "--json").stdout)["id"]
    cli("promote", artifact_id)
    assert artifact_id in cli("promote", "--history", "--project", "vision").stdout
    assert artifact_id not in cli("promote", "--history").stdout
    cli("promote", artifact_id, "--undo")
