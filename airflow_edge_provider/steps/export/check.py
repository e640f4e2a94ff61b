"""The check of an exported model: the inputs that it is tried on, and the verdict."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from airflow_edge_provider.accuracy.equivalence import check_equivalence, describe_equivalence
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.agent.task import WorkError
from airflow_edge_provider.data.shapes import is_batch, show
from airflow_edge_provider.errors import EdgebenchError, RejectedError
from airflow_edge_provider.records import Accuracy, TensorSpec
from airflow_edge_provider.records.details import Exported
from airflow_edge_provider.runtimes.onnxruntime.session import run_batches
from airflow_edge_provider.steps.export.process import FrameworkError
from airflow_edge_provider.steps.onnx_model import remedy_in_source

Run = Callable[[Feed], Feed]
DIFFERS_FROM_SOURCE = "the ONNX model differs from its source"
MAX_CHECK_RUNS = 16
_WAVEFORM = "input_values"  # what Hugging Face calls it


@dataclass(frozen=True)
class Case:
    """One input, and what the source makes of it."""

    feed: Feed
    expected: Feed
    resized: bool = False

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: list(array.shape) for name, array in self.feed.items()}


@dataclass
class Checked:
    """What a check adds to the artifact's record."""

    accuracy: Accuracy | None = None
    warnings: list[str] = field(default_factory=list)
    details: Exported = field(default_factory=Exported)


class SecondSizeError(RejectedError):
    """The model is right at the size that it was exported with, and only there."""


def accepted(run: Run, feeds: Iterable[Feed], *, resized: bool = False) -> Case | None:
    """The first of these inputs that the source does not refuse, as a U-Net refuses odd sizes."""
    for feed in feeds:
        with suppress(EdgebenchError, FrameworkError, WorkError):
            return Case(feed, run(feed), resized)
    return None


def resized_cases(feed: Feed, specs: Sequence[TensorSpec], run: Run) -> tuple[list[Case], list[str]]:
    """Cases at a second batch size, and at a second size of the other dynamic axes; and warnings."""
    dynamic = [
        (spec, axis)
        for spec in specs
        for axis, size in enumerate(spec.shape or ())
        if not isinstance(size, int)
    ]
    cases, warnings = [], []
    for batch in (True, False):
        axes = [(spec.name, axis) for spec, axis in dynamic if is_batch(spec, axis) == batch]
        if axes and (case := accepted(run, _other_sizes(feed, axes), resized=True)):
            cases.append(case)
        elif axes:
            listed = ", ".join(f"{name}[{axis}]" for name, axis in axes)
            warnings.append(
                f"the source refused every second size tried for {listed}, so only one was checked"
            )
    return cases, warnings


def fixed_length_warning(feed: Feed, specs: Sequence[TensorSpec], run: Run) -> list[str]:
    """Where the file takes one length of tokens or sound, and the source takes others too."""
    sequences = [
        (spec, axis)
        for spec in specs
        if len(spec.shape or ()) == 2 and (feed[spec.name].dtype.kind in "iu" or spec.name == _WAVEFORM)
        for axis, size in enumerate(spec.shape or ())
        if isinstance(size, int) and not is_batch(spec, axis)
    ]
    if not sequences:
        return []
    first, axis = sequences[0]
    length = feed[first.name].shape[axis]
    # Masks and positions have the same length.
    names = [name for name, array in feed.items() if array.shape[axis : axis + 1] == (length,)]
    if not accepted(run, _other_sizes(feed, [(name, axis) for name in names])):
        return []
    axes = {name: {1 - axis: "batch", axis: "sequence"} for name in names}
    return [
        f"the sequence length of {', '.join(names)} is fixed at the example's {length}. For any length, give "
        f"dynamic_axes {json.dumps(axes)}; to keep it without this warning, name only the batch there"
    ]


def with_random_floats(feed: Feed) -> Feed:
    """Examples are often all zeros, on which a wrong graph can look right."""
    generator = np.random.default_rng(1)
    return {
        name: generator.standard_normal(array.shape).astype(array.dtype)
        if array.dtype.kind == "f" and array.ndim
        else array
        for name, array in feed.items()
    }


def resize(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Cut or repeated to this shape, so that token ids and masks stay valid."""
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = np.take(array, np.arange(size), axis=axis, mode="wrap")
    return array


def check_model(
    path: Path,
    input_names: Sequence[str],
    cases: Sequence[Case],
    tolerance: float,
    *,
    verified: bool,
    custom_ops: Sequence[Path] = (),
    difference: str = DIFFERS_FROM_SOURCE,
) -> Accuracy:
    """The figures over all cases, or ``RejectedError``. The resized cases must come last.

    ``difference`` is how the error describes outputs that differ.
    """
    results = run_batches(
        path, ({name: case.feed[name] for name in input_names} for case in cases), custom_ops
    )
    pairs = []
    for case in cases:
        where = " at a second size, " + ", ".join(
            f"{name} {show(shape)}" for name, shape in case.shapes.items()
        )
        fixed = "fix those axes with dynamic_axes, or keep Python numbers out of the model's size arithmetic"
        try:
            pairs.append((case.expected, next(results)))
        except EdgebenchError as error:
            if case.resized:
                raise SecondSizeError(f"the ONNX model fails{where}: {error.cause}", fixed) from error
            raise RejectedError(
                f"the ONNX model does not run: {error.cause}",
                "use types and operators that ONNX Runtime has on the CPU, or another opset; "
                "give the library of a custom operator as custom_ops",
            ) from error
        one = check_equivalence(pairs[-1:], tolerance, verified=verified)
        if not one.passed:
            found = f"{'; '.join(one.reasons)} ({describe_equivalence(one)})"
            if not case.resized and (remedy := remedy_in_source(one, [])):
                raise RejectedError(f"the ONNX model cannot be checked: {found}", remedy)
            if case.resized:
                raise SecondSizeError(f"{difference}{where}: {found}", fixed)
            raise RejectedError(
                f"{difference}: {found}",
                "look for randomness, state or branches on tensor values; raise tolerance if it is rounding",
            )
    return check_equivalence(pairs, tolerance, verified=verified)


def _other_sizes(feed: Feed, axes: Sequence[tuple[str, int]]) -> Iterator[Feed]:
    changes: list[Callable[[int], int]] = [
        lambda n: n + (n // 32 | 1),  # an odd step, and for a waveform more than one frame
        lambda n: n * 2,
        lambda n: n // 2,
        lambda n: n - 1,
    ]
    generator = np.random.default_rng(2)
    for change in changes:
        other = dict(feed)
        for name in dict.fromkeys(name for name, _ in axes):
            array = feed[name]
            shape = [change(size) if (name, axis) in axes else size for axis, size in enumerate(array.shape)]
            if not (all(shape) and array.size) or tuple(shape) == array.shape:
                break
            other[name] = resize(array, shape)
            if array.dtype.kind == "f" and "mask" not in name.lower():
                # Identical rows would hide a graph that mixes up samples.
                other[name] = (other[name] * generator.uniform(0.5, 1, shape)).astype(array.dtype)
        else:
            yield other
