"""Whole data sets over SSH, on a device with 1 GB of disk: memory, disk, store and time against their size.

The models are tiny, but their inputs and outputs have the sizes of an ImageNet classifier's and of YOLOv8's.
The device is a work folder behind a loopback sshd. Its disk is a tmpfs, so this needs root.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from onnx.helper import make_node as node
from PIL import Image

from tests.support import models
from tests.support.sshd import Sshd

CLASSES = 1000
COLOURS = np.random.default_rng(0).uniform(20, 235, (CLASSES, 3))
BOX = [16, 16, 32, 32]  # of the object in every photo of 64 by 64 pixels


def add_photo(path, number):
    pixels = COLOURS[number % CLASSES] + np.random.default_rng(number).integers(-20, 21, (64, 64, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path, quality=95)


def classifier(folder, count):
    """The arguments that check a nearest-colour classifier against itself and the labels."""
    for number in range(count):
        add_photo(folder / f"photos/{number % CLASSES:04}/{number}.jpg", number)
    centres = np.float32((COLOURS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    nodes = [
        node("GlobalAveragePool", ["x"], ["pooled"]),
        node("Flatten", ["pooled"], ["mean"]),
        node("Gemm", ["mean", "w", "b"], ["logits"]),
    ]
    ends = [models.tensor("x", ["N", 3, 224, 224])], [models.tensor("logits", ["N", CLASSES])]
    model = models.save(folder / "net.onnx", nodes, *ends, {"w": 2 * centres.T, "b": -(centres**2).sum(1)})
    return [model, "--reference", model, "--inputs", folder / "photos", "--preprocess", "imagenet"]


def detector(folder, count):
    """The arguments that score 8,400 anchors of 80 classes on COCO labels. One anchor holds the object."""
    for number in range(count):
        add_photo(folder / f"photos/{number}.jpg", number)
    labels = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in range(count)],
        "annotations": [{"id": n, "image_id": n, "category_id": 0, "bbox": BOX} for n in range(count)],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(80)],
    }
    (folder / "coco.json").write_text(json.dumps(labels))
    rng = np.random.default_rng(0)
    anchors = np.vstack(
        [rng.uniform(0, 640, (2, 8400)), rng.uniform(8, 64, (2, 8400)), rng.uniform(0, 1e-4, (80, 8400))]
    )
    anchors[:5, 0] = 320, 320, 320, 320, 0.9
    nodes = [
        node("ReduceMean", ["x"], ["mean"], keepdims=0),
        node("Mul", ["mean", "little"], ["shift"]),
        node("Add", ["anchors", "shift"], ["out"]),
    ]
    ends = [models.tensor("x", [1, 3, 640, 640])], [models.tensor("out", [1, 84, 8400])]
    weights = {"anchors": np.float32(anchors[None]), "little": np.array(1e-5, np.float32)}
    model = models.save(folder / "net.onnx", nodes, *ends, weights)
    return [model, "--inputs", folder / "photos", "--labels", folder / "coco.json", "--preprocess", "yolo"]


@contextmanager
def device_disk(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1000000000", "none", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def device_memory(disk):
    """Of the job's processes, whose command lines name its work folder."""
    total = 0
    for process in psutil.process_iter(["cmdline"]):
        if any(word.startswith(str(disk)) for word in process.info["cmdline"] or ()):
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def invoke(folder, arguments, board, disk):
    """The record, the log, and the run's figures: megabytes, and seconds."""
    command = [sys.executable, "-m", "airflow_edge_provider", "invoke", *map(str, arguments), "--json"]
    command += ["--device", board.url, "--store", str(folder / "store"), "--threads", "1"]
    started, memory, used = time.monotonic(), 0, 0
    with open(folder / "record", "w") as record, open(folder / "log", "w") as log:
        own_lock = {"EDGEBENCH_WORK_DIR": str(folder / "worker")}
        process = subprocess.Popen(command, stdout=record, stderr=log, env=os.environ | own_lock)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        memory, used = max(memory, device_memory(disk)), max(used, shutil.disk_usage(disk).used)
        time.sleep(0.5)
    _, status, usage = ended
    log = (folder / "log").read_text()
    assert status == 0, log[-2000:]
    stored = sum(path.stat().st_size for path in (folder / "store").rglob("*") if path.is_file())
    sizes = [f"{size / 1e6:,.0f} MB" for size in (usage.ru_maxrss * 1024, memory, used, stored)]
    return json.loads((folder / "record").read_text()), log, [*sizes, f"{time.monotonic() - started:.0f} s"]


@contextmanager
def fresh_device(sshd):
    with tempfile.TemporaryDirectory() as name, device_disk(Path(name, "disk")) as disk:
        yield Path(name), sshd.device(disk / "work"), disk


def whole_set(sshd, make, count):
    with fresh_device(sshd) as (folder, board, disk):
        record, _, figures = invoke(folder, make(folder, count), board, disk)
    accuracy = record["accuracy"]
    assert accuracy["samples"] == count
    score = f"{accuracy['metric']} {accuracy['score']:.3f}"
    print(f"| {make.__name__} | {count:,} | {' | '.join(figures)} | {score} |", flush=True)


def one_more_photo(sshd):
    with fresh_device(sshd) as (folder, board, disk):
        arguments, chunks = classifier(folder, CLASSES), []
        for _ in range(2):
            _, log, _ = invoke(folder, arguments, board, disk)
            chunks.append(set(folder.glob("store/files/*/*/samples.bin")))
            add_photo(folder / "photos/0500/new.jpg", 10**6 + 500)
        new, sent = chunks[1] - chunks[0], log.count("sending samples.bin")
        size_mb = sum(path.stat().st_size for path in new) / 1e6
    print(f"One more photo among {len(chunks[0])} chunks: {len(new)} stored ({size_mb:.1f} MB), {sent} sent")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classifier", nargs="*", type=int, default=[5000, 50000], help="images of 224")
    parser.add_argument("--detector", nargs="*", type=int, default=[500, 5000], help="images of 640")
    sizes = parser.parse_args()
    print("| Model | Images | Worker's memory | Device's memory | Device's disk | Store | Time | Score |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as name, Sshd(Path(name, "sshd")) as sshd:
        for make in (classifier, detector):
            for count in getattr(sizes, make.__name__):
                whole_set(sshd, make, count)
        if sizes.classifier:
            one_more_photo(sshd)


if __name__ == "__main__":
    main()
