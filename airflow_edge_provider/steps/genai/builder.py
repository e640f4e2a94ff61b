"""Running the runtime's own model builder and our tuning, each in a process that takes its memory with it."""

from __future__ import annotations

import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from airflow_edge_provider.agent.task import tail
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.errors import (
    EdgebenchError,
    InputError,
    JobError,
    TemporaryFolderError,
    install_command,
)
from airflow_edge_provider.scratch import says_no_space

log = logging.getLogger(__name__)

# Several builds share a process, as its imports take longer than a small model's build.
_RUN_EACH = """
import json, runpy, sys
for sys.argv[1:] in json.loads(sys.argv[1]):
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
"""
_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1", "ORT_DISABLE_TELEMETRY": "1"}
# With a windowed cache, models such as Gemma cannot run a text that is shorter than their window.
_DEFAULT_OPTIONS = {"windowed_kv_cache": False}
# Sums would otherwise depend on the number of cores, and so would the file. Layers are rounded side by side.
_ONE_BLAS_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1")
_WHOLE_CHECKPOINT = (
    "give a whole checkpoint in safetensors, of an architecture that ONNX Runtime GenAI supports"
)
_WITHOUT_TUNING = "leave the rounding to the builder, with builder_options such as algo_config=k_quant_mixed"
# What transformers prints as it fills weights that a checkpoint lacks with random values.
_MISSING_WEIGHTS = re.compile(r"(\S+) +\| (?:\x1b\[\d+m)?MISSING|newly initialized: \['([^']+)")


def tool_versions() -> dict[str, str]:
    try:
        return {name: metadata.version(name) for name in ("transformers", "torch", "onnx-ir")}
    except metadata.PackageNotFoundError as error:
        raise InputError(f"the model builder needs {error.name}", install_command("genai")) from None


def build(
    checkpoint: Path, wanted: Mapping[str, Mapping[str, object]], trust_remote_code: bool, folder: Path
) -> None:
    """Write ``folder / precision`` for each wanted precision, with its extra options."""
    commands = []
    for precision, options in wanted.items():
        # Stated even where false, since the builder's default has differed between its versions.
        extra = {**_DEFAULT_OPTIONS, **options, "hf_token": False, "hf_remote": trust_remote_code}
        pairs = [
            f"{key}={str(value).lower() if isinstance(value, bool) else value}"
            for key, value in extra.items()
        ]
        paths = ["-i", checkpoint.absolute(), "-o", folder / precision, "-c", folder / "cache"]
        commands.append([*map(str, paths), "-p", precision, "-e", "cpu", "--extra_options", *pairs])
    log.info("building %s with the model builder", " and ".join(wanted))
    text = _run(["-c", _RUN_EACH, json.dumps(commands)], folder, {"TRANSFORMERS_VERBOSITY": "warning"})
    if missing := _MISSING_WEIGHTS.search(text):
        raise InputError(
            f"the checkpoint lacks weights, such as {missing[1] or missing[2]}, so they would be random",
            "check that its config.json and its weights belong together",
        )


def tune(fp32: Path, int4: Path, texts: Path) -> None:
    """Round the weights in the folder ``int4`` again. ``texts`` is a JSON list, which may be empty."""
    log.info("rounding the weights on calibration text, and choosing the layers to keep in 8 bits")
    program = ["-m", "airflow_edge_provider.steps.genai.tuning"]
    paths = [str(path.absolute()) for path in (fp32, int4, texts)]
    _run([*program, *paths], int4.parent, _ONE_BLAS_THREAD, remedy=_WITHOUT_TUNING)


def _run(
    arguments: list[str], folder: Path, environment: Mapping[str, str], remedy: str = _WHOLE_CHECKPOINT
) -> str:
    """Run Python, and return what it printed."""
    log_path = folder / "builder.log"
    with worker_lock(), log_path.open("wb") as output:
        code = subprocess.call(
            [sys.executable, *arguments],
            stdin=subprocess.DEVNULL,  # transformers would ask here whether to run a model's code
            stdout=output,
            stderr=output,
            cwd=folder,
            env={**_ENVIRONMENT, **os.environ, **environment},
        )
    text = log_path.read_text(errors="replace")
    if code:
        raise _failure(code, text, tail(log_path), remedy)
    return text


def _failure(code: int, text: str, end: str, remedy: str) -> EdgebenchError:
    if says_no_space(text):
        return TemporaryFolderError.full()
    if code < 0:
        return JobError(
            f"the model builder was killed by signal {-code}, most often for lack of memory",
            "build on a worker with memory for about three times the model in FP32",
        )
    errors = re.findall(r"^[\w.]*(?:Error|Exception): .*", text, re.MULTILINE)
    cause = errors[-1][:500] if errors else end
    if "custom code" in cause:
        return InputError(
            "the model needs its own Python code, which was not run",
            "read that code, and then set trust_remote_code",
        )
    return InputError(f"the model builder failed: {cause}", remedy)
