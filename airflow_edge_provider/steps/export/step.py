"""From a PyTorch, TensorFlow or ONNX model to a checked ONNX artifact."""

from __future__ import annotations

from typing import ClassVar

from airflow_edge_provider.engine.step import DeviceView, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.records import Artifact
from airflow_edge_provider.steps.commits import commit_of
from airflow_edge_provider.steps.export.options import ExportOptions
from airflow_edge_provider.steps.export.source import identify


class ExportStep(ExportOptions, Step):
    """Export a model to ONNX, and check every output against the source."""

    uses_device: ClassVar[bool] = False

    def plan(self, work: Workspace, device: DeviceView) -> Artifact:
        source = identify(work, self)
        named = self.model_factory or self.model
        if named and not isinstance(named, dict) and (commit := commit_of(named)):
            work.labels = work.labels.model_copy(update={"found_commit": commit})
        if source.kind == "onnx":
            from airflow_edge_provider.steps.export.onnx_file import export_onnx

            return export_onnx(work, self, source)
        if source.kind == "tflite":
            from airflow_edge_provider.steps.export.tflite_file import export_tflite

            return export_tflite(work, self, source)
        from airflow_edge_provider.steps.export.framework import export_framework

        return export_framework(work, self, source)
