"""Quantizing as a job: apply one recipe, then run the float and the INT8 model on this device."""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Sequence, TypedDict

from ....measure.state import proc_kilobytes
from ....task import Task, WorkError
from ..driver import SessionArgs, run_batches, runnable
from .recipe import ACCELERATED, Recipe

if TYPE_CHECKING:
    from ....batches import Feed

MODEL, REFERENCE, OUTPUTS = "model.onnx", "reference.npz", "outputs.npz"
_SPARE_BYTES, _COPIES = 2 << 30, 6  # for the activations, and of the weights, in both processes
_MIN_ROUNDS, _MAX_ROUNDS, _TIMING_S = 5, 200, 0.3


class QuantizeArgs(TypedDict):
    model: str
    built: str | None
    calibration: str | None
    validation: str
    recipe: dict[str, Any]  # Recipe.to_dict
    custom_ops: list[str]


def quantize(task: Task, args: QuantizeArgs) -> dict[str, int]:
    """With ``built``, an earlier result is only run again. A build has its own process, to free memory."""
    source, validation = task.file(args["model"]), task.file(args["validation"])
    custom_ops = [task.file(ref) for ref in args["custom_ops"]]
    model = task.file(args["built"]) if args["built"] else task.out / MODEL
    value: dict[str, int] = {}
    write = "drivers.onnxruntime.quantize.run:write_outputs"
    reference = (write, source, None, validation, task.out / REFERENCE, custom_ops)
    with task.worker() as worker:
        beside = not args["built"] and _has_room(source)
        if beside:
            worker.begin(*reference)
        if not args["built"]:
            calibration = args["calibration"] and task.file(args["calibration"])
            task.say(f"quantizing: {Recipe.from_dict(args['recipe'])}")
            value = task.call(
                "drivers.onnxruntime.quantize.run:build",
                source,
                calibration,
                args["recipe"],
                model,
                custom_ops,
            )
            task.keep(MODEL)
        task.say("running the float and the quantized model on the validation data")
        if not beside:
            worker.begin(*reference)
        worker.result()
        worker.call(write, model, args["recipe"]["kind"], validation, task.out / OUTPUTS, custom_ops)
    return value


def _has_room(source: Path) -> bool:
    """Whether the float model can run while it is quantized. Its weights may lie beside it."""
    size = sum(path.stat().st_size for path in source.parent.rglob("*"))
    available = proc_kilobytes("/proc/meminfo", "MemAvailable") or 0
    return available * 1024 > _SPARE_BYTES + _COPIES * size


def build(
    source: str, calibration: str | None, values: dict[str, Any], path: str, custom_ops: list[str]
) -> dict[str, int]:
    from ....batches import Batches
    from .build import Quantizer

    recipe = Recipe.from_dict(values)
    batches = Batches(Path(calibration)) if calibration else []
    quantizer = Quantizer(Path(source), batches, Path.cwd(), list(map(Path, custom_ops)), recipe.kind)
    return {"int8_layers": quantizer.build(recipe, Path(path))}


def write_outputs(model: str, kind: str | None, inputs: str, path: str, custom_ops: list[str]) -> None:
    from ....batches import Batches, write_batches

    outputs = run_model(Path(model), kind, Batches(Path(inputs)), list(map(Path, custom_ops)))
    write_batches(Path(path), outputs)


def run_model(
    model: Path, kind: str | None, batches: Iterable[Feed], custom_ops: Sequence[Path] = ()
) -> Iterator[Feed]:
    """The outputs of a model that this kind of recipe built, or with ``None`` of the float model."""
    run = _simulate if kind in ACCELERATED else run_batches
    try:
        yield from run({"model": str(model), "custom_ops": list(map(str, custom_ops))}, batches)
    except WorkError as error:
        if kind is None:
            raise
        raise WorkError(
            f"the quantized model does not run: {error}",
            "keep the node that it names in float with exclude_nodes",
        ) from error


def _simulate(subject: SessionArgs, batches: Iterable[Feed]) -> Iterator[Feed]:
    """Round as the Q/DQ nodes say, and compute in float: the CPU's INT8 kernels have flaws of their own."""
    import onnxruntime

    from .graph import open_session

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = open_session(Path(subject["model"]), options, list(map(Path, subject["custom_ops"])))
    names = [output.name for output in session.get_outputs()]
    for batch in batches:
        yield dict(zip(names, session.run(None, runnable(batch))))


def speed_ratio(slower: Callable[[], object], faster: Callable[[], object]) -> float:
    """The two take turns, and are timed by this thread's CPU time, which other work hardly disturbs."""
    ratios: list[float] = []
    until = time.monotonic() + _TIMING_S
    while len(ratios) <= _MIN_ROUNDS or (len(ratios) < _MAX_ROUNDS and time.monotonic() < until):
        costs = []
        for run in (slower, faster):
            started = time.thread_time_ns()
            run()
            costs.append(max(time.thread_time_ns() - started, 1))
        ratios.append(costs[0] / costs[1])
    return round(statistics.median(ratios[1:]), 3)  # the first is the warm-up
