"""``edgebench run`` keeps all of a fleet's devices at work."""

import json
import signal
from concurrent.futures import Future
from contextlib import ExitStack
from threading import Timer
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import AirflowRescheduleException

from airflow_edge_provider.errors import DeviceOfflineError
from airflow_edge_provider.jobs import JobStatus
from airflow_edge_provider.operators.side_by_side import SideBySide
from tests.support.cells import QUICK
from tests.support.sshd import free_port, wait_for


@pytest.fixture
def boards(sshd, tmp_path):
    return [sshd.device(tmp_path / name) for name in ("one", "two")]


def start_night(cli, boards, models, **more_devices):
    devices = {board.work_dir.name: {"device": board.url, "variants": ["fp32"]} for board in boards}
    fleet = {"defaults": QUICK, "models": models, "devices": devices | more_devices}
    (cli.cwd / "fleet.yaml").write_text(json.dumps(fleet))
    return cli.start("run", "fleet.yaml", "--json")


def test_a_busy_device_holds_up_no_other(cli, boards, sshd, store, cnn, images, tmp_path):
    models = {name: {"source": str(cnn), "validation": str(images)} for name in ("net", "other")}
    unplugged = sshd.device(tmp_path / "unplugged", port=free_port())
    offline = {"device": unplugged.url, "variants": ["fp32"], "optional": True}
    with ExitStack() as stack, boards[0].busy():
        with boards[1].busy():
            command = stack.enter_context(start_night(cli, boards, models, unplugged=offline))
            stack.callback(command.kill)
            wait_for(lambda: all(board.jobs() for board in boards), "a job on each device", 400)
        wait_for(
            lambda: sum(row["id"].startswith("profile") for row in store.rows()) == 2, "two's cells", 400, 0.5
        )
        assert len(boards[0].jobs()) == 1
        stack.pop_all()
    stdout, stderr = command.communicate()
    assert command.returncode == 0, stderr
    cells = sorted((cell["device"], cell["status"]) for cell in json.loads(stdout)["cells"])
    assert cells == [("one", "ok")] * 2 + [("two", "ok")] * 2 + [("unplugged", "offline")] * 2
    assert [board.jobs() for board in boards] == [[], []]


def test_every_devices_job_ends_with_a_killed_command(cli, boards, store, cnn):
    with start_night(cli, boards, {"net": {"source": str(cnn), "runs": 10**9}}) as command:
        try:
            wait_for(lambda: all(len(board.processes()) > 1 for board in boards), "both runtimes", 400)
        finally:
            command.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(board.jobs() or board.processes() for board in boards), "the jobs to end", 40)
    assert {row["id"].partition("-")[0] for row in store.rows()} == {"artifact"}


def following(task_id, address):
    side_by_side, ending, opened, closed = SideBySide(), Future(), ExitStack(), []
    opened.callback(closed.append, task_id)
    with pytest.raises(AirflowRescheduleException):
        side_by_side.follow(task_id, address, SimpleNamespace(follow_meanwhile=lambda: ending), opened)
    return side_by_side, ending, closed


def test_a_task_waits_only_after_a_whole_pass_with_nothing_to_do():
    side_by_side, ending, closed = following("cell", "pi")
    for other_work in (True, True, False):
        for _ in range(2):
            with pytest.raises(AirflowRescheduleException):
                side_by_side.await_turn("cell", "pi")
        assert not other_work or side_by_side.await_turn("build", "local") is None
    Timer(0.1, ending.set_result, [JobStatus(state="done", log_offset=7)]).start()
    assert side_by_side.await_turn("cell", "pi") == {"log_offset": 7, "problem": None}
    assert closed == ["cell"]


def test_a_device_that_is_lost_meanwhile_fails_its_task():
    side_by_side, ending, closed = following("cell", "pi")
    ending.set_exception(DeviceOfflineError("cannot reach pi", "plug it in"))
    problem = side_by_side.await_turn("cell", "pi")["problem"]
    assert problem == {"kind": "DeviceOfflineError", "cause": "cannot reach pi", "remedy": "plug it in"}
    assert closed == ["cell"]
