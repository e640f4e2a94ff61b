"""ONNX to TFLite on the worker. No file is kept before it has run in LiteRT and passed the gate."""

from __future__ import annotations

from typing import ClassVar

from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.step import DeviceView, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import agent_errors, require
from airflow_edge_provider.records import Artifact
from airflow_edge_provider.steps.tflite.conversion import Conversion
from airflow_edge_provider.steps.tflite.converter import REQUIREMENTS, Converter
from airflow_edge_provider.steps.tflite.options import TfliteOptions

_METHOD_VERSION = 4  # raise it when cached models must be built again


class TfliteStep(TfliteOptions, Step):
    """Convert an ONNX model to TFLite, and check it in LiteRT against ONNX Runtime."""

    uses_device: ClassVar[bool] = False

    def plan(self, work: Workspace, device: DeviceView) -> Artifact:
        conversion = Conversion.prepare(work, self)
        tools = ["onnx2tf", "ai-edge-litert", *(["ai-edge-quantizer"] if conversion.calibration else [])]
        with Converter(self.python, work.folder()) as converter, agent_errors(where=""):
            # The default environment is pinned, so a cached result needs no environment at all.
            pinned = converter.versions(*tools) if self.python else REQUIREMENTS
            key = conversion.key([_METHOD_VERSION, pinned, self.target])
            if cached := conversion.cached(key):
                return cached

            require("ai_edge_litert", "tflite")
            from airflow_edge_provider.steps.tflite.worker import convert

            conversion.onnx_file  # noqa: B018 - a wrong file is refused before an environment is made
            versions = converter.versions(*tools)
            with worker_lock():
                path, accuracy, details, warnings = convert(conversion, converter, self, key)
        files = {"log": work.add_file(converter.log, "converter.log")}
        details["tools"] = versions
        return conversion.record(key, path, accuracy, details=details, files=files, warnings=warnings)
