"""A variant that the user built with other tools. Nights check it against the model's source."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from airflow_edge_provider.data.pairing import pair_inputs
from airflow_edge_provider.engine.step import DeviceView, ModelRef, Source, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Artifact
from airflow_edge_provider.records.details import Imported
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.steps.artifacts import add_artifact, resolve, take_file
from airflow_edge_provider.urls import without_secrets


class ReadyStep(Step):
    """Take a ready ONNX or TFLite file as a variant of a model."""

    uses_device: ClassVar[bool] = False

    model: ModelRef = Field(description="The model that the file was made from.")
    source: Source | None = Field(None, description="The file. Default: the model itself.")
    precision: str | None = Field(None, description="The precision that the file must have.")

    def plan(self, work: Workspace, device: DeviceView) -> Artifact:
        model = resolve(work, self.model, catalog.READY_FORMATS)
        if self.source is None:
            self._check_precision(f"the source of {model.model}", model.precision)
            return model
        blob, facts = take_file(work, self.source)
        name, model_format = without_secrets(self.source), catalog.format_of(blob.parts[0].name)
        if model_format not in catalog.READY_FORMATS:
            raise InputError(f"{name} is a {model_format} model", "give an ONNX or TFLite file as source")
        self._check_precision(name, facts.precision)
        details = Imported(ready={"name": name, "inputs": pair_inputs(facts, model)})
        return add_artifact(
            work, blob, facts, model=model.model, format=model_format, parents=[model.id], details=details
        )

    def _check_precision(self, name: str, found: str) -> None:
        if self.precision not in (None, found):
            raise InputError(
                f"{name} is {found}, not {self.precision}, and nothing is built from a ready file",
                f"give the variant a file in {self.precision} as its source, or another name or precision",
            )
