"""The device's cache of files, and its one lock."""

import asyncio
import os
import shutil
import time
from types import SimpleNamespace

from airflow_edge_provider.agent.job import cache
from airflow_edge_provider.devices.address import open_device
from tests.support.drill import retrying_journal
from tests.support.sshd import Sshd, wait_for

MB = 10**6


def cached(drill):
    return sorted(path.name for path in drill.board.work_dir.glob("files/*/*"))


def test_a_file_goes_up_once_and_again_when_it_is_corrupted(make_drill, relay, run_step):
    drill = make_drill(port=relay.port)
    path, sha256 = drill.payload(2 * MB)

    def megabytes_sent():
        before = relay.bytes["up"]
        result = run_step(drill.step(files=[path]), drill)
        assert result.hashes == [sha256]
        return (relay.bytes["up"] - before) // MB, "is damaged and will be sent again" in result.log

    assert [megabytes_sent(), megabytes_sent()] == [(2, False), (0, False)]
    copy = drill.board.work_dir / "files" / sha256 / path.name
    stat = copy.stat()
    with copy.open("r+b") as stream:
        stream.write(b"rot")
    os.utime(copy, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert megabytes_sent() == (2, True)


def test_the_cache_stays_under_cache_gb_and_drops_what_was_used_longest_ago(make_drill, run_step):
    drill = make_drill(cache_gb=0.0025)
    for name in "abac":
        run_step(drill.step(files=[drill.payload(MB, name)[0]]), drill)
    assert cached(drill) == ["a", "c"]
    path, sha256 = drill.payload(3 * MB, "larger than the cache")
    assert run_step(drill.step(files=[path]), drill).hashes == [sha256]
    assert cached(drill) == []


def test_the_cache_gives_way_on_a_disk_smaller_than_cache_gb(tmp_path, monkeypatch):
    for age, name in enumerate(["new", "old", "needed"]):
        (tmp_path / "files" / name).mkdir(parents=True)
        (tmp_path / "files" / name / "file").write_bytes(bytes(MB))
        os.utime(tmp_path / "files" / name, (0, 1000 - age))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=cache.HEADROOM_BYTES + MB))
    sizes = {"needed": MB, "coming": 1.5 * MB}
    job = {"files": [{"sha256": name, "parts": [{"size_bytes": size}]} for name, size in sizes.items()]}
    cache.evict(tmp_path, 1e10, job, spare=True)
    assert sorted(os.listdir(tmp_path / "files")) == ["needed", "new"]


def test_jobs_and_agents_that_nobody_came_back_for_are_swept(drill, run_step):
    run_step(drill.step(), drill)
    left = [drill.board.work_dir / name for name in ("jobs/job-old", "agent/old", "jobs/job-recent")]
    for path, days in zip(left, (8, 8, 6), strict=True):
        path.mkdir()
        os.utime(path, (0, time.time() - days * 86400))
    run_step(drill.step(), drill)
    assert [path.exists() for path in left] == [False, False, True]


def test_an_upload_waits_for_the_measurement_under_way(drill, leave_job, run_step, background):
    leave_job(drill.hold().step(), drill)
    drill.await_start()
    path, sha256 = drill.payload(MB)
    second = background(run_step, drill.step(files=[path]), drill)

    def is_waiting():
        return any("waiting for" in log.read_text() for log in drill.board.work_dir.glob("jobs/*/log"))

    wait_for(is_waiting, "the second job")
    assert cached(drill) == []
    drill.release()
    assert second.result(120).hashes == [sha256]
    drill.assert_no_overlap()


def test_a_job_whose_files_do_not_come_lets_others_by_and_then_goes_on(
    drill, leave_job, run_step, monkeypatch
):
    monkeypatch.setattr("airflow_edge_provider.devices.agent.LEASE_S", 1)
    journal = retrying_journal()
    leave_job(drill.hold().step(), drill)
    drill.await_start()
    path, sha256 = drill.payload(100)
    absent = leave_job(drill.step(files=[path]), drill, journal)
    drill.release()
    wait_for((drill.board.work_dir / "jobs" / absent / "state.json").exists, "its turn")
    run_step(drill.step(), drill)
    assert run_step(drill.step(files=[path]), drill, journal=journal).hashes == [sha256]
    assert drill.starts()[2:] == [absent]


def test_a_worker_that_is_always_later_than_the_lease_still_gets_its_turn(drill, run_step, monkeypatch):
    monkeypatch.setattr("airflow_edge_provider.devices.agent.LEASE_S", 0.1)
    device, (path, sha256) = open_device(drill.url), drill.payload(100)
    send = device.send

    async def send_late(*arguments):
        await asyncio.sleep(0.3)
        await send(*arguments)

    device.send = send_late
    assert run_step(drill.step(files=[path]), device, lock_timeout_s=60).hashes == [sha256]


def test_thirty_steps_at_once_pass_a_low_max_startups_one_by_one(make_drill, run_step, background, tmp_path):
    with Sshd(tmp_path / "sshd", "MaxStartups 2") as server:
        drill = make_drill(server, conn_timeout=120, reconnect_s=300)
        path, sha256 = drill.payload(1000)
        steps = [background(run_step, drill.step(files=[path], seconds=0.02), drill) for _ in range(30)]
        assert [step.result(400).hashes for step in steps] == [[sha256]] * 30
        assert "MaxStartups" in server.log.read_text()
    assert len(drill.starts()) == 30
    drill.assert_no_overlap()
