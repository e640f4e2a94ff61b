"""The heads of a detector and of a file that other tools made from it, which may have another.

Ultralytics' TFLite files, for one, give fractions of the image where its ONNX files give pixels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from airflow_edge_provider.accuracy.heads.base import THRESHOLD, Clues, Detections
from airflow_edge_provider.accuracy.heads.choose import LEAD, candidates, with_units_seen
from airflow_edge_provider.accuracy.heads.decoder import HeadDecoder
from airflow_edge_provider.accuracy.overlaps import iou
from airflow_edge_provider.errors import InputError

_SAME_OBJECT = 0.5  # IoU


def pair_heads(source: HeadDecoder, of_source: Clues, of_file: Clues) -> tuple[HeadDecoder, HeadDecoder]:
    """Each side's decoder. The file keeps its source's layout unless another clearly finds the same objects.

    So damage is never explained away by a layout, and a ruined file is still read as its source is.
    """
    options = []
    if kept := _in_own_units(source, of_source, of_file):
        source = kept[0]
        options.append(kept[1])
    task = source.task if source.task != "detection" or of_file.task is None else of_file.task
    for found in candidates(replace(of_file, task=task)):
        head = found.head.boxes_only() if source.task == "detection" else found.head
        decoder = HeadDecoder(found.layout, head, of_file)
        if decoder.task == source.task and len({decoder.class_count, source.class_count} - {None}) < 2:
            options.append(decoder)
    if len(options) < 2:
        return source, next(iter(options), source)
    expected = list(_objects(source, of_source))
    shares = [_share_found(expected, _objects(decoder, of_file)) for decoder in options]
    best = int(np.argmax(shares))
    return source, options[0 if kept and shares[best] < shares[0] + LEAD else best]


def _in_own_units(
    source: HeadDecoder, of_source: Clues, of_file: Clues
) -> tuple[HeadDecoder, HeadDecoder] | None:
    """The source's layout for both. ``None`` where the file's shapes do not fit it."""
    try:
        own = HeadDecoder(source.name, source.head, of_file)
    except InputError:
        return None
    if not (source.fits(of_file.runs[0]) and all(map(own.fits, of_file.runs))):
        return None
    heads = with_units_seen(source, of_source), with_units_seen(own, of_file)
    if heads[0] == heads[1]:
        return source, own
    return HeadDecoder(source.name, heads[0], of_source), HeadDecoder(source.name, heads[1], of_file)


def _objects(decoder: HeadDecoder, clues: Clues) -> Iterator[Detections]:
    for run in clues.runs:
        samples = getattr(run, "samples", None) or decoder.samples(run)
        yield from (each.found for each in decoder.decode(run, [None] * samples, THRESHOLD))


def _share_found(expected: Sequence[Detections], found: Iterator[Detections]) -> float:
    """Of both sides' objects: those that the other side has too."""
    met = total = 0
    for ours, theirs in zip(expected, found, strict=False):
        same = iou(ours.boxes[:, None], theirs.boxes[None]) >= _SAME_OBJECT
        same &= ours.classes[:, None] == theirs.classes
        met += int(same.any(0).sum() + same.any(1).sum())
        total += sum(same.shape)
    return met / max(total, 1)
