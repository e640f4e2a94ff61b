"""Shells, login scripts, small servers, and names that look like code."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_edge_provider.agent.job.cache import path_of
from airflow_edge_provider.agent.job.jobdir import JobDir
from airflow_edge_provider.agent.task import WorkError
from airflow_edge_provider.devices.ssh.device import shell_word
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.store import Store
from tests.support import models
from tests.support.sshd import Dropbear, Sshd, program

ODD = "a b 'c' \"d\" $(touch pwned) `touch pwned`; \\ !1 * ü模型"
SCRIPTS = {"bash": ".bashrc", "tcsh": ".tcshrc", "fish": ".config/fish/config.fish"}


@pytest.mark.parametrize("shell", SCRIPTS)
def test_any_login_shell_works_with_a_script_that_prints_and_odd_paths(shell, make_drill, run_step, tmp_path):
    server = Sshd(tmp_path / "home").with_account(shell=program(shell))
    script = server.folder / SCRIPTS[shell]
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text("touch greeted\necho '{}'\nprintf 'no newline \\377'\nsh -c 'seq 50000 >&2'\n")
    (server.folder / "json.py").write_text("raise SystemExit('the home folder shadows the library')")
    with server:
        drill = make_drill(server, ODD)
        path, sha256 = drill.payload(1000, ODD)
        result = run_step(drill.step(files=[path], text=ODD, output_bytes=1000), drill)
    assert (result.hashes, result.text, result.output_whole) == ([sha256], ODD, True)
    assert (server.folder / "greeted").exists() and not list(tmp_path.rglob("pwned"))


@pytest.mark.parametrize("shell", ["sh", *SCRIPTS])
@settings(max_examples=4)
@given(st.lists(st.text("ab '\"\\!$`*?~#&;(){}[]<>|%ü", min_size=1), min_size=15, max_size=15))
def test_a_quoted_word_means_itself_in_every_shell(shell, words):
    command = " ".join(["/usr/bin/printf", *map(shell_word, ["%s\\n", *words])])
    bare = {"tcsh": ["-f"], "fish": ["--no-config"]}.get(shell, [])
    assert subprocess.check_output([program(shell), *bare, "-c", command]).decode().splitlines() == words


def test_dropbear_moves_files_both_ways(make_drill, run_step, tmp_path):
    with Dropbear(tmp_path / "home") as server:
        drill = make_drill(server)
        path, sha256 = drill.payload(3 << 20)
        result = run_step(drill.step(files=[path], output_bytes=3 << 20), drill)
    assert (result.hashes, result.output_whole) == ([sha256], True)


def test_a_missing_python_is_named(sshd, drill, run_step, tmp_path):
    with pytest.raises(InputError, match=r"(?s)'/no/python' did not start.*python extra"):
        run_step(drill.step(), sshd.device(tmp_path, python="/no/python"))


def test_an_account_that_may_run_nothing_is_quoted(make_drill, run_step, tmp_path):
    with Sshd(tmp_path / "home").with_account(shell=program("nologin")) as server:
        drill = make_drill(server)
        with pytest.raises(InputError, match=r"did not start .*: This account is currently not available"):
            run_step(drill.step(), drill)


def test_odd_names_stay_text_and_inside_the_store_and_work_folder(sshd, run_step, tmp_path):
    root = tmp_path / "a" / "b" / "c"
    root.mkdir(parents=True)
    model, text = models.cnn(root / f"{ODD}.onnx"), f"../../{ODD}"
    store = Store(str(root / f"store {ODD}"), project=text)
    step = ProfileStep.of(model=model, runs=3, processes=1, settle_s=0)
    record = run_step(step, sshd.device(root / f"work {ODD}"), name=text, tags={text: text}, store=store)
    stored = store.find(record.id)
    assert (stored.project, stored.name, stored.tags) == (text, text, {text: text})
    assert sorted(os.listdir(root)) == [f"{ODD}.onnx", f"store {ODD}", f"work {ODD}"]
    assert (os.listdir(root.parent), os.listdir(tmp_path / "a")) == (["c"], ["b"])
    assert not [*tmp_path.rglob("pwned"), *sshd.folder.rglob("pwned")]


def test_a_file_name_cannot_leave_the_work_folder(tmp_path):
    for ref in ("abc/../../x", "/x"):
        with pytest.raises(WorkError, match="leaves the work folder"):
            path_of(tmp_path, ref)
    with pytest.raises(WorkError, match="is not a job id"):
        JobDir.of(tmp_path, "../x")
