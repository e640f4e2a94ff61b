"""The flags of the classic benchmark_model, and the checks on what it did. The same on boards and phones."""

from __future__ import annotations

import ast
import struct
import zipfile
from pathlib import Path
from typing import Any, Sequence, TypedDict

from ...protocol import Pace, Process, Subject
from ...task import WorkError
from .log import OperatorTime, Replacement, Report, parse

MIN_RUNS = 10
MAX_PROCESS_S = 30
CLASSIC_REMEDY = "use the classic TFLite benchmark_model, built with that delegate (see docs/litert.md)"
# Older builds lack these. They run the first subgraph anyway, and layers are then counted from the log.
_OPTIONAL_FLAGS = {"signature_to_run_for", "export_model_runtime_info", "model_runtime_info_output_file"}
_DELEGATE_NAMES = {"gpu": "GPU", "nnapi": "NNAPI", "external": "EXTERNAL"}
_SIGNALS = {4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 9: "SIGKILL", 11: "SIGSEGV"}

Shape = Sequence[int]


class LiteRTSubject(Subject, total=False):
    input_names: list[str]
    output_names: list[str]
    signature: str  # only of a model that has several
    threads: int
    cores: str  # for a phone: big, little or a list
    delegate: str | None  # None is XNNPACK
    library: str | None  # of an external delegate
    options: dict[str, Any]  # the user's, for the delegate


class Delegation(TypedDict, total=False):
    complete: bool
    replaced: list[Replacement]
    refusals: list[str]


class LiteRTProcess(Process, total=False):
    delegation: Delegation


class Layers(TypedDict, total=False):
    """The rows of a profiled pass, or why there are none: the timed runs stand without them."""

    rows: list[OperatorTime]
    runtime_info: str | None  # a file among the item's outputs
    problem: str


def unpack_batch(inputs: Path, batch: int, names: Sequence[str], folder: Path) -> list[tuple[Path, Shape]]:
    """One batch as the raw files that the program reads. A Device Farm host has no numpy."""
    unpacked = []
    with zipfile.ZipFile(inputs) as archive:
        for position, name in enumerate(names):
            with archive.open(f"{batch}/{name}.npy") as member:
                length_format = "<H" if member.read(8)[6] == 1 else "<I"
                (length,) = struct.unpack(length_format, member.read(struct.calcsize(length_format)))
                header = ast.literal_eval(member.read(length).decode())
                path = folder / f"input{position}.bin"
                path.write_bytes(member.read())
            unpacked.append((path, header["shape"]))
    return unpacked


def model_flags(subject: LiteRTSubject, graph: str, inputs: Sequence[tuple[str, Shape]]) -> list[str]:
    """What to run, and on what. File names must be free of commas and colons."""
    flags = [f"--graph={graph}", f"--num_threads={subject['threads']}"]
    if subject.get("signature"):
        flags.append(f"--signature_to_run_for={subject['signature']}")
    shapes = ":".join(",".join(map(str, shape)) for _, shape in inputs)
    # The program cannot be told the shape of a lone scalar, and gives that input a random value.
    if shapes:
        # Inputs are matched by position, and real names may hold the characters that separate them.
        flags += [
            "--input_layer=" + ",".join(f"i{n}" for n in range(len(inputs))),
            f"--input_layer_shape={shapes}",
            "--input_layer_value_files=" + ",".join(f"i{n}:{file}" for n, (file, _) in enumerate(inputs)),
        ]
    options = {k: str(v).lower() if isinstance(v, bool) else v for k, v in subject["options"].items()}
    if subject["delegate"] == "external":
        flags.append(f"--external_delegate_path={subject['library']}")
        if options:
            flags.append("--external_delegate_options=" + ";".join(f"{k}:{v}" for k, v in options.items()))
        return flags
    if subject["delegate"]:
        flags.append(f"--use_{subject['delegate']}=true")
    return flags + [f"--{key}={value}" for key, value in options.items()]


def timing_flags(pace: Pace) -> list[str]:
    if "runs" in pace:
        return [f"--num_runs={pace['runs']}", "--min_secs=0"]
    least, most = pace["seconds"], max(pace["seconds"], MAX_PROCESS_S)
    return [
        f"--num_runs={MIN_RUNS}",
        f"--min_secs={least:g}",
        f"--max_secs={most:g}",
    ]


def layer_flags(info_file: str) -> list[str]:
    return [
        *timing_flags({"seconds": 1}),
        "--enable_op_profiling=true",
        "--export_model_runtime_info=true",
        f"--model_runtime_info_output_file={info_file}",
    ]


def checked(subject: LiteRTSubject, text: str, code: int) -> Report:
    """The report of a process that ran the model where it was told to; or else an error."""
    report = parse(text)
    # The program only warns about a flag that it does not know, and then measures something else.
    if unknown := [flag for flag in report.unknown_flags if flag not in _OPTIONAL_FLAGS]:
        remedy = CLASSIC_REMEDY if set(unknown) - set(subject["options"]) else "correct target_options"
        raise WorkError(f"benchmark_model does not know --{', --'.join(unknown)}", remedy, "input")
    if code or report.summary is None:
        raise _failure(report, text, code)
    name = _DELEGATE_NAMES.get(subject["delegate"] or "")
    if name and (report.rolled_back or not report.kernels.get(name)):
        reasons = "".join(f"\n  {line}" for line in (report.refusals or report.errors)[:10])
        remedy = "use target cpu, or replace the operators that the delegate refuses"
        if name == "NNAPI":
            remedy = (
                "Android 15 deprecates NNAPI, and many phones have no driver for it: name the NPU vendor's "
                f"delegate as library in target_options. Or {remedy}"
            )
        cause = f"the {name} delegate took no layer, so the model would be timed on the CPU{reasons}"
        raise WorkError(cause, remedy, "input")
    return report


def _failure(report: Report, text: str, code: int) -> WorkError:
    said = "\n".join(report.errors[-8:] or text.strip().splitlines()[-8:])
    number = -code if code < 0 else code - 128  # a shell reports a signal as 128 + its number
    if 0 < number < 32:
        name = _SIGNALS.get(number, f"signal {number}")
        remedy = (
            "use a smaller model or batch" if number == 9 else "try target cpu, or another benchmark_model"
        )
        return WorkError(f"benchmark_model crashed with {name}:\n{said}", remedy, "crashed")
    if code == 0:
        return WorkError(f"benchmark_model printed no timings:\n{said}", CLASSIC_REMEDY, "input")
    return WorkError(
        f"benchmark_model failed with exit code {code}:\n{said}",
        "check that this build fits the device and has the model's operators; try target cpu",
    )
