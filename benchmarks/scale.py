"""What a cell costs as a fleet grows: nights on a real scheduler and triggerer, with four worker slots.

Every device is a work folder behind one loopback sshd, and runs a tiny model for the first time. So the
figures are those of Airflow and the provider, and of the devices' Python starts, all on this machine.
"""

import argparse
import tempfile
import threading
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import yaml

from airflow_edge_provider.night.cells import CellsStep
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.store import Store
from tests.support import models
from tests.support.cells import QUICK, artifact_of, run_step
from tests.support.cluster import Cluster
from tests.support.counting_store import counting
from tests.support.sshd import Sshd


def memory_mb(pid):
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return sum(each.memory_full_info().pss for each in processes) / 2**20


def night(cluster, dag_id):
    """Its seconds, the triggerer's peak memory, and how many tasks needed a retry."""
    peaks, done = [], threading.Event()

    def watch():
        while not done.wait(2):
            with suppress(psutil.Error):
                peaks.append(memory_mb(cluster.services["triggerer"].process.pid))

    threading.Thread(target=watch, daemon=True).start()
    started = time.monotonic()
    run = cluster.finish(cluster.trigger(dag_id), seconds=3600).assert_green()
    done.set()
    assert all(each["status"] == "ok" for each in run.xcom("report")["cells"])
    seconds = time.monotonic() - started
    retried = cluster.query("select 1 from task_instance where dag_id = ? and try_number > 1", dag_id)
    return seconds, max(peaks), len(retried)


def count_requests(folder, sshd):
    """Of a second night's tasks, on an object store. A deferred task also opens the store when it resumes."""
    with counting(folder / "counted") as (url, calls):
        model = artifact_of(Store(url), models.cnn(folder / "net.onnx"))
        spec = {"model": "net", "device": "board", "variant": "fp32", "options": QUICK}
        for _ in range(2):
            calls.clear()
            cells = run_step(
                CellsStep.of(cells=[spec], models=[model]), Store(url), sshd.device(folder / "one").url
            )
            line = f"A cell's task makes {calls.total()} store requests: {dict(calls)}"
            run_step(NightStep.of(cells=cells.cells), Store(url))
    print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[10, 30, 100])
    sizes = parser.parse_args().sizes
    with tempfile.TemporaryDirectory() as name, Sshd(Path(name, "sshd")) as sshd:
        folder = Path(name)
        count_requests(folder, sshd)
        cluster = Cluster(folder / "airflow", folder / "store", slots=4)
        for size in [1, *sizes]:
            boards = [f"board_{size}_{index}" for index in range(size)]
            for board in boards:
                cluster.env |= sshd.device(folder / board).connection(board)
            fleet = {
                "project": f"fleet{size}",
                "defaults": QUICK,
                "models": {"net": {"source": str(models.cnn(folder / "net.onnx"))}},
                "devices": {board: {"device": board, "variants": ["fp32"]} for board in boards},
            }
            (cluster.dags / f"{size}.yaml").write_text(yaml.safe_dump(fleet))
            source = f"from airflow_edge_provider.fleet import fleet_dag\ndag = fleet_dag('{size}.yaml')"
            cluster.add_dag(source, f"fleet{size}.py")
        with cluster:
            night(cluster, "edgebench_fleet1")  # warms every component up
            print("| Devices | Night | Triggerer's peak memory | Retries |\n|---|---|---|---|")
            seconds = {}
            for size in sizes:
                seconds[size], peak_mb, retries = night(cluster, f"edgebench_fleet{size}")
                print(f"| {size} | {seconds[size]:.0f} s | {peak_mb:.0f} MB | {retries} |", flush=True)
    costs = [(seconds[more] - seconds[less]) / (more - less) for less, more in pairwise(sizes)]
    for (less, more), cost in zip(pairwise(sizes), costs, strict=True):
        print(f"{less} to {more} devices: {cost:.2f} s an added cell, {cost / costs[0]:.2f} times the first")


if __name__ == "__main__":
    main()
