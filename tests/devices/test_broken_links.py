"""A connection that breaks, a device that reboots, and one that is not there."""

import asyncio

import numpy as np
import onnxruntime
import pytest

from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.errors import DeviceOfflineError, StoreError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from tests.support import models
from tests.support.drill import retrying_journal
from tests.support.sshd import Sshd, free_port, wait_for

MB = 1 << 20


def test_an_upload_that_is_cut_resumes(make_drill, relay, run_step):
    drill = make_drill(port=relay.port)
    path, sha256 = drill.payload(24 * MB)
    relay.cut_after("up", 6 * MB, 12 * MB, 18 * MB)
    assert run_step(drill.step(files=[path]), drill).hashes == [sha256]
    assert (relay.cuts, len(drill.starts())) == (3, 1)
    assert relay.bytes["up"] < 48 * MB  # starting over each time would take 60
    assert [each.name for each in drill.board.work_dir.glob("files/*/*")] == [path.name]


def test_a_cut_during_the_run_loses_neither_the_job_nor_its_log(
    make_drill, relay, run_step, background, caplog
):
    caplog.set_level("INFO")
    drill = make_drill(port=relay.port).hold()
    running = background(run_step, drill.step(text="once"), drill)
    drill.await_start()
    relay.cut()
    wait_for(lambda: relay.connections > 1, "a new connection")
    drill.release()
    assert running.result(120).text == "once"
    assert (len(drill.starts()), caplog.text.count("drilling once")) == (1, 1)


def test_a_download_that_is_cut_resumes(make_drill, relay, run_step):
    drill = make_drill(port=relay.port)
    relay.cut_after("down", 6 * MB, 12 * MB, 18 * MB)
    assert run_step(drill.step(output_bytes=24 * MB), drill).output_whole
    assert (relay.cuts, len(drill.starts()), drill.board.jobs()) == (3, 1, [])
    assert relay.bytes["down"] < 48 * MB


def test_a_cut_at_any_point_of_the_conversation_runs_the_job_once(make_drill, relay, run_step):
    def run(**cut):
        drill, before = make_drill(port=relay.port), dict(relay.bytes)
        path, sha256 = drill.payload(500)
        for direction, size in cut.items():
            relay.cut_after(direction, size)
        assert run_step(drill.step(files=[path]), drill).hashes == [sha256]
        assert (len(drill.starts()), drill.board.jobs()) == (1, [])
        return relay.bytes["down"] - before["down"]

    total = min(run() for _ in range(3))  # a run on a busy machine has more polls
    for size in (20, *range(total - 1600, total - 200, 200)):  # the banner, then each of the replies
        run(down=size)
    assert relay.cuts >= 6


def test_a_real_model_gives_the_same_outputs_over_a_bad_link(sshd, relay, run_step, tmp_path, images):
    model = models.cnn(tmp_path / "wide.onnx", channels=256, external=True)
    relay.cut_after("up", MB, 2 * MB)
    relay.delay_s = 0.005
    record = run_step(InvokeStep.of(model=model, inputs=images), sshd.device(tmp_path / "b", port=relay.port))
    expected = onnxruntime.InferenceSession(model).run(None, dict(np.load(images)))[0]
    np.testing.assert_allclose(np.load(record.uri)["logits"], expected, rtol=1e-4, atol=1e-5)
    assert relay.cuts == 2


@pytest.mark.parametrize("size_bytes", [1000, 5000, 9000], ids=["short", "whole", "long"])
def test_a_partial_file_is_never_trusted(size_bytes, drill, run_step):
    path, sha256 = drill.payload(5000)
    partial = drill.board.work_dir / "files" / sha256 / f".{sha256}.partial"
    partial.parent.mkdir(parents=True)
    partial.write_bytes(bytes(size_bytes))
    assert run_step(drill.step(files=[path]), drill).hashes == [sha256]


@pytest.mark.parametrize("size_bytes", [10, 5000, 9000], ids=["shorter", "same size", "longer"])
def test_a_damaged_file_in_the_store_is_named_and_frees_the_lock(
    size_bytes, drill, leave_job, run_step, store
):
    leave_job(drill.hold().step(), drill)
    drill.await_start()
    step, journal = drill.step(files=[drill.payload(5000)[0]]), retrying_journal()
    leave_job(step, drill, journal)
    stored = store.files.uri(journal.load().job.files[0])
    with open(stored, "wb") as stream:
        stream.write(bytes(size_bytes))
    drill.release()
    with pytest.raises(StoreError, match=stored):
        run_step(step, drill, journal=journal)
    drill.await_quiet()


def test_a_reboot_is_noticed_and_the_retry_starts_afresh(make_drill, run_step, background, tmp_path):
    with Sshd(tmp_path / "sshd") as server:
        drill, journal = make_drill(server).hold(), retrying_journal()
        running = background(run_step, drill.step(), drill, journal=journal)
        first = drill.await_start()
        server.stop()
        drill.kill()
        server.start()
        with pytest.raises(DeviceOfflineError, match=f"lost job {first}: it rebooted"):
            running.result(120)
        drill.release()
        journal.attempt = 2
        run_step(drill.step(), drill, journal=journal)
    assert (len(set(drill.starts())), drill.board.jobs()) == (2, [])


@pytest.mark.parametrize("rebooted", [False, True])
def test_after_a_long_outage_the_retry_takes_over_a_job_that_survived(
    rebooted, make_drill, run_step, background, tmp_path
):
    with Sshd(tmp_path / "sshd") as server:
        drill, journal = make_drill(server, reconnect_s=0.5).hold(), retrying_journal()
        running = background(run_step, drill.step(), drill, journal=journal)
        drill.await_start()
        server.stop(spare_jobs=True)
        with pytest.raises(DeviceOfflineError, match="cannot reach"):
            running.result(120)
        if rebooted:
            drill.kill()
        server.start()
        drill.release()
        journal.attempt = 2
        run_step(drill.step(), drill, journal=journal)
    assert len(drill.starts()) == 1 + rebooted


def test_a_result_that_a_power_loss_emptied_is_made_again(drill, leave_job, run_step):
    journal = retrying_journal()
    job = leave_job(drill.hold().step(), drill, journal)
    drill.await_start()
    drill.kill()
    (drill.board.work_dir / "jobs" / job / "result.json").touch()
    drill.release()
    journal.attempt = 2
    assert run_step(drill.step(), drill, journal=journal).output_whole
    assert len(drill.starts()) == 2


def test_a_device_that_is_off_is_offline_and_leaves_the_store_alone(make_drill, run_step, tmp_path):
    drill = make_drill(port=free_port())
    with pytest.raises(DeviceOfflineError, match="cannot reach") as caught:
        run_step(drill.step(), drill)
    assert caught.value.retry and not (tmp_path / "store").exists()


def test_callers_of_a_silent_device_share_each_try(make_drill, relay):
    relay.silent = True
    device = open_device(make_drill(port=relay.port, conn_timeout=0.5, reconnect_s=0).url)

    async def poll_all():
        return await asyncio.gather(*(device.poll(f"job-{n}") for n in range(20)), return_exceptions=True)

    assert {type(each) for each in asyncio.run(poll_all())} == {DeviceOfflineError}
    assert relay.connections <= 1
