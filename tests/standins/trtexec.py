"""A stand-in for NVIDIA's trtexec: ``install(folder, "10.3.0")`` writes a program that acts as that version.

It rejects what the real one rejects, and passes on the same mistakes. Outputs are real, from ONNX
Runtime. Timings are synthetic: a fixed cost for each layer, with no waiting.
"""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

VERSIONS = ("8.2.1", "8.6.2", "10.3.0", "11.0.0")
DEFAULTS = {
    "gpu": "Orin",
    "compute_capability": "8.7",
    "dla_cores": 2,
    "layer_ms": 0.5,
    "needs_workspace_mb": 0,
    "fault": None,  # no_gpu, killed, out_of_memory, no_engine, ignores_cache, wrong_outputs or bad_extras
}


@dataclass(frozen=True)
class Standin:
    path: Path

    def configure(self, **changes):
        """Change the version, the GPU or anything else in ``DEFAULTS``."""
        file = self.path.with_name("trtexec.json")
        current = json.loads(file.read_text()) if file.exists() else DEFAULTS
        file.write_text(json.dumps({**current, **changes}))

    def calls(self, flag=""):
        """The argument lists so far; with ``flag``, those that have it."""
        file = self.path.with_name("calls.jsonl")
        every = map(json.loads, file.read_text().splitlines() if file.exists() else [])
        return [call for call in every if any(each.startswith(flag) for each in call)]


def install(folder, version="10.3.0", **settings):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    program = [sys.executable, str(Path(__file__).with_name("trtexec_main.py")), str(folder)]
    standin = Standin(folder / "trtexec")
    standin.path.write_text(f'#!/bin/sh\nORT_DISABLE_TELEMETRY=1 exec {shlex.join(program)} "$@"\n')
    standin.path.chmod(0o755)
    standin.configure(version=version, **settings)
    return standin
