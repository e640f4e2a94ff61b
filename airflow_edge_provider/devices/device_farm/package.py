"""The test package and test spec of a run. The spec is fixed text; all that varies is data in the package."""

from __future__ import annotations

import io
import json
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import yaml

from airflow_edge_provider.agent.drivers.litert import android_build
from airflow_edge_provider.agent.drivers.litert.phone import RUNNERS
from airflow_edge_provider.agent.protocol import PhonePlan
from airflow_edge_provider.devices.base import FileSource
from airflow_edge_provider.devices.channel import agent_sources
from airflow_edge_provider.devices.device_farm.phone import Listing, Phone
from airflow_edge_provider.errors import InputError, StoreError
from airflow_edge_provider.jobs import Job
from airflow_edge_provider.store.sources import download
from airflow_edge_provider.urls import without_secrets

RESULTS = "edgebench"  # the folder of the outcomes, in the host's log directory
# Device Farm keeps no files of a run that it cuts off, so the test ends this much earlier by itself.
_MARGIN_S = 45
_MIN_TEST_S = 30
_MIN_MINUTES, _MAX_MINUTES = 5, 150  # the job timeouts that Device Farm takes


def job_minutes(job: Job) -> int:
    """The limit that Device Farm enforces. Rounded down, since it is a cap on money."""
    return max(_MIN_MINUTES, min(int(job.timeout_s // 60), _MAX_MINUTES))


def time_limit_s(job: Job) -> float:
    """When the test ends by itself. Only this holds a cap that is below Device Farm's lowest."""
    cap_s = min(job.timeout_s, job_minutes(job) * 60)
    return min(job.timeout_s, max(cap_s - _MARGIN_S, cap_s / 2, _MIN_TEST_S))


def write_spec(path: Path, phone: Phone) -> None:
    test = (
        'cd "$DEVICEFARM_TEST_PACKAGE_PATH" && PYTHONPATH=tests/agent.zip '
        f'python3 -m edgebench_agent.device_farm tests "$DEVICEFARM_LOG_DIR/{RESULTS}"'
    )
    phases = {
        # A newer host may drop this version. Its own Python will do: the agent needs only 3.8.
        "install": "devicefarm-cli use python 3.12 || python3 --version",
        "pre_test": "adb version",
        "test": test,
        "post_test": "true",
    }
    spec = {
        "version": 0.1,
        "android_test_host": phone.test_host,
        "phases": {name: {"commands": [command]} for name, command in phases.items()},
        "artifacts": ["$DEVICEFARM_LOG_DIR"],
    }
    path.write_text(yaml.safe_dump(spec, sort_keys=False, width=1000))


def write_package(path: Path, job: Job, files: FileSource, phone: Phone, listing: Listing) -> None:
    """Check everything that can be checked for free, and write the zip. Downloads go beside it."""
    if other := [item.runner for item in job.items if item.runner not in RUNNERS]:
        raise InputError(f"a phone cannot run {other[0]}", "phones profile and invoke .tflite models only")
    libraries = {file.name: file for file in (_file(source, path.parent) for source in phone.libraries)}
    for item in job.items:
        for subject in item.args.get("subjects", [item.args]):
            library = subject.get("library")
            if library and "/" not in library and library not in libraries:
                raise InputError(
                    f"the delegate {library} is not among the phone's libraries",
                    "add its path to libraries, or give its full path on the phone",
                )
    program = _benchmark_model(phone, listing, path.parent)
    plan: PhonePlan = {
        "items": job.to_dict()["items"],
        "libraries": list(libraries),
        "time_limit_s": time_limit_s(job),
    }
    agent = io.BytesIO()
    with ZipFile(agent, "w") as archive:
        for name, text in agent_sources().items():
            archive.writestr(f"edgebench_agent/{name}", text)
    with ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        # Device Farm rejects a package without these two, though the spec runs neither.
        archive.writestr("requirements.txt", "pytest==8.3.5\n")
        archive.writestr("tests/test_placeholder.py", "def test_placeholder():\n    pass\n")
        archive.writestr("tests/plan.json", json.dumps(plan))
        archive.writestr("tests/agent.zip", agent.getvalue())
        archive.write(program, "tests/benchmark_model")
        for name, library in libraries.items():
            archive.write(library, f"tests/libraries/{name}")
        for ref in {blob.ref for blob in job.files}:
            archive.write(files(ref), f"tests/files/{ref}")


def _file(source: str, folder: Path) -> Path:
    path = download(source, folder, {})
    if not path.is_file():
        raise InputError(f"{without_secrets(source)} is a folder", "name each file")
    return path


def _benchmark_model(phone: Phone, listing: Listing, folder: Path) -> Path:
    remedy = f"set benchmark_model to the path or URL of an Android build for {listing.architecture}"
    source = phone.benchmark_model or android_build.official_url(listing.architecture)
    if not source:
        raise InputError(f"there is no official benchmark_model for {listing.name}", remedy)
    try:
        path = _file(source, folder)
    except (InputError, StoreError) as error:
        raise type(error)(f"benchmark_model: {error.cause}", remedy) from error
    if problem := android_build.mismatch(path, listing.architecture):
        raise InputError(f"benchmark_model: {without_secrets(source)} {problem}", remedy)
    return path
