"""A phone, as a host reaches it through adb."""

from __future__ import annotations

import re
import shlex
import subprocess
import time
from pathlib import Path
from typing import Iterable, Sequence

from ...measure import cpus
from ...protocol import DeviceState
from ...task import WorkError

FOLDER = "/data/local/tmp/edgebench"
_EXIT = "edgebench-exit="
_PID = ".pid"  # of the last program that was started
# The thermal status ignores the heat: without sensors, with a HAL that reports none, or when it is forced.
_FROZEN_STATUS = ("HAL Ready: false", "ThermalHAL 1.0 connected", "IsStatusOverride: true")


def _out_of_time() -> WorkError:
    remedy = "raise timeout_s, or max_device_minutes in the fleet file; or measure fewer models"
    return WorkError("the run reached its time limit", remedy, "timeout")


class Adb:
    """Every call ends by the deadline, a time on the monotonic clock."""

    def __init__(self, deadline: float, serial: str | None = None, program: str = "adb") -> None:
        self.deadline = deadline
        self.serial = serial or ""
        self._command = [program, "-s", serial] if serial else [program]

    def _call(self, *arguments: str) -> str:
        try:
            done = subprocess.run(
                [*self._command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=max(self.deadline - time.monotonic(), 0),
            )
        except subprocess.TimeoutExpired:
            raise _out_of_time() from None
        text = done.stdout.decode(errors="replace").replace("\r\n", "\n")
        if done.returncode:
            raise WorkError(
                f"adb {arguments[0]} failed: {text.strip()[-500:]}",
                "run it again; check the phone's free space",
            )
        return text

    def push(self, path: Path, name: str) -> None:
        self._call("push", str(path), f"{FOLDER}/{name}")

    def place(self, path: Path, name: str, sha256: str) -> None:
        """Push the file unless the phone has it whole, and mark it as just used."""
        if not self.run(["sha256sum", name])[0].startswith(sha256):
            self.push(path, name)
        self.run(["touch", name])

    def pull(self, name: str, path: Path) -> None:
        self._call("pull", f"{FOLDER}/{name}", str(path))

    def run(self, command: Sequence[str], *, inside: bool = True) -> tuple[str, int]:
        """Both streams and the exit code, which adb itself does not pass on from every phone."""
        line = shlex.join(command)
        if inside:
            # Vendors' NPU libraries look for their parts on these two paths.
            dsp = f"{FOLDER};/vendor/lib/rfsa/adsp;/vendor/dsp/cdsp"
            paths = f"LD_LIBRARY_PATH={FOLDER} ADSP_LIBRARY_PATH='{dsp}'"
            line = f"cd {FOLDER} && {paths} {line}"
        text, marker, code = self._call("shell", f"{line} 2>&1; echo {_EXIT}$?").rpartition(_EXIT)
        if not marker:
            raise WorkError(
                f"the phone went away: {code.strip()[-500:]}", "run it again, or use a smaller model"
            )
        return text, int(code.split()[0])

    def run_limited(self, command: Sequence[str]) -> tuple[str, int]:
        """The phone itself ends the program in time: one that outlived adb would slow the next model."""
        seconds = int(self.deadline - time.monotonic()) - 1
        if seconds < 1:
            raise _out_of_time()
        started = time.monotonic()
        text, code = self.run(
            ["timeout", str(seconds), "sh", "-c", f'echo $$ >{_PID}; exec "$@"', "sh", *command]
        )
        if code and time.monotonic() - started >= seconds:
            raise _out_of_time()
        return text, code

    def stop_leftover(self) -> None:
        """End the program of a job that was cancelled or cut off. Its pid may be another's by now."""
        ours = f'pid=$(cat {FOLDER}/{_PID}) && [ "$(readlink /proc/$pid/cwd)" = {FOLDER} ]'
        self.run(["sh", "-c", f"{ours} && kill -9 $pid; rm -f {FOLDER}/{_PID}"], inside=False)

    def properties(self, names: Iterable[str]) -> list[str | None]:
        """Only those that are named: the full list holds the handset's IMEI."""
        return [self.run(["getprop", name], inside=False)[0].strip() or None for name in names]

    def layout(self) -> cpus.Layout:
        def read(paths: Sequence[str]) -> dict[str, str]:
            return dict(
                re.findall(r"^(/\S+):(.+)$", self.run(["grep", "-H", ".", *paths], inside=False)[0], re.M)
            )

        text, _ = self.run(["cat", "/proc/cpuinfo", "/proc/self/status"], inside=False)
        # taskset silently drops the CPUs that a vendor withholds from adb's shell.
        allowed = re.search(r"^Cpus_allowed_list:\s*(\S+)", text, re.M)
        return cpus.read_layout(text, read, cpus.parse_list(allowed[1]) if allowed else ())

    def state(self) -> DeviceState:
        thermal, _ = self.run(["dumpsys", "thermalservice"], inside=False)
        battery, _ = self.run(["dumpsys", "battery"], inside=False)
        status = not any(sign in thermal for sign in _FROZEN_STATUS) and re.search(
            r"Thermal Status: (\d+)", thermal
        )
        numbers = {key: int(text) for key, text in re.findall(r"^ *(\w+): (-?\d+)$", battery, re.M)}
        powered = re.findall(r" powered: (true|false)", battery)
        level, scale, tenths = numbers.get("level"), numbers.get("scale") or 100, numbers.get("temperature")
        return {
            "thermal_status": int(status[1]) if status else None,
            "battery_temperature_c": None if tenths is None else tenths / 10,
            "battery_percent": None if level is None else round(100 * level / scale),
            "plugged_in": "true" in powered if powered else None,
        }
