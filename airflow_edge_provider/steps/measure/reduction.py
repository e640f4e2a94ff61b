"""How a model's outputs can be cut down on the device, where a whole data set's would be too large."""

from __future__ import annotations

from collections.abc import Iterable

from airflow_edge_provider.accuracy.compare import read_as
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.accuracy.heads.decoder import HeadDecoder
from airflow_edge_provider.accuracy.tasks.detection import MAP_FLOOR
from airflow_edge_provider.accuracy.tasks.segmentation import class_axis
from airflow_edge_provider.agent.batches import Outputs
from airflow_edge_provider.agent.reduce import Reduction, reduced
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.shapes import fits
from airflow_edge_provider.records import Code, Meaning, Message, message

# A check reads what outputs mean from the first 32 MiB of their values.
_EXAMPLE_BYTES = 36 << 20


def choose_reduction(
    outputs: Iterable[Outputs], options: AccuracyOptions, data: Dataset, settled: Meaning | None = None
) -> Reduction | None:
    """From the source model's first outputs. ``None`` unless the task is sure and needs only a part."""
    if options.metric or options.states_value_limits:  # the user's own limits are on the values
        return None
    first, size = [], 0
    for run in outputs:
        if all(array.ndim < 3 for array in run.values()):  # neither anchors nor a map
            return None
        first.append(run)
        size += sum(array.nbytes for array in run.values())
        if size > _EXAMPLE_BYTES and len(first) > 1:
            break
    reading = read_as(first, options, data, settled)
    if reading.unsure or len(reading.outputs) != 1:
        return None
    (name,), decoder = reading.outputs, reading.decoder
    values = first[0][name]
    own = next((spec for spec in data.outputs if spec.name == name), None)
    if not own or (own.shape and not fits(values.shape[1:], own.shape[1:])):
        return None  # a ready file with another head
    if first[0].axes[name] != 0 or values.dtype.kind != "f":
        return None
    if isinstance(decoder, HeadDecoder) and decoder.name in ("yolo", "yolox"):
        axis = 1 if decoder.head.columns_first else 2
        columns = decoder.columns("objectness" if decoder.head.objectness else "scores")
        scores = columns.indices(values.shape[axis])[:2]
        floor = MAP_FLOOR * 0.9  # clear of rounding
        return Reduction(
            kind="anchors", output=name, axis=axis, scores=scores, floor=floor, whole_batches=len(first)
        )
    if reading.task == "segmentation" and values.ndim == 4 and values.shape[axis := class_axis(values)] > 1:
        reduction = Reduction(kind="classes", output=name, axis=axis, scores=(0, 0), floor=0, whole_batches=0)
        maps = (Outputs(reduced(run, reduction, 0), run.axes, run.samples) for run in first)
        return reduction if read_as(maps, options, data).task == reading.task else None
    return None


def warning_of(reduction: Reduction) -> Message:
    """What the record's outputs lack, and what its check could not see."""
    name = reduction["output"]
    kept = (
        "only each pixel's class was kept, so its scores were not compared"
        if reduction["kind"] == "classes"
        else f"anchors that score under {MAP_FLOOR:g} were zeroed, so its cosine and differences mean little"
    )
    text = f"output {name!r} was too large to keep whole: {kept}; with max_samples, fewer samples stay whole"
    return message(Code.UNPROVEN, text, name)
