"""What a night costs through ``edgebench run``: the first, an unchanged one, and one with a changed model.

    python -m benchmarks.nights PHOTOS [--validation 250] [--turns 3]

Pretrained MobileNetV2 and ResNet-18 run as FP32 and INT8 on one SSH device. PHOTOS is as in classifiers.py.
"""

import argparse
import json
import os
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from airflow_edge_provider.agent.measure.hardware import physical_cores
from airflow_edge_provider.records import Artifact
from airflow_edge_provider.store import Store
from benchmarks.classifiers import MODELS, by_hand, photo_paths
from benchmarks.models import cached, other_weights
from tests.support.sshd import Sshd

NAMES, CALIBRATION, POLL_S = ("MobileNetV2", "ResNet-18"), 125, 0.05


class Cost(NamedTuple):
    whole_s: float
    first_task_s: float  # until it is done
    locked_s: float  # under the device's lock


def write_photos(photos, folder, count):
    """A folder for each class. Past the photos that there are, they come again with their edges cut."""
    paths = photo_paths(photos)
    (folder / "classes.txt").write_text("".join(f"{path.stem}\n" for path in paths))
    shuffled = np.random.default_rng(1).permutation(paths)
    (folder / "calibration").mkdir()
    for path in shuffled[:CALIBRATION]:
        shutil.copy(path, folder / "calibration")
    for number in range(count):
        again, index = divmod(number, len(paths) - CALIBRATION)
        path, cut = shuffled[CALIBRATION + index], 4 * again
        (folder / "validation" / path.stem).mkdir(parents=True, exist_ok=True)
        with Image.open(path) as photo:
            inner = photo.convert("RGB").crop((cut, cut, photo.width - cut, photo.height - cut))
        inner.save(folder / "validation" / path.stem / f"{again}.jpg", quality=90)


class Fleet:
    def __init__(self, folder, data, sshd):
        folder.mkdir()
        self.folder, self.data, self.board = folder, data, sshd.device(folder / "board")
        self.environment = {**os.environ, "EDGEBENCH_WORK_DIR": str(folder / "work"), "TMPDIR": str(folder)}
        self.sources = {name: folder / f"{name}.onnx" for name in NAMES}
        for name, path in self.sources.items():
            shutil.copy(
                cached(f"{MODELS[name]}.onnx", partial(by_hand, "timm_export.py", MODELS[name])), path
            )
        inputs = {use: str(data / use) for use in ("calibration", "validation")}
        inputs |= {"classes": str(data / "classes.txt"), "preprocess": "imagenet"}
        models = {name: {"source": str(path), **inputs} for name, path in self.sources.items()}
        devices = {"board": {"device": self.board.url, "variants": ["fp32", "int8"]}}
        (folder / "fleet.yaml").write_text(json.dumps({"models": models, "devices": devices}))

    def change_a_model(self, name="ResNet-18"):
        other_weights(self.sources[name], self.sources[name], seed=0, share=0.001)

    def night(self):
        command = [sys.executable, "-m", "airflow_edge_provider", "run", "fleet.yaml", "--store", "store"]
        started = last = time.monotonic()
        first_task_s = locked_s = 0
        with (
            open(self.folder / "night.json", "w") as output,
            open(self.folder / "log", "w") as log,
            subprocess.Popen(
                [*command, "--json"], cwd=self.folder, env=self.environment, stdout=output, stderr=log
            ) as process,
        ):
            while process.poll() is None:
                time.sleep(POLL_S)
                now = time.monotonic()
                locked_s, last = locked_s + (now - last) * self._is_locked(), now
                first_task_s = first_task_s or (now - started) * self._has_a_finished_task()
        if process.returncode:
            print(f"The night failed:\n{(self.folder / 'log').read_text()[-2000:]}", file=sys.stderr)
        self.record = json.loads((self.folder / "night.json").read_text())
        return Cost(last - started, first_task_s, locked_s)

    def _is_locked(self):
        lock = self.board.work_dir / "lock"
        return lock.exists() and f":{lock.stat().st_ino} " in Path("/proc/locks").read_text()

    def _has_a_finished_task(self):
        for path in self.folder.glob("*/files/airflow.db"):
            with (
                suppress(sqlite3.Error),
                closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db,
            ):
                return bool(db.execute("select 1 from task_instance where state = 'success'").fetchone())
        return False

    def bare_script_s(self):
        """It gets the last night's files, and runs where the photos are: nothing is built or sent."""
        store = Store(str(self.folder / "store"))
        files = [store.get(cell["artifact_id"], Artifact).uri for cell in self.record["cells"]]
        script = Path(__file__).with_name("by_hand") / "night.py"
        arguments = [self.data / "validation", self.data / "classes.txt", str(physical_cores()), *files]
        started = time.monotonic()
        subprocess.run([sys.executable, script, *arguments], check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - started


def show(title, fleet):
    cost = fleet.night()
    print(
        "| {} | {} | {:.1f} s | {:.1f} s | {:.1f} s |".format(title, fleet.record["status"], *cost),
        flush=True,
    )
    return cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--validation", type=int, default=250, help="the number of photos")
    parser.add_argument("--turns", type=int, default=3, help="of an unchanged night and the bare script")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Sshd(Path(name, "sshd")) as sshd:
        folder = Path(name)
        write_photos(arguments.photos, folder, arguments.validation)
        fleet = Fleet(folder / "fleet", folder, sshd)
        print("| Night | Status | Whole | Its first task | Under the lock |\n|---|---|---|---|---|")
        first = show("First", fleet)
        turns = [(show("Unchanged", fleet), fleet.bare_script_s()) for _ in range(arguments.turns)]
        fleet.change_a_model()
        show("ResNet-18 changed", fleet)
    unchanged = Cost(*map(statistics.median, zip(*(cost for cost, _ in turns), strict=True)))
    bare_s = statistics.median(seconds for _, seconds in turns)
    print(f"Unchanged over first: {unchanged.whole_s / first.whole_s:.2f} (target 0.33)")
    print(
        f"The same, under the lock: {unchanged.locked_s / first.locked_s:.2f} (target 0.10 at 2,500 photos)"
    )
    print(f"Unchanged over the bare script's {bare_s:.1f} s: {unchanged.whole_s / bare_s:.2f} (target 0.50)")


if __name__ == "__main__":
    main()
