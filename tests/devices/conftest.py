import threading
from concurrent.futures import Future

import pytest

from tests.support.drill import Drill
from tests.support.relay import Relay


@pytest.fixture
def make_drill(sshd, tmp_path):
    made = []

    def make(server=sshd, name=None, **options):
        made.append(Drill(server, tmp_path / (name or f"drill{len(made)}"), **options))
        return made[-1]

    yield make
    for drill in made:
        drill.release()
        drill.kill()


@pytest.fixture
def drill(make_drill):
    return make_drill()


@pytest.fixture
def relay(sshd):
    with Relay(sshd.port) as relay:
        yield relay


@pytest.fixture
def background():
    """``background(function, ...)``: its future. A failed test does not wait for it."""

    def start(function, *arguments, **options):
        future = Future()

        def run():
            try:
                future.set_result(function(*arguments, **options))
            except Exception as error:  # noqa: BLE001 - the future raises it again
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    return start


@pytest.fixture
def board(sshd, tmp_path):
    """One that has never been used, unlike that of other tests."""
    return sshd.device(tmp_path / "board")
