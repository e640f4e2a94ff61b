import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from airflow.sdk.exceptions import AirflowException
from PIL import Image

from airflow_edge_provider.agent.task import WorkError, problem_of
from airflow_edge_provider.engine.runner import Journal
from airflow_edge_provider.errors import InputError, JobError, TemporaryFolderError
from airflow_edge_provider.operators import OrtQuantizeOperator
from airflow_edge_provider.scratch import scratch_folder
from airflow_edge_provider.steps.genai import builder
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.quantize import trials

NO_SPACE = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
HOLD = """
from airflow_edge_provider.scratch import scratch_folder
with scratch_folder() as folder:
    print(folder, flush=True)
    input()
"""


def test_only_the_folder_of_a_killed_process_is_removed(tmp_path, monkeypatch):
    temporary = tmp_path / "tmp"
    (temporary / "edgebench-of-the-user").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen([sys.executable, "-c", HOLD], env=env, **pipes) as client:
        theirs = Path(client.stdout.readline().strip())
        with scratch_folder() as ours, scratch_folder():
            assert theirs.is_dir() and list(ours.iterdir()) == []
        client.kill()
    assert theirs.is_dir()
    with scratch_folder():
        assert not theirs.exists()
    assert os.listdir(temporary) == ["edgebench-of-the-user"]


def test_a_write_that_fails_while_preprocessing_names_the_temporary_folder(cnn, tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(40):
        Image.new("RGB", (16, 16), (number, 0, 0)).save(tmp_path / "photos" / f"{number}.png")
    command = [sys.executable, "-m", "airflow_edge_provider", "invoke", cnn, "--preprocess", "imagenet"]
    subprocess.run(command[:-2], check=True, capture_output=True)  # so that the device has the agent
    limited = ["sh", "-c", 'ulimit -f 64 && exec "$@"', "sh", *command, "--inputs", tmp_path / "photos"]
    done = subprocess.run(limited, env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"{tmp_path} has run out of space" in done.stderr and "set TMPDIR" in done.stderr


@pytest.mark.parametrize(
    ("error", "free_bytes", "blamed"),
    [
        (NO_SPACE, 2**30, True),  # the writer has removed its file
        (RuntimeError(f"cannot save: {NO_SPACE}"), 2**30, True),
        (InputError("the model is cut short", "copy it again"), 0, True),
        (InputError("the model is cut short", "copy it again"), 2**30, False),
        (JobError(f"on pi: {NO_SPACE}", "free space there"), 2**30, False),
        (OSError(*NO_SPACE.args, "/elsewhere/file"), 2**30, False),
        (KeyError("a bug"), 2**30, False),
    ],
)
def test_the_temporary_folder_is_blamed_only_on_evidence(error, free_bytes, blamed, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**31, free=free_bytes))
    with pytest.raises(Exception) as caught, scratch_folder():
        raise error
    assert isinstance(caught.value, TemporaryFolderError) if blamed else caught.value is error


def test_the_model_builders_full_disk_is_not_blamed_on_the_checkpoint():
    assert isinstance(builder._failure(1, f"OSError: {NO_SPACE}", "", ""), TemporaryFolderError)


def test_a_full_folder_ends_the_search_and_fails_the_task_for_a_retry(cnn, images, store, monkeypatch):
    attempt = Mock(side_effect=WorkError(**problem_of(NO_SPACE)))
    monkeypatch.setattr(trials.Validator, "attempt", attempt)
    operator = OrtQuantizeOperator(task_id="q", model=str(cnn), calibration=str(images), store=store.location)
    with pytest.raises(AirflowException, match="set TMPDIR") as caught:
        operator.execute({})
    assert (type(caught.value), attempt.call_count) == (AirflowException, 1)


def test_a_retry_collects_the_job_whose_result_found_no_room(cnn, run_step, board, monkeypatch):
    step, journal = InvokeStep.of(model=cnn), Journal()
    journal.durable = True
    with monkeypatch.context() as patch, pytest.raises(TemporaryFolderError):
        patch.setattr(InvokeStep, "read", Mock(side_effect=NO_SPACE))
        run_step(step, board, journal=journal)
    monkeypatch.setattr(InvokeStep, "plan", Mock(side_effect=AssertionError("it ran again")))
    assert run_step(step, board, journal=journal).kind == "invocation"
