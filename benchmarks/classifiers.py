"""INT8 with default settings on pretrained ImageNet classifiers, judged on photos that it never saw.

    python -m benchmarks.classifiers PHOTOS [MODEL ...] [--folder FOLDER]

PHOTOS holds one photo of each of ImageNet's 1,000 classes, whose names sort in the order of the classes.
The GitHub repository EliSchwartz/imagenet-sample-images is such a folder.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import open_session
from benchmarks.models import cached
from benchmarks.quantization import edgebench

MODELS = {
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "MobileNetV3-Large": "mobilenetv3_large_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "DeiT-Tiny": "deit_tiny_patch16_224.fb_in1k",
    "MobileNetV3-Small": "mobilenetv3_small_100.lamb_in1k",
    "ConvNeXt-Atto": "convnext_atto.d2_in1k",
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
}
SPLITS = {"calibration": slice(125), "validation": slice(125, 375), "test": slice(375, 875)}
ROUNDS = 40
TIMM_PYTHON = Path(__file__).parents[1] / ".venv-timm" / "bin" / "python"


class Result(NamedTuple):
    speedup: float
    size: float
    agreement: float
    lost: float  # points of top-1


def by_hand(script, *arguments):
    path = Path(__file__).with_name("by_hand") / script
    subprocess.run([TIMM_PYTHON, path, *arguments], check=True, stdout=subprocess.DEVNULL)


def pixels(path):
    with Image.open(path) as photo:
        (width, height), side = photo.size, min(photo.size) * 0.875
        box = (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
        crop = np.asarray(photo.convert("RGB").resize((224, 224), Image.BICUBIC, box))
    return ((crop / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1).astype("f4")


def photo_paths(photos):
    paths = sorted(path for path in photos.iterdir() if path.suffix.lower() in (".jpeg", ".jpg"))
    if len(paths) != 1000:
        raise SystemExit(f"{photos} holds {len(paths)} photos, not one for each of 1,000 classes")
    return paths


def write_splits(photos, folder):
    paths = photo_paths(photos)
    order = np.random.default_rng(1).permutation(len(paths))
    for name, part in SPLITS.items():
        if not (folder / f"{name}.npz").exists():
            np.savez(
                folder / f"{name}.npz", image=[pixels(paths[i]) for i in order[part]], labels=order[part]
            )


def runner(path):
    """From one image to its logits, on one thread of the bare runtime."""
    if path.suffix == ".tflite":
        run = Interpreter(str(path), num_threads=1).get_signature_runner()
        last = run.get_input_details()["image"]["shape"][-1] == 3
        return lambda image: partial(run, image=image.transpose(0, 2, 3, 1).copy() if last else image)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = open_session(path, options)
    return lambda image: lambda: {"logits": session.run(None, {"image": image})[0]}


def times_ms(runs):
    """For each round, the CPU time of each. They take turns, and each first warms the caches."""
    times = np.empty((ROUNDS, len(runs)))
    for row in times:
        for index, run in enumerate(runs):
            run()
            started = time.thread_time()
            run()
            row[index] = (time.thread_time() - started) * 1000
    return times


def build(source, folder, tools):
    data = [word for use in ("calibration", "validation") for word in (f"--{use}", folder / f"{use}.npz")]
    commands = {
        "onnxruntime": ["quantize", source],
        "litert": ["compile", "tflite", source, "--precision", "int8"],
    }
    files = {}
    for tool in tools:
        if tool == "nncf":
            files[tool] = folder / f"nncf-{source.name}"
            if not files[tool].exists():
                by_hand("nncf_quantize.py", source, folder / "calibration.npz", files[tool])
            continue
        record, _, cpu_s, peak_mb = edgebench(folder, *commands[tool], *data)
        files[tool] = Path(record["uri"])
        cost = "from the cache" if record["cached"] else f"{cpu_s:.0f} CPU s, {peak_mb:.0f} MB"
        print(f"  {tool}: {len(record['details']['tried'])} candidates, {cost}; {record['warnings']}")
    return files


def measure(name, folder, tools):
    print(name, flush=True)
    source = cached(f"{MODELS[name]}.onnx", partial(by_hand, "timm_export.py", MODELS[name]))
    files = {"fp32": source, **build(source, folder, tools)}
    runners = {tool: runner(path) for tool, path in files.items()}
    images, labels = (np.load(folder / "test.npz")[key] for key in ("image", "labels"))
    answers = {
        tool: np.array([run(image[None])()["logits"].argmax() for image in images])
        for tool, run in runners.items()
    }
    times = times_ms([run(images[:1]) for run in runners.values()])
    right = np.mean(answers["fp32"] == labels)
    print(f"  fp32: {np.median(times[:, 0]):.2f} ms, top-1 {right:.1%}")
    results = {}
    for index, tool in enumerate(tools, 1):
        results[tool] = Result(
            np.median(times[:, 0] / times[:, index]),
            files[tool].stat().st_size / source.stat().st_size,
            np.mean(answers[tool] == answers["fp32"]),
            100 * (right - np.mean(answers[tool] == labels)),
        )
        line = "  {}: {:.2f} times as fast, size {:.2f}, agreement {:.1%}, {:.1f} points lost"
        print(line.format(tool, *results[tool]), flush=True)
    return results


def summarize(results, tools):
    for tool in tools:
        speedups, sizes, agreements, lost = zip(*(result[tool] for result in results), strict=True)
        print(
            f"{tool}: {statistics.geometric_mean(speedups):.2f} times as fast, at least {min(speedups):.2f}; "
            f"size at most {max(sizes):.2f}; agreement {np.mean(agreements):.1%}; "
            f"{np.mean(lost):.2f} points lost, at most {max(lost):.1f}"
        )
    if ours := [tool for tool in tools if tool != "nncf"]:
        best = (max(result[tool].speedup for tool in ours) for result in results)
        print(f"the faster runtime: {statistics.geometric_mean(best):.2f} times as fast")
    print("targets: ONNX Runtime 1.7 and at least 1.2; the faster runtime 2.2; size 0.4; ", end="")
    print("1 point lost, at most 2; agreement no lower than NNCF's")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", nargs="*", metavar="|".join(MODELS), default=list(MODELS))
    parser.add_argument("--tools", default="onnxruntime,litert,nncf")
    parser.add_argument("--folder", type=Path, help="keeps the builds for another run")
    arguments = parser.parse_args()
    tools = arguments.tools.split(",")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        write_splits(arguments.photos, folder)
        summarize([measure(name, folder, tools) for name in arguments.models], tools)


if __name__ == "__main__":
    main()
