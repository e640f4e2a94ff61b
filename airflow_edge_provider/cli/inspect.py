"""``inspect``: what an ONNX or TFLite model takes, gives and is made of. It writes nothing to the store."""

from __future__ import annotations

import shutil
import sys
import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from airflow_edge_provider.cli.output import print_json, print_line, print_pairs, print_table
from airflow_edge_provider.cli.settings import JsonOption, ProjectOption, StoreOption
from airflow_edge_provider.data.shapes import show
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import require
from airflow_edge_provider.onnx_graph import graph
from airflow_edge_provider.records import Artifact
from airflow_edge_provider.runtimes.litert.model import read_contents
from airflow_edge_provider.scratch import scratch_folder
from airflow_edge_provider.settings import open_store
from airflow_edge_provider.steps.artifacts import resolve


def inspect(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An ONNX or TFLite file or URL, a record id, or latest.")
    ],
    netron: Annotated[bool, typer.Option("--netron", help="Open the graph in Netron, until Ctrl-C.")] = False,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's inputs, outputs, opset, parameters and operators."""
    viewer = require("netron", "netron") if netron else None
    with scratch_folder() as scratch:
        work = Workspace(open_store(store, project), scratch)
        artifact = resolve(work, model, ["onnx", "tflite"])
        summary = _summary(artifact, work.path(artifact.files["model"]))
        if as_json:
            print_json(summary)
        else:
            _print(artifact, summary)
        if viewer:
            _serve(viewer, work, artifact)


def _summary(artifact: Artifact, path: Path) -> dict[str, Any]:
    known = {"model", "precision", "sha256", "size_bytes", "input_specs", "output_specs"}
    summary = artifact.model_dump(mode="json", include=known)
    if artifact.format == "tflite":
        return summary | read_contents(path) | {"quantization": artifact.details["quantization"]}
    model = graph.load_graph(path)
    operators = graph.operator_counts(model)
    return summary | {
        "opset": graph.opset_of(model),
        "opsets": {opset.domain or "ai.onnx": opset.version for opset in model.opset_import},
        "ir_version": model.ir_version,
        "producer": f"{model.producer_name} {model.producer_version}".strip() or None,
        "parameters": graph.parameter_count(model),
        "nodes": operators.total(),
        "operators": dict(operators.most_common()),
        "external_weights": [part.name for part in artifact.files["model"].parts[1:]],
    }


def _print(artifact: Artifact, summary: dict[str, Any]) -> None:
    opsets = (
        f"{name} {version}".removeprefix("ai.onnx ") for name, version in summary.get("opsets", {}).items()
    )
    print_pairs(
        {
            "model": artifact.model,
            "precision": artifact.precision,
            "size": f"{artifact.size_bytes / 1e6:,.2f} MB",
            "external weights": ", ".join(summary.get("external_weights", [])),
            "opset": ", ".join(opsets),
            "IR version": summary.get("ir_version"),
            "producer": summary["producer"],
            "parameters": f"{summary['parameters']:,}",
            "nodes": f"{summary['nodes']:,}",
        }
    )
    for title, specs in (("input", artifact.input_specs), ("output", artifact.output_specs)):
        print_line("")
        print_table((title, "type", "shape"), ((spec.name, spec.dtype, show(spec.shape)) for spec in specs))
    if scales := summary.get("quantization"):
        print_line("")
        rows = ((name, f"{steps['scale']:.6g}", steps["zero_point"]) for name, steps in scales.items())
        print_table(("quantized", "scale", "zero point"), rows)
    print_line("")
    print_table(("operator", "count"), summary["operators"].items())


def _serve(netron: ModuleType, work: Workspace, artifact: Artifact) -> None:
    # Netron serves the whole folder of its file, so it gets one that holds nothing else. It follows no link.
    folder, blob = work.folder(), artifact.files["model"]
    for part in blob.parts:
        (folder / part.name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(work.part_path([blob], f"{blob.sha256}/{part.name}"), folder / part.name)
    host, port = netron.start(str(folder / blob.parts[0].name), address=("127.0.0.1", 0), browse=False)
    try:
        with suppress(KeyboardInterrupt):
            print_line(f"Netron is at http://{host}:{port}; Ctrl-C stops it.", stderr=True)
            sys.stdout.flush()
            webbrowser.open(f"http://{host}:{port}")
            while True:
                time.sleep(1)
    finally:
        netron.stop()
