"""The stand-in's side of a run: check the uploads, and execute the real spec on the real package."""

import io
import os
import signal
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import yaml

from tests.standins.desk_phone import make_phone

PHASES = ("install", "pre_test", "test", "post_test")


def upload_error(kind, content):
    """The code with which Device Farm would reject this upload, if any."""
    if kind.endswith("_TEST_SPEC"):
        spec = yaml.safe_load(content)
        valid = (
            set(spec) == {"version", "android_test_host", "phases", "artifacts"}
            and spec["version"] == 0.1
            and spec["android_test_host"] in ("amazon_linux_2", "amazon_linux_2023", "default")
            and set(spec["phases"]) <= set(PHASES)
            and all(isinstance(line, str) for phase in spec["phases"].values() for line in phase["commands"])
        )
        return None if valid else "TEST_SPEC_INVALID_YAML_FILE"
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except zipfile.BadZipFile:
        return f"{kind}_UNZIP_FAILED"
    names = archive.namelist()
    if kind == "ANDROID_APP":
        binary = (
            "AndroidManifest.xml" in names and archive.read("AndroidManifest.xml")[:4] == b"\x03\x00\x08\x00"
        )
        return None if binary else f"{kind}_AAPT_DEBUG_BADGING_FAILED"
    if "requirements.txt" not in names or b"pytest==" not in archive.read("requirements.txt"):
        return f"{kind}_REQUIREMENTS_TXT_FILE_EMPTY"
    if not any(name.startswith("tests/test_") and name.endswith(".py") for name in names):
        return f"{kind}_INVALID_TEST_FILE_NAME"
    return None


class Host:
    def __init__(self, folder, package, spec, thermal_status):
        self.folder = folder
        self._spec = yaml.safe_load(spec)
        self._process = None
        self._stopped = False
        # Like the real unzip, this keeps no file executable.
        zipfile.ZipFile(io.BytesIO(package)).extractall(folder / "test package")
        for name in ("logs", "bin"):
            (folder / name).mkdir(parents=True)
        make_phone(folder / "phone")
        # The real host has no numpy, nor any other package of ours.
        (folder / "bin/python3").write_text(f"#!/bin/sh\nexec '{sys.executable}' -S \"$@\"\n")
        (folder / "bin/python3").chmod(0o755)
        self._environment = {
            "PATH": f"{folder / 'bin'}:{Path(__file__).with_name('android')}:/usr/bin:/bin",
            "DEVICEFARM_TEST_PACKAGE_PATH": str(folder / "test package"),
            "DEVICEFARM_LOG_DIR": str(folder / "logs"),
            "DEVICEFARM_DEVICE_UDID": "STANDIN0001",
            "PHONE_ROOT": str(folder / "phone"),
            "THERMAL_STATUS": str(thermal_status),
        }

    def execute(self):
        """Whether it passed, and its artifacts by type."""
        passed = True
        with open(self.folder / "console", "wb") as console:
            for phase in PHASES:
                for line in self._spec["phases"].get(phase, {}).get("commands", []):
                    if not self._stopped and (passed or phase == "post_test"):
                        self._process = subprocess.Popen(
                            ["bash", "-c", line],
                            env=self._environment,
                            cwd=self.folder,
                            stdout=console,
                            stderr=console,
                            start_new_session=True,
                        )
                        passed = self._process.wait() == 0 and passed
        files = {"TESTSPEC_OUTPUT": (self.folder / "console").read_bytes()}
        if "$DEVICEFARM_LOG_DIR" in self._spec["artifacts"] and not self._stopped:
            content = io.BytesIO()
            with zipfile.ZipFile(content, "w") as archive:
                for path in (self.folder / "logs").rglob("*"):
                    archive.write(
                        path,
                        f"Host_Machine_Files/$DEVICEFARM_LOG_DIR/{path.relative_to(self.folder / 'logs')}",
                    )
            files["CUSTOMER_ARTIFACT"] = content.getvalue()
        return passed, files

    def stop(self):
        self._stopped = True
        if self._process and self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
