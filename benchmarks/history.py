"""How the pages and ``edgebench log`` fare as history grows: seconds on a folder, and object-store requests.

    python -m benchmarks.history [--nights 365] [--cells 200]

The records are made up, in the shape that a fleet writes. Pages are timed through their routes, without
Airflow's login. For the requests, the same folder is opened as an object store that counts its calls.
"""

import argparse
import logging
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from unittest import mock

from fastapi.testclient import TestClient

from airflow_edge_provider.cli.records import log
from airflow_edge_provider.plugin.routes import create_app
from airflow_edge_provider.report.links import ServerLinks
from airflow_edge_provider.report.reader import Reader
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.history import index_night
from tests.support import nights as made_up
from tests.support.counting_store import counting

REPEATS = 3


def fill(folder, night_count, cell_count):
    """Returns the last night, and how long it takes to index the whole store from nothing."""
    store = Store(str(folder))
    fleet = made_up.Nights(store)
    cells = made_up.keys(math.ceil(cell_count / 10), 5)[:cell_count]
    with mock.patch("os.fsync", lambda descriptor: None):
        for days_ago in range(night_count - 1, 0, -1):
            fleet.add(cells, days_ago=days_ago, detailed=False)
        night = fleet.add(cells, dict.fromkeys(cells[:4], "slower"))
    started = time.perf_counter()
    records = sum(1 for _ in store.rows())
    rebuild_s = time.perf_counter() - started
    index_night(store, night)
    return night, records, rebuild_s


def seconds(action):
    """The medians on the clock and of CPU time. They differ on a busy machine."""
    wall, cpu = [], []
    for _ in range(REPEATS):
        started, used = time.perf_counter(), sum(os.times()[:4])
        action()
        wall.append(time.perf_counter() - started)
        cpu.append(sum(os.times()[:4]) - used)
    return statistics.median(wall), statistics.median(cpu)


def get(location, address, expected):
    client = TestClient(create_app(lambda: Reader(Store(location), lambda dag_id: True)))
    assert expected in client.get(address).raise_for_status().text


def log_command(location, *options):
    command = [
        sys.executable,
        "-m",
        "airflow_edge_provider",
        "log",
        "--store",
        location,
        "--project",
        "default",
    ]
    subprocess.run([*command, *options], check=True, capture_output=True)


def log_here(location, **options):
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        log(store=location, project="default", **options)


def measure(folder, night):
    pages = {
        "night page": ("/", "Needs attention"),
        "cell page": (ServerLinks("").cell(night.id, night.cells[0]), "Slowest layers against the baseline"),
        "runs page": ("/runs", "Older records"),
    }
    actions = {
        name: [partial(get, address=address, expected=text)] * 2 for name, (address, text) in pages.items()
    }
    actions["edgebench log"] = [log_command, log_here]
    actions["log, no match"] = [
        lambda at: log_command(at, "--model", "none"),
        partial(log_here, model="none"),
    ]
    results = {}
    for name, (timed, counted) in actions.items():
        with counting(folder) as (url, calls):
            counted(url)
        results[name] = (*seconds(partial(timed, str(folder))), calls)
    return results


def main():
    logging.disable(logging.INFO)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--cells", type=int, default=200)
    options = parser.parse_args()
    sizes = [
        (7, options.cells),
        (options.nights, max(options.cells // 10, 4)),
        (options.nights, options.cells),
    ]
    week = None
    for night_count, cell_count in sizes:
        with tempfile.TemporaryDirectory(prefix="edgebench-history-") as folder:
            night, records, rebuild_s = fill(Path(folder), night_count, cell_count)
            print(f"\n{night_count} nights of {cell_count} cells: {records} records", end="")
            print(f"; indexing them all from nothing takes {rebuild_s:.1f} s")
            results = measure(Path(folder), night)
        week = week or results
        for name, (taken_s, cpu_s, calls) in results.items():
            kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(calls.items()))
            timing = f"{taken_s:5.2f} s ({cpu_s:.2f} s of CPU), {taken_s / week[name][0]:4.1f}x a week's"
            print(f"  {name:14} {timing}  {calls.total():4} requests ({kinds})", flush=True)


if __name__ == "__main__":
    main()
