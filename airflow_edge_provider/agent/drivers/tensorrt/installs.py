"""Find the device's trtexec programs, their versions and the GPU that they use."""

from __future__ import annotations

import glob
import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from ...protocol import Probe, Settings
from . import output

FOLDERS = (
    "/usr/src/tensorrt/bin",
    "/opt/tensorrt/bin",
    "/opt/TensorRT-*/bin",
    "/usr/local/TensorRT-*/bin",
    "~/TensorRT-*/bin",
)
_JETSON_RELEASE = "/etc/nv_tegra_release"
_DRIVER_VERSION = "/proc/driver/nvidia/version"
_ANSWER_S = 60


class Install(TypedDict):
    path: str
    version: str
    gpu: dict[str, str]


def environment(program: str) -> dict[str, str]:
    """An unpacked archive keeps its libraries beside bin/, where the loader does not look."""
    libraries = Path(program).resolve().parent.parent / "lib"
    if libraries == Path("/usr/lib") or not any(libraries.glob("libnvinfer.so*")):
        return dict(os.environ)
    search = filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")])
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(search)}


def fingerprint(settings: Settings) -> str:
    programs = [[program, _identity(program)] for program in _programs(settings)]
    gpus = sorted(glob.glob("/proc/driver/nvidia/gpus/*/information"))
    system = [_read(path) for path in (_JETSON_RELEASE, _DRIVER_VERSION, *gpus)]
    return json.dumps([programs, system, os.environ.get("CUDA_VISIBLE_DEVICES")])


def probe(settings: Settings) -> Probe:
    named = _named(settings)
    installs, problems = [], []
    for program in _programs(settings):
        found = _examine(program)
        if not isinstance(found, str):
            installs.append(found)
        elif program in named:
            # Going on with another install would measure something that the user did not ask for.
            return {"problem": f"trtexec_path: {found}"}
        else:
            problems.append(found)
    if not installs:
        return {"problem": "; ".join(problems) or f"no trtexec on PATH or in {', '.join(FOLDERS)}"}
    details: dict[str, object] = {"installs": installs, "gpu": installs[0]["gpu"].get("name")}
    if release := jetson_release(_read(_JETSON_RELEASE)):
        details["jetson_linux"] = release
    if driver := re.search(r"\s(\d+\.\d+(?:\.\d+)?)\s", _read(_DRIVER_VERSION)):
        details["driver"] = driver[1]
    return {"version": installs[0]["version"], "details": details}


def jetson_release(text: str) -> str | None:
    found = re.match(r"# R(\d+) \(release\), REVISION: ([\d.]+)", text)
    return f"{found[1]}.{found[2]}" if found else None


def _identity(program: str) -> str | None:
    with suppress(OSError), open(program, "rb") as stream:
        facts = os.fstat(stream.fileno())
        # A wrapper script stays the same when the install behind it changes, so it has to be asked.
        version = output.version(_ask(program, "--help")) if stream.read(2) == b"#!" else None
        return repr([facts.st_size, facts.st_mtime_ns, facts.st_mode, version])
    return None


def _named(settings: Settings) -> list[str]:
    paths = [Path(path).expanduser() for path in (settings.get("trtexec_path") or "").split(":") if path]
    return [os.path.abspath(path / "trtexec" if path.is_dir() else path) for path in paths]


def _programs(settings: Settings) -> list[str]:
    usual = [folder for pattern in FOLDERS for folder in sorted(glob.glob(os.path.expanduser(pattern)))]
    found = [shutil.which("trtexec", path=folder) for folder in [*os.get_exec_path(), *usual]]
    unique: dict[str, str] = {}
    for program in [*_named(settings), *filter(None, found)]:
        unique.setdefault(os.path.realpath(program), os.path.abspath(program))
    return list(unique.values())


def _examine(program: str) -> Install | str:
    """The install, or why it cannot be used."""
    answer = _ask(program, "--help")
    version = output.version(answer)
    if version is None:
        return f"{program} did not print a TensorRT version: {answer.strip()[:300] or 'no output'}"
    # trtexec describes the GPU before it opens the engine. Older Jetsons have no nvidia-smi to ask.
    answer = _ask(program, "--loadEngine=absent.engine")
    gpu = output.gpu(answer)
    if not gpu and (failure := output.NO_GPU.search(answer)):
        return f"{program} (TensorRT {version}) cannot use the GPU: {failure[0].strip()}"
    gpu.pop("uuid", None)
    return {"path": program, "version": version, "gpu": gpu}


def _ask(program: str, flag: str) -> str:
    try:
        with tempfile.TemporaryDirectory() as folder:
            return subprocess.run(
                [program, flag],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=environment(program),
                timeout=_ANSWER_S,
            ).stdout.decode(errors="replace")
    except OSError as error:
        return str(error.strerror)
    except subprocess.TimeoutExpired:
        return f"no answer in {_ANSWER_S} s"


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""
