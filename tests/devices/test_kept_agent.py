"""A device keeps the agent by its hash."""

import asyncio
import shutil
import zlib

import pytest

from airflow_edge_provider.devices import channel
from airflow_edge_provider.devices.address import open_device

AGENT_BYTES = len(zlib.compress(channel.agent_archive()[1]))


async def ask_after_a_job(url):
    device = open_device(url)
    try:
        assert (await device.poll("job-none")).state == "gone"
    finally:
        await device.close()


@pytest.fixture
def board(sshd, relay, tmp_path):
    return sshd.device(tmp_path / "board", port=relay.port)


@pytest.fixture
def agents_sent(board, relay):
    """Logs in once, and tells how many times the agent went up."""

    def log_in():
        sent, logins = relay.bytes["up"], relay.connections
        asyncio.run(ask_after_a_job(board.url))
        assert relay.connections == logins + 1
        return (relay.bytes["up"] - sent) // AGENT_BYTES

    return log_in


def modules(board):
    (package,) = board.work_dir.glob("agent/*/edgebench_agent")
    files = [path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(package).as_posix(): path.read_text() for path in files}


def test_the_agent_goes_up_once_and_again_when_the_work_folder_is_emptied(board, agents_sent):
    assert [agents_sent(), agents_sent()] == [1, 0]
    shutil.rmtree(board.work_dir)
    assert agents_sent() == 1


def test_a_damaged_agent_is_repaired(board, agents_sent):
    agents_sent()
    (home,) = board.work_dir.glob("agent/*")
    (home / "edgebench_agent/job/server.py").write_text("(")
    (home / "edgebench_agent/job/cache.py").unlink()
    assert (agents_sent(), modules(board)) == (0, channel.agent_sources())
    whole = (home / "archive.json").read_bytes()
    for damaged in (whole[:1000], whole.replace(b"import", b"impart")):
        (home / "archive.json").write_bytes(damaged)
        assert (agents_sent(), modules(board)) == (1, channel.agent_sources())


def test_two_versions_lie_side_by_side(agents_sent, monkeypatch):
    bootstrap, archive = channel.agent_archive()
    agents_sent()
    with monkeypatch.context() as patch:
        patch.setattr(channel, "agent_archive", lambda: (bootstrap, archive + b" "))
        assert agents_sent() == 1
    assert agents_sent() == 0


def test_an_agent_that_was_cut_off_is_sent_again(board, relay):
    relay.cut_after("up", AGENT_BYTES // 2)
    asyncio.run(ask_after_a_job(board.url))
    assert (relay.cuts, modules(board)) == (1, channel.agent_sources())


def test_first_logins_at_once_leave_one_whole_agent(board, agents_sent):
    async def together():
        await asyncio.gather(*(ask_after_a_job(board.url) for _ in range(4)))

    asyncio.run(together())
    assert (modules(board), agents_sent()) == (channel.agent_sources(), 0)
