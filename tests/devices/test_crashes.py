"""Processes that die, and disks that refuse."""

import signal
from pathlib import Path

import pytest

from airflow_edge_provider.errors import DeviceOfflineError, JobError, StoreError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from tests.support import models
from tests.support.drill import retrying_journal
from tests.support.sshd import wait_for

# A limit on file size fails a write as a full disk does, and needs no root. Blocks have 512 bytes.
SMALL_DISK = "ulimit -f 1024"


@pytest.mark.parametrize(
    ("number", "said"),
    [
        (signal.SIGKILL, "SIGKILL, most often for lack of memory"),
        (signal.SIGSEGV, "SIGSEGV"),
        (signal.SIGRTMIN + 3, f"signal {signal.SIGRTMIN + 3}"),
    ],
)
def test_a_crash_names_its_signal_and_the_end_of_the_log(number, said, drill, run_step):
    with pytest.raises(JobError, match=f"(?s)killed by {said}. The log ends:.*its last words"):
        run_step(drill.step(signal=number), drill)
    drill.await_quiet()


def test_short_of_memory_the_kernel_takes_the_runtime_and_the_error_says_so(drill, run_step, background, cnn):
    running = background(run_step, ProfileStep.of(model=cnn, runs=10**9, settle_s=0), drill)

    def runtimes():
        return [each for each in drill.processes() if each.cmdline()[-1:] == ["worker"]]

    runtime = wait_for(runtimes, "the runtime's process", 200)[0]
    assert Path(f"/proc/{runtime.pid}/oom_score_adj").read_text() == "1000\n"
    runtime.kill()
    with pytest.raises(JobError, match="killed by SIGKILL, most often for lack of memory"):
        running.result(120)


def test_a_killed_supervisor_leaves_its_log_and_no_daemon(drill, run_step, background):
    running = background(run_step, drill.hold().step(text="on", children=True), drill)
    log = drill.board.work_dir / "jobs" / drill.await_start() / "log"
    wait_for(lambda: "drilling on" in log.read_text(), "the job's log")
    next(each for each in drill.processes() if "supervise" in each.cmdline()).kill()
    with pytest.raises(DeviceOfflineError, match=r"(?s)process was killed\. The log ends:.*drilling on"):
        running.result(120)
    wait_for(lambda: drill.lock_is_free() and not drill.board.processes(), "the daemon to end")


@pytest.mark.parametrize("during", ["upload", "run"])
def test_a_full_disk_is_named_and_leaves_the_device_usable(during, make_drill, run_step):
    drill = make_drill(before=SMALL_DISK)
    options = {"files": [drill.payload(3 << 20)[0]]} if during == "upload" else {"output_bytes": 3 << 20}
    with pytest.raises(JobError, match="the device's disk is full") as caught:
        run_step(drill.step(**options), drill, journal=retrying_journal())
    assert "cache_gb" in caught.value.remedy
    assert drill.board.jobs() == list(drill.board.work_dir.glob("files/*/*")) == []
    assert run_step(drill.step(), drill).output_whole


def test_a_disk_with_no_room_for_the_agent_is_named(make_drill, run_step):
    drill = make_drill(before="ulimit -f 0")
    with pytest.raises(JobError, match=f"cannot write to {drill.board.work_dir}"):
        run_step(drill.step(), drill)


def test_an_unwritable_store_is_named_and_its_records_stay_whole(board, run_step, store, cnn, tmp_path):
    earlier = run_step(InvokeStep.of(model=cnn), board)
    root = tmp_path / "store"
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    for number in range(256):  # unlike a permission, a file in a folder's place stops root too
        (root / "files" / f"{number:02x}").touch()
    with pytest.raises(StoreError, match=f"cannot write to the store {root}"):
        run_step(InvokeStep.of(model=models.cnn(tmp_path / "other.onnx", seed=1)), board)
    assert {path: path.read_bytes() for path in before} == before
    assert (store.find(earlier.id), board.jobs()) == (earlier, [])
