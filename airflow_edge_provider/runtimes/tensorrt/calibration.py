"""INT8 calibration caches. trtexec passes with an empty one, or another model's, so they are checked."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Collection, Mapping
from typing import NamedTuple

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.runtimes.tensorrt.installs import Version

_REMEDY = "give a cache that was made from this model, or give calibration data instead"
# Tensors that TensorRT's parser adds, and that no ONNX file names.
_INTERNAL = re.compile(r"\(Unnamed |ONNXTRT_")


class Cache(NamedTuple):
    header: str
    scales: dict[str, float]


class ModelTensors(NamedTuple):
    every: Collection[str]
    float_inputs: Collection[str]
    outputs: Collection[str]
    layer_inputs: Collection[str]  # activations that enter a convolution or a matrix product


def parse_cache(text: str, label: str) -> Cache:
    header, *lines = [line for line in text.splitlines() if line.strip()] or [""]
    if header and not re.fullmatch(r"TRT-\w+-\w+", header.strip()):
        raise InputError(
            f"{label} is not a calibration cache: it starts {header[:40]!r}, not TRT-<version>-<algorithm>",
            _REMEDY,
        )
    if not lines:
        raise InputError(f"the calibration cache {label} is empty", _REMEDY)
    scales = {}
    for line in lines:
        name, _, digits = line.rstrip().rpartition(": ")
        # TensorRT writes the bits without leading zeros, so a tensor of zeros reads "0".
        valid = name and re.fullmatch(r"0|[0-9a-fA-F]{7,8}", digits)
        scales[name] = struct.unpack(">f", int(digits, 16).to_bytes(4))[0] if valid else math.nan
        if not scales[name] >= 0:
            raise InputError(f"the calibration cache {label} has no valid scale in {line[:80]!r}", _REMEDY)
    return Cache(header.strip(), scales)


def format_cache(scales: Mapping[str, float], version: Version) -> str:
    """Under the header of trtexec's own calibrator, which may discard a cache that names another."""
    major, minor, patch = version
    number = major * (10000 if major >= 10 else 1000) + minor * 100 + patch
    lines = [f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items()]
    return "\n".join([f"TRT-{number}-EntropyCalibration2", *lines, ""])


def check_cache(cache: Cache, model: ModelTensors, label: str) -> list[str]:
    """Refuse another model's cache; warn about layers that it leaves without a scale."""
    if missing := [name for name in model.float_inputs if name not in cache.scales]:
        raise InputError(
            f"the calibration cache {label} is another model's: it has no scale for the input "
            f"{missing[0]!r} (it starts with {next(iter(cache.scales))!r})",
            _REMEDY,
        )
    # Unrelated models often share the names of their inputs and outputs, so those prove nothing.
    ends = {*model.float_inputs, *model.outputs}
    inner = [name for name in cache.scales if name not in ends and not _INTERNAL.search(name)]
    foreign = [name for name in inner if name not in model.every]
    if len(foreign) * 2 > len(inner):
        raise InputError(
            f"the calibration cache {label} is another model's: the model lacks {len(foreign)} of its "
            f"{len(inner)} inner tensors, such as {foreign[0]!r}",
            _REMEDY,
        )
    unscaled = [name for name in model.layer_inputs if name not in cache.scales]
    if not unscaled:
        return []
    gap = (
        f"the calibration cache {label} has no scale for {len(unscaled)} of {len(model.layer_inputs)} "
        f"layer inputs, such as {unscaled[0]!r}"
    )
    if len(unscaled) * 2 > len(model.layer_inputs):
        raise InputError(gap, _REMEDY)
    return [f"{gap}; those layers do not run in INT8"]
