"""ONNX Runtime on the device, from 1.16 on. It needs numpy, but not the onnx package."""

from __future__ import annotations

import functools
import json
import os
import re
import time
from bisect import bisect_right
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping, Sequence, TypedDict

from ...measure.gpu_telemetry import watch as watch
from ...measure.hardware import module_fingerprint, unusable
from ...protocol import Invoked, Probe, Settings, Subject
from ...task import Task, WorkError, optional, run_error
from . import plugins

if TYPE_CHECKING:
    from ...batches import Feed

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
XNNPACK = "XnnpackExecutionProvider"
NVIDIA = (CUDA, TENSORRT)
_SKIPPED_RUNS = 2
_LAYER_RUNS, _MIN_LAYER_RUNS, _LAYER_S = 30, 3, 1.0
_KERNEL = "_kernel_time"
_CONTROL_FLOW = ("If", "Loop", "Scan")
_NAMED_LAYERS = 5


class SessionOptions(TypedDict, total=False):
    provider: str
    provider_options: Mapping[str, object]
    threads: int
    fallbacks: Mapping[str, Mapping[str, object]]  # providers to try before the CPU, with their options
    environment: Mapping[str, str]
    plugin: plugins.PluginDevice  # where the provider is not built in
    as_written: bool  # run the graph without optimizing it


class _WithModel(SessionOptions):
    model: str


class SessionArgs(_WithModel, total=False):
    custom_ops: list[str]


class OrtSubject(Subject, SessionOptions):
    pass


class NodeTime(TypedDict):
    """One node of a profiled run."""

    name: str
    op_type: str
    provider: str
    ms: float


def fingerprint(settings: Settings) -> str:
    return module_fingerprint("onnxruntime", "onnx", "numpy") + plugins.fingerprint()


def probe(settings: Settings) -> Probe:
    try:
        from importlib import metadata

        import numpy
        import onnxruntime
    except ImportError as error:
        return unusable(error)
    try:
        onnx = metadata.version("onnx")
    except metadata.PackageNotFoundError:
        onnx = None
    details = {"providers": onnxruntime.get_available_providers(), "onnx": onnx, "numpy": numpy.__version__}
    if found := plugins.probe():
        details["plugins"] = found
    return {"version": onnxruntime.__version__, "details": details}


def is_ort_format(path: str | Path) -> bool:
    try:
        with open(path, "rb") as stream:
            return stream.read(8)[4:] == b"ORTM"
    except OSError:  # whoever reads the model says why it cannot be read
        return False


def register_custom_ops(options: Any, paths: Sequence[str | Path]) -> list[str]:
    """Register the libraries, and return why some did not load: they may be for another kind of machine."""
    problems = []
    for path in map(str, paths):
        try:
            options.register_custom_ops_library(path)
        except Exception as error:  # noqa: BLE001 - its exceptions share no narrower base class
            problems.append(str(error).replace(path, Path(path).name))
    if problems and len(problems) == len(paths):
        raise WorkError(
            f"no library of custom_ops loads: {'; '.join(problems)}",
            f"add one that is built for {os.uname().machine} and this ONNX Runtime, "
            "and install the libraries that it needs",
            "input",
        )
    return problems


@functools.lru_cache(maxsize=None)
def _load_cuda_libraries() -> None:
    """Those that pip installed are not on the loader's path. ONNX Runtime can find them from 1.21 on."""
    import onnxruntime

    if hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()


def _import_runtime(subject: SessionArgs) -> Any:
    os.environ.update(subject.get("environment", {}))
    import onnxruntime

    if subject.get("provider") in NVIDIA:
        _load_cuda_libraries()
    if "plugin" in subject:
        plugins.find_device(subject["plugin"])  # which loads its library
    return onnxruntime


def new_session(subject: SessionArgs, profile_prefix: str | None = None) -> Any:
    onnxruntime = _import_runtime(subject)
    provider = subject.get("provider", CPU)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = subject.get("threads") or 0
    options.log_severity_level = 3
    if provider == XNNPACK:  # it has a thread pool of its own, which a second one would compete with
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if is_ort_format(subject["model"]):  # otherwise the file's suffix decides
        options.add_session_config_entry("session.load_model_format", "ORT")
    if subject.get("as_written"):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, profile_prefix
    unloaded = register_custom_ops(options, subject.get("custom_ops", []))
    providers = {provider: subject.get("provider_options") or {}, **subject.get("fallbacks", {})}
    providers.setdefault(CPU, {})
    try:
        if "plugin" in subject:
            plugins.add_provider(options, subject["plugin"], providers[provider])
        listed = None if "plugin" in subject else list(providers.items())
        session = onnxruntime.InferenceSession(subject["model"], options, providers=listed)
    except Exception as error:  # its exceptions share no narrower base class
        text = "; ".join([str(error).replace(subject["model"], "the model"), *unloaded])
        raise load_error(text, onnxruntime.__version__) from error
    session.disable_fallback()
    if provider not in session.get_providers():
        used = session.get_providers()[0].replace(CPU, "the CPU")
        raise WorkError(
            f"{provider} is installed but did not start, and ONNX Runtime would have used {used}",
            "check target_options, and its driver and libraries on the device; the job's log has the reason",
            "input",
        )
    return session


def load_error(text: str, version: str) -> WorkError:
    ir = re.search(r"IR version: (\d+), max supported IR version: (\d+)", text)
    if ir:
        return WorkError(
            f"the model has IR version {ir.group(1)}, and ONNX Runtime {version} reads up to {ir.group(2)}",
            "upgrade onnxruntime on the device, or lower the IR version: edgebench export MODEL --opset 17",
            "input",
        )
    if "bad_alloc" in text or "Failed to allocate" in text:
        return WorkError(f"too little memory to load the model: {text}", "free memory on the device")
    remedy = "use a runtime that has the model's operators and opset, or export it with another opset"
    if re.search(r"\S+:\S+\(-?\d+\) is not a registered function/op", text):  # of a domain that has a name
        remedy = "give the library that has this custom operator in custom_ops (--custom-ops libmy_ops.so)"
    return WorkError(f"ONNX Runtime {version} cannot load the model: {text}", remedy, "input")


def runnable(feed: Feed) -> Feed:
    return {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in feed.items()}


def _run(session: Any, feed: Feed) -> list[Any]:
    try:
        return session.run(None, feed)
    except Exception as error:
        raise run_error(error) from error


def _arrays(name: str, value: Any) -> Feed:
    """An output as arrays. Classical ML gives sequences, and maps from class to score."""
    import numpy as np

    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        return {name: np.asarray([] if value is None else value)}
    if value and isinstance(value[0], dict):
        keys = sorted(value[0])
        scores = np.array([[row[key] for key in keys] for row in value], dtype=np.float32)
        return {name: scores, f"{name}.keys": np.array([keys] * len(value))}
    return {f"{name}.{index}": np.asarray(item) for index, item in enumerate(value)} or {name: np.zeros(0)}


def open_runner(subject: SessionArgs) -> Callable[[Feed], Feed]:
    session = new_session(subject)
    names = [output.name for output in session.get_outputs()]

    def run(feed: Feed) -> Feed:
        values = zip(names, _run(session, runnable(feed)))
        return {key: array for name, value in values for key, array in _arrays(name, value).items()}

    return run


def run_batches(subject: SessionArgs, batches: Iterable[Feed]) -> Iterator[Feed]:
    yield from map(open_runner(subject), batches)


def prepare(subject: OrtSubject) -> Feed:
    from ...batches import Batches

    _import_runtime(subject)  # this is not the model's load time
    return runnable(Batches(Path(subject["inputs"]))[0])


def open_session(subject: SessionArgs, feed: Feed) -> Callable[[], object]:
    return functools.partial(new_session(subject).run, None, feed)


def invoke(task: Task, subject: OrtSubject) -> Invoked:
    subject = task.resolve(subject)
    # Only the layers show what an accelerator took, and a check of the CPU's outputs says nothing of it.
    rows: list[NodeTime] = []
    warnings: list[str] = []
    if subject["accelerated"]:
        with optional("it is unknown which layers the accelerator took", warnings):
            rows = layers(task, subject)
    warnings += cpu_fallback(rows, subject["provider"])[1]
    task.call("drivers.onnxruntime.driver:write_outputs", subject, str(task.out / "outputs.npz"))
    return {"warnings": warnings}


def cpu_fallback(rows: list[NodeTime], provider: str) -> tuple[list[str], list[str]]:
    """The layers that the provider left to the CPU, and a warning of them. It must take at least one."""
    if rows and not any(row["provider"] == provider for row in rows):
        raise WorkError(
            f"{provider} took no layer of the model, so the results would be another provider's",
            "use target cpu, or a precision and static shapes that this provider supports",
            "input",
        )
    fallen = [row["name"] for row in rows if row["provider"] == CPU != provider]
    warnings = []
    for other, title in ((CUDA, "CUDA"), (CPU, "the CPU")):
        if left := [row["name"] for row in rows if row["provider"] == other != provider]:
            names = ", ".join(left[:_NAMED_LAYERS]) + (", ..." if len(left) > _NAMED_LAYERS else "")
            warnings.append(f"{len(left)} of {len(rows)} layers fell back to {title}: {names}")
    return fallen, warnings


def write_outputs(subject: OrtSubject, path: str) -> None:
    from ...batches import Batches, write_batches

    write_batches(Path(path), run_batches(subject, Batches(Path(subject["inputs"]))))


def layers(task: Task, subject: OrtSubject) -> list[NodeTime]:
    return task.call("drivers.onnxruntime.driver:trace_layers", subject)


def trace_layers(subject: OrtSubject) -> list[NodeTime]:
    if subject["provider"] in NVIDIA:
        # A node returns once its kernels are queued. This makes it wait for them, so that they are timed.
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    feed = prepare(subject)
    session = new_session(subject, profile_prefix="trace")
    started = time.monotonic()
    for done in range(_SKIPPED_RUNS + _LAYER_RUNS):
        if done >= _SKIPPED_RUNS + _MIN_LAYER_RUNS and time.monotonic() - started > _LAYER_S:
            break
        _run(session, feed)
    return read_trace(session)


def read_trace(session: Any) -> list[NodeTime]:
    trace = Path(session.end_profiling())
    events = json.loads(trace.read_bytes().decode(errors="replace"), strict=False)
    trace.unlink()
    return summarize_trace(events)


def summarize_trace(events: list[dict[str, Any]]) -> list[NodeTime]:
    """Each node's shortest time in a run: other load adds to single layers, and would be blamed on them.

    A trace is megabytes, so it is reduced before it travels.
    """
    starts = sorted(event["ts"] for event in events if event.get("name") == "model_run")
    skipped = _SKIPPED_RUNS if len(starts) > _SKIPPED_RUNS else 0
    nodes: dict[tuple[str, str, str], list[float]] = {}
    kernels = [event for event in events if event.get("cat") == "Node" and event["name"].endswith(_KERNEL)]
    around: list[tuple[float, list[float]]] = []  # control flow that is under way: its end and its times
    for event in sorted(kernels, key=lambda kernel: (kernel["ts"], -kernel["dur"])):
        run = bisect_right(starts, event["ts"]) - 1 - skipped
        if run < 0:
            continue
        key = (event["name"][: -len(_KERNEL)], event["args"]["op_name"], event["args"]["provider"])
        times = nodes.setdefault(key, [0.0] * (len(starts) - skipped))
        times[run] += event["dur"]
        while around and around[-1][0] <= event["ts"]:
            around.pop()
        if around:  # a body's layers are listed themselves, and must not count twice
            around[-1][1][run] -= event["dur"]
        if key[1] in _CONTROL_FLOW:
            around.append((event["ts"] + event["dur"], times))
    return [
        {"name": name, "op_type": op_type, "provider": provider, "ms": max(min(times), 0) / 1e3}
        for (name, op_type, provider), times in nodes.items()
    ]
