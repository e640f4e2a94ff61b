"""The state of the device around a measurement, as far as it shows it."""

from __future__ import annotations

import os
import re
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterator, Protocol, TypeVar

from ..protocol import DeviceState

T = TypeVar("T")

HOT_C = 80.0
_PLAUSIBLE_MILLI_C = range(-40_000, 150_000)  # a sensor that is off reads far outside
# Waiting cools a device, but rarely ends someone else's work.
BUSY_WAIT_S = 5.0
ANSWER_S = 5
_WINDOW_S = 0.1
_THROTTLE_BITS = ("under-voltage", "frequency capped", "throttled", "soft temperature limit")


class Sensors(Protocol):
    """The state of the machine that runs the model, with warnings. This module reads this machine's."""

    def settle(
        self, limit_s: float, say: Callable[[str], None], busy_limit_s: float
    ) -> tuple[DeviceState, list[str]]: ...

    def after_measuring(self, before: DeviceState) -> tuple[DeviceState, list[str]]: ...


@contextmanager
def polling(read: Callable[[], T], interval_s: float) -> Iterator[list[tuple[float, T]]]:
    """Readings from the start of the block to its end, each with its time in seconds since the start."""
    started, done = time.monotonic(), threading.Event()
    readings: list[tuple[float, T]] = []

    def take() -> None:
        with suppress(OSError):
            readings.append((time.monotonic() - started, read()))

    def repeat() -> None:
        while not done.wait(interval_s):
            take()
        take()

    take()
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def read_text(path: str | Path) -> str | None:
    try:
        return Path(path).read_bytes().decode(errors="replace").strip("\0\n ")
    except (OSError, TypeError):  # some Orin thermal zones answer a read with EAGAIN
        return None


def read_number(path: Path) -> int | None:
    with suppress(ValueError):
        return int(read_text(path) or "")
    return None


def ask_tool(*command: str) -> str | None:
    """What a vendor's tool prints, or None where it is absent or hangs."""
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_S)
        return done.stdout.decode(errors="replace")
    return None


def proc_kilobytes(path: str, key: str) -> int | None:
    found = re.search(rf"^{key}:\s+(\d+) kB", read_text(path) or "", re.M)
    return int(found.group(1)) if found else None


def has_room(pid: int) -> bool:
    """Whether a second process like this one would fit in memory, with some to spare."""
    peak = proc_kilobytes(f"/proc/{pid}/status", "VmHWM")
    available = proc_kilobytes("/proc/meminfo", "MemAvailable")
    return peak is None or available is None or available > 1.25 * peak


def throttling(text: str) -> list[str] | None:
    """What a Raspberry Pi's ``vcgencmd get_throttled`` says is happening now."""
    found = re.search(r"throttled=(0x[0-9a-fA-F]+)", text)
    if not found:
        return None
    return [name for bit, name in enumerate(_THROTTLE_BITS) if int(found.group(1), 16) >> bit & 1]


def read(sys_root: Path = Path("/sys")) -> DeviceState:
    policies = sorted(sys_root.glob("devices/system/cpu/cpufreq/policy*"))
    governors = sorted({read_text(policy / "scaling_governor") or "" for policy in policies} - {""})
    kilohertz = [read_number(policy / "scaling_cur_freq") for policy in policies]
    degrees = [
        read_number(zone / "temp")
        for zone in sys_root.glob("class/thermal/thermal_zone*")
        if "pmic" not in (read_text(zone / "type") or "").lower()  # a constant on Jetsons
    ]
    return {
        "load": round(os.getloadavg()[0], 2),
        "governor": ",".join(governors) or None,
        "frequency_mhz": max((rate / 1000 for rate in kilohertz if rate), default=None),
        "temperature_c": max(
            (milli / 1000 for milli in degrees if milli and milli in _PLAUSIBLE_MILLI_C), default=None
        ),
        "throttling": throttling(ask_tool("vcgencmd", "get_throttled") or ""),
    }


def busy_percent() -> float | None:
    """How much of the whole CPU others use just now. The load average lags, and counts our own last job."""

    def ticks() -> tuple[int, int]:
        fields = [int(count) for count in (read_text("/proc/stat") or "").split("\n")[0].split()[1:9]]
        return sum(fields), sum(fields[3:5])

    total, idle = ticks()
    time.sleep(_WINDOW_S)
    later_total, later_idle = ticks()
    return round(100 - 100 * (later_idle - idle) / (later_total - total)) if later_total > total else None


def is_busy(percent: float | None, cpus: int) -> bool:
    """On a board, one core in other hands holds up every thread of a model, so that much counts."""
    return (percent or 0) > min(max(70 / cpus, 15), 35)


def _heat(now: DeviceState) -> list[str]:
    found = [f"throttling ({', '.join(now['throttling'])})"] if now["throttling"] else []
    return found + ([f"hot ({now['temperature_c']:.0f} °C)"] if (now["temperature_c"] or 0) >= HOT_C else [])


def settle(
    limit_s: float, say: Callable[[str], None], busy_limit_s: float = BUSY_WAIT_S
) -> tuple[DeviceState, list[str]]:
    """Wait, within the limit, for a cool and idle device. Returns its state, and warnings if it is not."""
    started = time.monotonic()
    announced = False
    while True:
        now = read()
        percent = now["busy_percent"] = busy_percent()
        heat = _heat(now)
        busy = [f"busy ({percent}% CPU)"] if is_busy(percent, os.cpu_count() or 1) else []
        waited = time.monotonic() - started
        problems = " and ".join(heat + busy)
        if not problems:
            return now, []
        if waited >= (limit_s if heat else min(limit_s, busy_limit_s)):
            return now, [f"the device was {problems} when measuring began, after a wait of {waited:.0f} s"]
        if not announced:
            say(f"the device is {problems}: waiting")
            announced = True
        time.sleep(1.0 if heat else _WINDOW_S)


def after_measuring(before: DeviceState) -> tuple[DeviceState, list[str]]:
    now = read()
    return now, [f"the device was {problem} when measuring ended" for problem in _heat(now)]
