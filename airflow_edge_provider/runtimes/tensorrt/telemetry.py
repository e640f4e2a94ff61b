"""GPU clocks, temperature and power, from the raw output of tegrastats, nvidia-smi and nvpmodel."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, cast

from airflow_edge_provider.agent.protocol import Telemetry
from airflow_edge_provider.records import DeviceState

# The rail that feeds the whole module, or else the rails that add up to it (AGX Orin, AGX Xavier).
_TOTAL_RAILS = (
    ("VDD_IN",),
    ("VIN",),
    ("POM_5V_IN",),
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),
)
# Bits of nvidia-smi's clock reasons. The others mean idle, or a clock that the user set.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class Sample(NamedTuple):
    load_percent: float | None
    clock_mhz: float | None
    temperature_c: float | None
    power_w: float | None


def parse_tegrastats(text: str) -> list[Sample]:
    """Every token is optional, as each board and release prints another set."""
    return [_tegrastats_line(line) for line in text.splitlines() if re.search(r"\bRAM \d+/\d+MB", line)]


def parse_nvidia_smi(text: str) -> list[dict[str, str]]:
    """The rows of ``--format=csv`` by column, without units in the keys or values that are ``[N/A]``."""
    lines = [[cell.strip() for cell in line.split(",")] for line in text.splitlines() if "," in line]
    if not lines:
        return []
    keys = [re.sub(r" \[.*\]", "", key).replace("_throttle_", "_event_") for key in lines[0]]
    return [
        {key: cell for key, cell in zip(keys, cells, strict=True) if not cell.startswith(("[", "N/A"))}
        for cells in lines[1:]
        if len(cells) == len(keys) and cells != lines[0]
    ]


def device_state(raw: Telemetry, gpu_uuid: str | None = None) -> tuple[DeviceState, list[str]]:
    """What the agent's ``watch`` saw, as keys for a profile's ``device_state``, and warnings."""
    state: dict[str, object] = {}
    warnings = []
    if mode := re.search(r"NV Power Mode: *(.+)", raw.get("nvpmodel") or ""):
        state["power_mode"] = mode[1].strip()
    if span := raw.get("gpu_clock_range_hz"):
        state["gpu_clock_pinned"] = span[0] == span[1]
        if span[0] != span[1]:
            warnings.append("the GPU clock follows the load; sudo jetson_clocks gives steadier timings")
    samples = parse_tegrastats(raw.get("tegrastats", ""))
    if rows := _rows_of_card(parse_nvidia_smi(raw.get("nvidia-smi", "")), gpu_uuid):
        samples = list(map(_nvidia_smi_sample, rows))
        state["gpu_driver"] = rows[-1].get("driver_version")
        state["gpu_max_clock_mhz"] = _number(r"^(\d+)", rows[-1].get("clocks.max.sm", ""))
        if reasons := _throttle_reasons(rows):
            warnings.append(f"the GPU was throttled during the measurement: {', '.join(reasons)}")
    state |= _summarize(samples)
    return cast(DeviceState, {key: value for key, value in state.items() if value is not None}), warnings


def _rows_of_card(rows: list[dict[str, str]], gpu_uuid: str | None) -> list[dict[str, str]]:
    """Of several cards, only the one that ran the model: another's figures would mislead."""
    if len({row.get("uuid") for row in rows}) > 1:
        return [row for row in rows if gpu_uuid and row.get("uuid") == gpu_uuid]
    return rows


def _nvidia_smi_sample(row: dict[str, str]) -> Sample:
    columns = ("utilization.gpu", "clocks.current.sm", "temperature.gpu", "power.draw")
    return Sample(*(_number(r"^(\d+\.?\d*)", row.get(key, "")) for key in columns))


def _throttle_reasons(rows: list[dict[str, str]]) -> list[str]:
    masks = [row.get("clocks_event_reasons.active", "") for row in rows]
    bits = [int(mask, 16) for mask in masks if re.fullmatch(r"0x[0-9A-Fa-f]+", mask)]
    return sorted({why for bit, why in _THROTTLES.items() if any(bit & mask for mask in bits)})


def _summarize(samples: list[Sample]) -> dict[str, float]:
    """Medians while the GPU was busy, and peaks over the whole run."""
    # Between processes the GPU idles, which says nothing about the model.
    busy = [sample for sample in samples if sample.load_percent] or samples
    figures = {}
    for key, values, summarize in (
        ("gpu_load_percent", [sample.load_percent for sample in busy], statistics.median),
        ("gpu_clock_mhz", [sample.clock_mhz for sample in busy], statistics.median),
        ("gpu_temperature_c", [sample.temperature_c for sample in samples], max),
        ("power_w", [sample.power_w for sample in busy], statistics.median),
        ("peak_power_w", [sample.power_w for sample in samples], max),
    ):
        if known := [value for value in values if value is not None]:
            figures[key] = round(summarize(known), 3)
    return figures


def states_over_time(raw: Telemetry, ends_s: Sequence[float], gpu_uuid: str | None) -> Iterator[DeviceState]:
    """For each stretch of a run, by its end. The tools' lines carry no time, but come at even intervals."""
    lines, rows = raw.get("tegrastats", "").splitlines(), raw.get("nvidia-smi", "").splitlines()
    header, rows = rows[:1], rows[1:]
    if len({row.partition(",")[0] for row in rows}) > 1:  # a stretch may hold the rows of only one card
        rows = [row for row in rows if gpu_uuid and row.startswith(gpu_uuid)]

    def between(samples: list[str], start_s: float, end_s: float) -> list[str]:
        first, last = (round(len(samples) * at_s / ends_s[-1]) for at_s in (start_s, end_s))
        return samples[first:last]

    for span in pairwise([0, *ends_s]):
        part: Telemetry = {
            "tegrastats": "\n".join(between(lines, *span)),
            "nvidia-smi": "\n".join(header + between(rows, *span)),
        }
        yield device_state(part)[0]


def _tegrastats_line(line: str) -> Sample:
    # A rail's first value is the present one. The mean follows, and in newer releases the peak.
    rails = {
        name: int(now) for name, now in re.findall(r"\b(\w+) (\d+)(?:mW)?(?:/\d+(?:mW)?)+(?=\s|$)", line)
    }
    total = next((names for names in _TOTAL_RAILS if set(names) <= set(rails)), None)
    return Sample(
        load_percent=_number(r"GR3D_FREQ (\d+)%", line),
        clock_mhz=_number(r"GR3D_FREQ (?:\d+%)?@\[?(\d+)[\], ]", line),
        # A sensor that is powered down reads -256C, and does not match.
        temperature_c=_number(r"\b(?:GPU|gpu)@(\d+(?:\.\d+)?)C", line),
        power_w=sum(rails[name] for name in total) / 1000 if total else None,
    )


def _number(pattern: str, text: str) -> float | None:
    found = re.search(pattern, text)
    return float(found[1]) if found else None
