"""What is special to each runtime. Steps reach it through ``runtime_for`` alone."""

from __future__ import annotations

import importlib
from pathlib import PurePath

from airflow_edge_provider.runtimes.base import Runtime

# Artifact format -> folder, whose runtime.py holds RUNTIME.
_FOLDERS = {"onnx": "onnxruntime", "tensorrt": "tensorrt", "tflite": "litert"}
_SUFFIXES = {".engine": "tensorrt", ".plan": "tensorrt", ".trt": "tensorrt", ".tflite": "tflite"}

FORMATS = tuple(_FOLDERS)


def runtime_for(model_format: str) -> Runtime:
    return importlib.import_module(f"{__name__}.{_FOLDERS[model_format]}.runtime").RUNTIME


def format_of(file_name: str) -> str:
    """The format that a file's name promises. Anything unknown is read as ONNX, which then checks it."""
    return _SUFFIXES.get(PurePath(file_name).suffix.lower(), "onnx")
