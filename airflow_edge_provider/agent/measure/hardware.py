"""The device's cores, and whether its Python packages have changed."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from importlib.util import find_spec

from .state import read_text


def physical_cores() -> int:
    """The cores that this process may use: hyperthreads count once, and a container's quota holds."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({read_text(topology.format(cpu)) or cpu for cpu in allowed})
    with suppress(ValueError):
        quota, period = (read_text("/sys/fs/cgroup/cpu.max") or "").split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def module_fingerprint(*names: str) -> str:
    """Changes when one of these top-level modules is installed, removed or replaced. Imports none."""
    origins = [getattr(find_spec(name), "origin", None) for name in names]
    return repr([(path, path and os.path.exists(path) and os.path.getmtime(path)) for path in origins])
