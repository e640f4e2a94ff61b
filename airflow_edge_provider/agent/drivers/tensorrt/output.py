"""Read trtexec's console output and its times file. Pure functions, used on both sides."""

from __future__ import annotations

import json
import re
from typing import TypedDict

NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
NO_GPU = re.compile(r"Cuda failure.*|Cannot find any available devices.*|CUDA initialization failure.*")


class RawFile(TypedDict):
    role: str  # input or output
    name: str
    type: str
    shape: list[int]
    file: str


def version(log: str) -> str | None:
    """The version in the banner: v8502 is 8.5.2, and v101601 is 10.16.1."""
    found = re.search(r"^&&&& \w+ TensorRT\.trtexec \[TensorRT v(\d{4,6})\]", log, re.MULTILINE)
    if not found:
        return None
    major, rest = divmod(int(found[1]), 1000 if len(found[1]) == 4 else 10000)
    return f"{major}.{rest // 100}.{rest % 100}"


def status(log: str) -> str | None:
    """PASSED or FAILED; None where trtexec died before its closing line."""
    found = re.findall(r"&&&& (PASSED|FAILED) TensorRT\.trtexec", log)
    return found[-1] if found else None


def gpu(log: str) -> dict[str, str]:
    labels = {
        "name": "Selected Device",
        "compute_capability": "Compute Capability",
        "uuid": "Selected Device UUID",
    }
    found = {key: re.search(rf"\[I\] {label}: (.+)", log) for key, label in labels.items()}
    return {key: match[1].strip() for key, match in found.items() if match}


def figures(log: str) -> dict[str, float]:
    """The single figures that this log holds."""
    patterns = {
        "build_s": rf"Engine built in ({NUMBER}) sec",
        "engine_mb": rf"Created engine with size: ({NUMBER}) MiB",
        "build_gpu_memory_mb": rf"memory allocators: CPU {NUMBER} MiB, GPU ({NUMBER}) MiB",
        "gpu_memory_mb": rf"in IExecutionContext creation: .* now: CPU {NUMBER}, GPU ({NUMBER}) \(MiB\)",
        "qps": rf"\[I\] Throughput: ({NUMBER}) qps",
        "enqueue_ms": rf"\[I\] Enqueue Time: min = .*median = ({NUMBER}) ms",
        # From 8.4 on, "loaded" is only the reading of the file, and is followed by "deserialized".
        "load_s": rf"Engine (?:loaded|deserialized) in ({NUMBER}) sec",
    }
    found = {key: re.findall(pattern, log) for key, pattern in patterns.items()}
    return {key: float(values[-1]) for key, values in found.items() if values}


def timed_runs(times: str, warm_up_ms: float) -> list[dict[str, float]]:
    """The rows of an ``--exportTimes`` file. Through 8.4 it holds the warm-up too, which is dropped."""
    return [row for row in json.loads(times) if row["startComputeMs"] >= warm_up_ms]


def guessed_shapes(log: str) -> dict[str, str]:
    """Inputs whose dynamic dimensions trtexec set to 1 by itself, which it only warns about."""
    pattern = (
        r"(?:required for input|input with dynamic shape): (.+?)(?:, but no shapes were provided\.)? ?"
        r"Automatically (?:overriding|setting) shape to: (\S+)"
    )
    return dict(re.findall(pattern, log))


def loaded_inputs(log: str) -> list[str]:
    return re.findall(r"Using values loaded from \S+ for input (.+)", log)


def random_inputs(log: str) -> list[str]:
    return re.findall(r"Using random values for input (.+)", log)


def raw_files(log: str) -> list[RawFile]:
    """What ``--dumpRawBindingsToFile`` wrote. File names are mangled, so only these lines map them."""
    pattern = (
        r"Writing file for (input|output) binding (.+) "
        r"\(with datatype (\w+) and dimensions ([-\d.]*)\) to (\S+)"
    )
    return [
        {
            "role": role,
            "name": name,
            "type": kind,
            "shape": [int(size) for size in dimensions.split(".") if size],
            "file": file,
        }
        for role, name, kind, dimensions, file in re.findall(pattern, log)
    ]
