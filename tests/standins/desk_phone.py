"""A phone on the desk: the adb stand-in, with a folder for the phone. CPU 0 is little and CPU 1 is big."""

import shlex
from pathlib import Path
from urllib.parse import quote, urlencode

from tests.standins import benchmark_model
from tests.support.arm import cpuinfo
from tests.support.sshd import program

SERIAL = "STANDIN0001"

# Those of toybox's commands that we use, which Android has too.
COMMANDS = "cat chmod grep ln mkdir readlink rm sha256sum stat taskset timeout touch"


def make_phone(root):
    """Its programs are Android's own: mksh and toybox."""
    (root / "data/local/tmp").mkdir(parents=True)
    (programs := root / "system/bin").mkdir(parents=True)
    (programs / "sh").symlink_to(program("mksh"))
    for name in COMMANDS.split():
        (programs / name).symlink_to(program("toybox"))
    for name in ("dumpsys", "getprop"):
        (programs / name).symlink_to(Path(__file__).with_name("android") / name)
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text(cpuinfo([0xD80, 0xD82]))
    for cpu, capacity in enumerate((380, 1024)):
        (folder := root / f"sys/devices/system/cpu/cpu{cpu}").mkdir(parents=True)
        (folder / "cpu_capacity").write_text(f"{capacity}\n")


class DeskPhone:
    def __init__(self, folder, thermal_status="0", **faults):
        self.root = folder / "phone"
        self.files = self.root / "data/local/tmp/edgebench"
        make_phone(self.root)
        self.plug({SERIAL: "device"})
        self.adb = folder / "adb"
        command = [f"PHONE_ROOT={self.root}", f"THERMAL_STATUS={thermal_status}"]
        command.append(str(Path(__file__).with_name("android") / "adb"))
        self.adb.write_text(f'#!/bin/sh\nexec env {shlex.join(command)} "$@"\n')
        self.adb.chmod(0o755)
        self.program = benchmark_model.install(folder / "benchmark_model", **faults)
        self.extras = {"adb_path": self.adb, "benchmark_model_path": self.program}

    def plug(self, states):
        (self.root / "devices").write_text(
            "".join(f"{serial}\t{state}\n" for serial, state in states.items())
        )

    def url(self, serial=SERIAL, **options):
        return f"adb://{serial}?{urlencode(self.extras | options, quote_via=quote)}"

    def pushed(self):
        return (self.root / "pushed").read_text().split()
