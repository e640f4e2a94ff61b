"""What a device is, and which runtimes it has."""

from __future__ import annotations

import fcntl
import hashlib
import importlib
import platform
import re
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ..measure.hardware import cpu_layout, lacking, physical_cores
from ..measure.state import proc_kilobytes, read_text
from ..protocol import Probe, Settings
from ..task import Worker, WorkError, driver
from .jobdir import read_json, write_json


def describe(settings: Settings, runtimes: list[str]) -> dict[str, Any]:
    if settings.get("adb_serial") is not None:
        from . import attached_phone

        return attached_phone.describe(settings, runtimes)
    memory_kb = proc_kilobytes("/proc/meminfo", "MemTotal")
    cpu = re.search(r"^(?:model name|Hardware|uarch)\s*:\s*(.+)$", read_text("/proc/cpuinfo") or "", re.M)
    release = re.search(r'^PRETTY_NAME="?([^"\n]+)', read_text("/etc/os-release") or "", re.M)
    kernel = f"{platform.system()} {platform.release()}"
    return {
        "hardware": {
            "machine": platform.machine(),
            "cpu": cpu.group(1) if cpu else None,  # part of cache keys; most Arm CPUs have only clusters
            "cores": physical_cores(),
            "memory_mb": memory_kb // 1024 if memory_kb else None,
            "board": read_text("/proc/device-tree/model"),
            **cpu_layout(),
        },
        "os": f"{release.group(1)}, {kernel}" if release else kernel,
        "python": platform.python_version(),
        "runtimes": {name: _probe(name, settings) for name in runtimes},
    }


def _probe(runtime: str, settings: Settings) -> Probe:
    try:
        # A Python that was trimmed for a small image may serve, yet lack what a measurement imports.
        for module in ("..measure.run", "..measure.timing", f"..drivers.{runtime}.driver"):
            importlib.import_module(module, __package__)
    except ImportError as error:
        return lacking(error)
    # Importing a runtime would disturb a measurement that is under way, so the answer is kept.
    fingerprint = repr([str(Path(__file__).resolve()), sys.executable, driver(runtime).fingerprint(settings)])
    work_dir = Path(settings["work_dir"])
    kept = work_dir / "probes" / f"{runtime}-{hashlib.sha256(fingerprint.encode()).hexdigest()[:16]}.json"
    with ExitStack() as stack:
        if not kept.exists():
            # Tasks that arrive together share one probe, so none still runs when the first job begins.
            with suppress(OSError):
                kept.parent.mkdir(exist_ok=True)
                fcntl.flock(stack.enter_context(open(kept.parent / "lock", "ab")), fcntl.LOCK_EX)
        info = read_json(kept)
        if info is None:
            try:
                with Worker(work_dir) as worker:
                    info = worker.call(f"drivers.{runtime}.driver:probe", settings)
            except WorkError as error:
                return {"problem": str(error)}
            if info.get("version") and not info.get("problem"):
                with suppress(OSError):
                    write_json(kept, info)
    return info
