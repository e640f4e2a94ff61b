"""A model file's metadata, as Ultralytics writes it into ONNX and TFLite files, and our export too."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from contextlib import suppress

from airflow_edge_provider.data.options import is_hub_id
from airflow_edge_provider.errors import as_utf8
from airflow_edge_provider.records.details import Stated

HUB_ID = "huggingface_id"
_MAX_NAMES_CHARACTERS = 12_000  # the record travels through XCom
_TWO_SIZES = re.compile(r"[\[(]([1-9]\d{0,3}), *([1-9]\d{0,3})[\])]")


def stated_details(metadata: Mapping[str, str]) -> Stated:
    details: Stated = {"stated_task": metadata["task"][:100]} if metadata.get("task") else {}
    with suppress(ValueError, SyntaxError, LookupError, TypeError, RecursionError, MemoryError):
        names = ast.literal_eval(metadata["names"][:_MAX_NAMES_CHARACTERS])  # a longer one does not parse
        if isinstance(names, dict):
            names = {int(index): name for index, name in names.items()}  # JSON's keys are text
        if isinstance(names, list | dict) and names:
            details["class_names"] = [as_utf8(str(names[index])) for index in range(len(names))]
    if is_hub_id(source := metadata.get(HUB_ID, "")) and "/" in source:  # never a path on this machine
        details["tokenizer"] = source
    if head := metadata.get("head"):
        details["stated_head"] = head[:100]
    if size := _TWO_SIZES.fullmatch(metadata.get("imgsz", "")):
        details["image_size"] = [int(size[1]), int(size[2])]
    if (shape := _TWO_SIZES.fullmatch(metadata.get("kpt_shape", ""))) and shape[2] in ("2", "3"):
        details["keypoint_shape"] = [int(shape[1]), int(shape[2])]
    return details
