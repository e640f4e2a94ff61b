"""LiteRT on a board or a worker: its Python interpreter for timing, and benchmark_model for layers.

Inputs and outputs are matched with ``input_names`` and ``output_names`` by position.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import shutil
import tempfile
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator

from ...measure.hardware import module_fingerprint, unusable
from ...protocol import Invoked, Probe, Settings
from ...task import Task, WorkError
from . import benchmark
from .benchmark import Layers, LiteRTSubject

if TYPE_CHECKING:
    from ...batches import Feed

# LiteRT, and its former name, which is the only one with wheels for some boards.
_PACKAGES = ("ai_edge_litert", "tflite_runtime")
# The signs of resource variables in the main graph. CALL_ONCE initializes those that only a subgraph uses.
_RESOURCE_OPERATORS = {"VAR_HANDLE", "CALL_ONCE"}


def _benchmark_model(settings: Settings) -> str | None:
    return shutil.which(os.path.expanduser(settings.get("benchmark_model_path") or "benchmark_model"))


def fingerprint(settings: Settings) -> str:
    program = _benchmark_model(settings)
    return repr([module_fingerprint(*_PACKAGES), program, program and os.stat(program).st_mtime_ns])


def probe(settings: Settings) -> Probe:
    try:
        package = _api().__name__.split(".")[0]
    except ImportError as error:
        return unusable(error, 'with Python 3.11 or older: pip install tflite-runtime "numpy<2"')
    details = {"package": package, "benchmark_model": _benchmark_model(settings)}
    return {"version": importlib.import_module(package).__version__, "details": details}


def _api() -> Any:
    package = next((name for name in _PACKAGES if importlib.util.find_spec(name)), _PACKAGES[0])
    return importlib.import_module(f"{package}.interpreter")


@contextmanager
def _refusals() -> Iterator[None]:
    remedy = "check the input shapes, or upgrade ai-edge-litert; custom and Flex operators are not available"
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise WorkError(f"LiteRT cannot run the model: {error}", remedy, "input") from error


class Session:
    def __init__(self, subject: LiteRTSubject) -> None:
        self._subject = subject
        self._load()

    def _load(self) -> None:
        subject, api = self._subject, _api()
        self.interpreter: Any = None  # an accelerator may serve only one delegate at a time
        options: dict[str, object] = {"num_threads": subject["threads"]}
        if library := subject.get("library"):
            path = os.path.expanduser(library)
            try:
                options["experimental_delegates"] = [api.load_delegate(path, subject["options"])]
            except (OSError, ValueError, AttributeError) as error:
                remedy = "correct library in target_options; it is a path on the device"
                raise WorkError(f"the delegate {path} does not load: {error}", remedy, "input") from error
        with _refusals():
            self.interpreter = api.Interpreter(subject["model"], **options)
        # The default delegate joins only when tensors are allocated, so any that is here now is the user's.
        if library and "DELEGATE" not in self._operators():
            raise WorkError(
                f"the delegate {library} took no layer, so the model would run on the CPU",
                "use target cpu, or give the delegate a model that it supports (often INT8)",
                "input",
            )
        self._inputs = self.interpreter.get_input_details()
        self._outputs = [output["index"] for output in self.interpreter.get_output_details()]
        self._shapes: list[tuple[int, ...]] | None = None

    def feed(self, feed: Feed) -> None:
        arrays = [feed[name] for name in self._subject["input_names"]]
        shapes = [array.shape for array in arrays]
        with _refusals():
            if shapes != self._shapes:
                for details, shape in zip(self._inputs, shapes):
                    if self._shapes or tuple(details["shape"]) != shape:
                        self.interpreter.resize_tensor_input(details["index"], shape, strict=True)
                self.interpreter.allocate_tensors()
                self._shapes = shapes
            for details, array in zip(self._inputs, arrays):
                self.interpreter.set_tensor(details["index"], array.astype(details["dtype"], copy=False))

    def run(self, feed: Feed) -> Feed:
        """The outputs from the model's initial state, whatever ran before."""
        if self._shapes is not None:
            self._reset_state()
        self.feed(feed)
        with _refusals():
            self.interpreter.invoke()
        return dict(zip(self._subject["output_names"], map(self.interpreter.get_tensor, self._outputs)))

    def _reset_state(self) -> None:
        if self._has_resources:
            self._load()  # LiteRT has no call that resets resource variables
        else:
            self.interpreter.reset_all_variables()

    @cached_property
    def _has_resources(self) -> bool:
        return not _RESOURCE_OPERATORS.isdisjoint(self._operators())

    def _operators(self) -> list[str]:
        return [operator["op_name"] for operator in self.interpreter._get_ops_details()]


def prepare(subject: LiteRTSubject) -> Feed:
    from ...batches import Batches

    _api()
    return Batches(Path(subject["inputs"]))[0]


def open_session(subject: LiteRTSubject, feed: Feed) -> Callable[[], object]:
    session = Session(subject)
    session.feed(feed)
    return session.interpreter.invoke


def open_runner(subject: LiteRTSubject) -> Callable[[Feed], Feed]:
    return Session(subject).run


def run_batches(subject: LiteRTSubject, target: str) -> None:
    from ...batches import Batches, write_batches

    write_batches(Path(target), map(open_runner(subject), Batches(Path(subject["inputs"]))))


def invoke(task: Task, subject: LiteRTSubject) -> Invoked:
    task.call("drivers.litert.driver:run_batches", task.resolve(subject), str(task.out / "outputs.npz"))
    return {}


def layers(task: Task, subject: LiteRTSubject) -> Layers:
    program = _benchmark_model(task.settings)
    if program is None:
        named = task.settings.get("benchmark_model_path")
        why = f"{named} is not an executable file" if named else "the device has no benchmark_model"
        return {"problem": f"{why}; set benchmark_model_path to get them"}
    folder = Path(tempfile.mkdtemp(dir=task.scratch))
    (folder / "model.tflite").symlink_to(subject["model"])
    inputs = benchmark.unpack_batch(Path(subject["inputs"]), 0, subject["input_names"], folder)
    info = task.out / f"{folder.name}.pb"
    flags = benchmark.model_flags(subject, "model.tflite", [(path.name, shape) for path, shape in inputs])
    log = folder / "benchmark_model.log"
    try:
        with open(log, "wb") as stream:
            command = [os.path.abspath(program), *flags, *benchmark.layer_flags(str(info))]
            code = task.spawn(command, stream, cwd=folder).wait()
        report = benchmark.checked(subject, log.read_text(errors="replace"), code)
    except (OSError, WorkError) as error:
        return {"problem": str(error)}
    return {"rows": report.rows, "runtime_info": info.name if info.exists() else None}
