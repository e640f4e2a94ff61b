"""ONNX to TFLite. This runs in the converter's own environment on the worker, never on a device."""

from __future__ import annotations

import itertools
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from ...batches import Batches, Feed, write_batches
from ...task import WorkError, crash
from .benchmark import LiteRTSubject
from .driver import Session

TOOLS = ("onnx2tf", "ai-edge-litert", "ai-edge-quantizer")
_UNSUPPORTED = (
    "replace that operator or export with another opset; or profile the ONNX model with ONNX Runtime"
)


def versions() -> dict[str, str | None]:
    return {
        name: next((found.version for found in metadata.distributions(name=name)), None) for name in TOOLS
    }


def to_float32(source: str, sample: Feed, expected: Feed, for_cpu: bool, target: str) -> dict[str, list[int]]:
    """Write a float32 file with the ONNX model's names, order and layout, and with the sample's shapes.

    ``expected`` is ONNX Runtime's result for it. Returns the outputs that needed a transpose, with its axes.
    """
    from . import rewrite

    folder = Path(target).parent
    shapes = {name: list(array.shape) for name, array in sample.items()}
    inputs, outputs = stage(source, shapes, folder / "staged.onnx")
    model = rewrite.load(_run_onnx2tf(folder / "staged.onnx", list(inputs), folder / "onnx2tf"))
    # For an operator that it lacks, onnx2tf may write a custom one, which no LiteRT can run, and exit 0.
    if custom := sorted({code.customCode.decode() for code in model.operatorCodes if code.customCode}):
        lacking = ", ".join(name.replace("ONNX_", "") for name in custom)
        raise WorkError(f"onnx2tf cannot convert the operator {lacking}", _UNSUPPORTED, "input")
    graph = model.subgraphs[0]
    for side, names in (("inputs", inputs), ("outputs", outputs)):
        found = {graph.tensors[index].name.decode(): int(index) for index in getattr(graph, side)}
        if set(found) != set(names):
            lost = ", ".join(names.get(alias, alias) for alias in set(found) ^ set(names))
            raise WorkError(f"onnx2tf changed the model's {side}: {lost}", f"remove unused {side}", "input")
        rewrite.set_interface(model, side, [found[alias] for alias in names], list(names.values()))
    rewrite.save(model, Path(target))

    got = _session(target, list(inputs.values()), list(outputs.values())).run(sample)
    orders = {name: order for name in got if (order := _axes(got[name], expected[name]))}
    if orders:
        tensors = [
            rewrite.transpose_output(model, index, orders[name]) if name in orders else index
            for index, name in zip(graph.outputs, outputs.values())
        ]
        rewrite.set_interface(model, "outputs", tensors, list(outputs.values()))
        rewrite.save(model, Path(target))
    _simplify(Path(target), for_cpu)
    return orders


def _simplify(path: Path, for_cpu: bool) -> None:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    from . import rewrite
    from .simplify import simplify

    # The rewrites go by the tensors' shapes. LiteRT computes those itself, so the file's need not be right.
    model, plain = rewrite.load(path), OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=path.read_bytes(), experimental_op_resolver_type=plain)
    interpreter.allocate_tensors()
    shapes = {details["index"]: details["shape"] for details in interpreter.get_tensor_details()}
    for index, tensor in enumerate(model.subgraphs[0].tensors):
        tensor.shape = shapes.get(index, tensor.shape)
    simplify(model, for_cpu=for_cpu)
    rewrite.save(model, path)


def to_float16(source: str, target: str) -> None:
    from . import rewrite

    model = rewrite.load(Path(source))
    rewrite.halve_weights(model)
    rewrite.save(model, Path(target))


def run(model: str, inputs: list[str], outputs: list[str], samples: str, target: str) -> None:
    write_batches(Path(target), map(_session(model, inputs, outputs).run, Batches(Path(samples))))


def _session(model: str, inputs: list[str], outputs: list[str]) -> Session:
    subject: LiteRTSubject = {"runtime": "litert", "model": model, "inputs": "", "threads": 1}
    return Session({**subject, "input_names": inputs, "output_names": outputs})


def stage(source: str, shapes: dict[str, list[int]], target: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Copy the model with ``give_plain_names``, since onnx2tf rewrites its input file."""
    import onnx

    model = onnx.load(source)
    names = give_plain_names(model, shapes)
    onnx.save(model, str(target))
    return names


def give_plain_names(model: Any, shapes: dict[str, list[int]]) -> tuple[dict[str, str], dict[str, str]]:
    """Rename inputs and outputs, and fix the inputs' shapes. Returns alias -> name for each side.

    onnx2tf renames ``images:0``, and then ignores the option that keeps that input's layout.
    """
    import onnx

    from ..onnxruntime.quantize.graph import all_graphs

    graph = model.graph
    inputs = {f"edgebench_in{i}": name for i, name in enumerate(shapes)}
    outputs = {f"edgebench_out{i}": value.name for i, value in enumerate(graph.output)}
    aliases = {name: alias for alias, name in {**outputs, **inputs}.items()}
    for value in graph.input:
        if value.name in shapes:
            dims = value.type.tensor_type.shape.dim
            del dims[:]
            for size in shapes[value.name]:
                dims.add().dim_value = size
    for scope in all_graphs(graph):
        for value in (*scope.input, *scope.output, *scope.value_info, *scope.initializer):
            value.name = aliases.get(value.name, value.name)
        for names in (side for node in scope.node for side in (node.input, node.output)):
            names[:] = [aliases.get(name, name) for name in names]
    for alias, value in zip(outputs, graph.output):
        if value.name != alias:  # an input that is also an output
            graph.node.append(onnx.helper.make_node("Identity", [value.name], [alias]))
            value.name = alias
    return inputs, outputs


def _run_onnx2tf(staged: Path, inputs: list[str], folder: Path) -> Path:
    log = folder.with_suffix(".log")
    command = [sys.executable, "-m", "onnx2tf", "-i", str(staged), "-o", str(folder)]
    command += ["-v", "warn", "-kat", *inputs]
    with open(log, "wb") as stream:
        code = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream).returncode
    if code < 0:
        raise crash("onnx2tf", code, None)
    # A failed run leaves model files behind, so only the exit code counts.
    if code:
        raise WorkError(
            f"onnx2tf cannot convert the model: {first_error(log.read_text())}", _UNSUPPORTED, "input"
        )
    return folder / f"{staged.stem}_float32.tflite"


def first_error(log: str) -> str:
    """The cause in onnx2tf's output. Its last error only says that the conversion failed."""
    lines = [line.strip() for line in re.sub(r"\x1b\[[0-9;]*m", "", log).splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception|ERROR)\b", line)]
    useful = [line for line in errors if "fast path failed" not in line] or errors or lines[-1:]
    return "\n".join(dict.fromkeys(line[:500] for line in useful[:3]))


def _axes(got: np.ndarray, wanted: np.ndarray) -> list[int] | None:
    """The transpose that restores an output's layout. Values decide, as equal dimensions hide the order."""
    if got.ndim != wanted.ndim or not 3 <= got.ndim <= 5:
        return None
    errors = {
        order: float(np.abs(got.transpose(order).astype(np.float64) - wanted).sum())
        for order in itertools.permutations(range(got.ndim))
        if got.transpose(order).shape == wanted.shape
    }
    best = min(errors, key=errors.__getitem__, default=None)
    as_it_is = errors.get(tuple(range(got.ndim)), np.inf)
    return list(best) if best and errors[best] < as_it_is / 10 else None
