"""One cluster and its devices, for scenarios that run side by side."""

import json
import secrets
from contextlib import ExitStack

import pytest

from airflow_edge_provider.agent.job.jobdir import modified
from tests.support.drill import Drill
from tests.support.sshd import wait_for

# Scenarios queue for the same workers, so any one wait can last as long as all of them do.
PATIENCE_S = 900
MARKS = [pytest.mark.system, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(2 * PATIENCE_S)]
TASK = "task"
SLOTS = 4  # on each of the two workers that take the default queue


def scenario(function):
    """Make a test of ``function(lab)``. All that are selected start together, on threads of their own."""

    def test(outcomes):
        outcomes[function].result()

    test.scenario = function
    return test


class Lab(ExitStack):
    def __init__(self, folder, cluster, sshd, s3):
        super().__init__()
        self.folder, self.cluster, self.sshd, self.s3 = folder, cluster, sshd, s3
        self.closing = False

    def new_folder(self):
        path = self.folder / f"d{secrets.token_hex(4)}"
        path.mkdir()
        return path

    def connect(self, conn_id, board, **extras):
        """Put the board in Airflow's database, as a user would."""
        login = {"host": "127.0.0.1", "port": board.port, "login": board.user, "password": board.password}
        extra = json.dumps(board.extras | extras)
        self.cluster.api("POST", "connections", connection_id=conn_id, conn_type="ssh", extra=extra, **login)

    def drill(self, server=None, **extras):
        """A device whose connection has its folder's name. Its jobs run until it is released."""
        drill = Drill(server or self.sshd, self.new_folder(), conn_timeout=60, **extras).hold()
        self.callback(drill.kill)
        self.connect(drill.folder.name, drill.board)
        return drill

    def start(self, dag_id, drill, **options):
        options["control"] = str(drill.folder)
        return self.cluster.trigger(dag_id, device=drill.folder.name, options=options)

    def until(self, condition, what):
        def check():
            assert not self.closing, "the tests were interrupted"
            return condition()

        return wait_for(check, what, PATIENCE_S, every=0.5)

    def until_started(self, drill, count=1):
        return self.until(lambda: drill.starts()[count - 1 :], "a job to start")[0]

    def until_watched(self, run, drill, job):
        """Until the task is deferred and the triggerer asks after its job."""
        self.until(lambda: run.states.get(TASK) == "deferred", f"{run.dag_id} to defer")
        polled = drill.board.work_dir / "jobs" / job / "polled"
        seen = modified(polled)
        self.until(lambda: modified(polled) != seen, "the triggerer to poll")

    def running(self, dag_id, drill, **options):
        """A run whose job has started and is being waited for, and that job."""
        run = self.start(dag_id, drill, **options)
        job = self.until_started(drill)
        if dag_id in ("deferred", "once"):
            self.until_watched(run, drill, job)
        return run, job

    def finish(self, run):
        self.until(lambda: run.state in ("success", "failed"), f"the end of {run.dag_id}")
        return self.cluster.finish(run)
