"""The warnings of a quantized model, and the reasons for rejecting one."""

from __future__ import annotations

from airflow_edge_provider.accuracy.gate import AccuracyOptions, describe_accuracy
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.errors import RejectedError
from airflow_edge_provider.records import Accuracy, Artifact, Code, Message, message
from airflow_edge_provider.records.details import Quantized, Searched
from airflow_edge_provider.steps.held_out import few_samples
from airflow_edge_provider.steps.onnx_model import remedy_in_source
from airflow_edge_provider.steps.quantize.options import QuantizeOptions

OUT_OF_TIME = "the search ran out of time; a larger time_budget_s may find a better model"
_NAMED_LAYERS = 5
_LEAST_SPEEDUP, _FP16_SIZE = 1.05, 0.5


def name_worst(details: Searched) -> str:
    shares = (f"{layer['name']} ({layer['share']:.0%})" for layer in details["worst_layers"][:_NAMED_LAYERS])
    return f"Worst layers, with their share of the error: {', '.join(shares)}"


def warnings_for(
    step: QuantizeOptions, accuracy: Accuracy, details: Quantized, random_calibration: bool
) -> list[Message | str]:
    found: list[Message | str] = list(accuracy.coded_warnings)
    recipe = Recipe.from_dict(details["recipe"])
    if accuracy.verified and random_calibration:
        found.append("calibrated on random data; give calibration for a more accurate model")
    if few := few_samples(accuracy):
        found += few
    elif step.searches and accuracy.verified:
        found += narrow_pass(accuracy, step)
    in_float, quantized = len({*recipe.float_layers} - {*step.exclude_nodes}), details["int8_layers"]
    if in_float > quantized:
        found.append(
            f"the gate needed {in_float} layers in float, so {recipe.precision} has only {quantized}"
        )
    if recipe.activations == "int16" and not step.activations:
        found.append(
            "nothing passed with 8-bit activations, so these have 16 bits, which not every NPU takes"
        )
    if details.get("out_of_time"):
        found.append(OUT_OF_TIME)
    return found


def narrow_pass(accuracy: Accuracy, gate: AccuracyOptions) -> list[str]:
    from airflow_edge_provider.steps.quantize.noise import narrow_margin  # which imports numpy

    if limit := narrow_margin(accuracy, gate):
        return [f"it passed too narrowly to be sure of {limit} on other samples; give more validation data"]
    return []


def no_gain(precision: str, speedup: float | None, size: float) -> list[Message | str]:
    """``size`` is a share of the float model's. ``speedup`` is ``None`` where nothing was timed."""
    timing = f"on the worker this {precision} model runs at {speedup or 0:.2f} times the speed of FP32"
    found: list[Message | str] = []
    if speedup and speedup < _LEAST_SPEEDUP and size > _FP16_SIZE:
        text = f"keep FP32, or FP16 for half the size: {timing}, and has {size:.2f} times its size"
        found.append(message(Code.NO_GAIN, text))
    elif speedup and speedup < 1:
        found.append(timing)
    if size > 1:
        found.append(
            f"the {precision} file is larger than its source ({size:.2f} times): few weights were quantized, "
            "and their scales and the added nodes outweigh the saving"
        )
    return found


def rejection(
    source: Artifact, accuracy: Accuracy, details: Quantized, where: str, searched: bool
) -> RejectedError:
    recipe, figures = Recipe.from_dict(details["recipe"]), describe_accuracy(accuracy)
    model, reasons = source.model, "; ".join(accuracy.reasons)
    if remedy := remedy_in_source(accuracy, source.details.get("random_operators", [])):
        return RejectedError(f"{model} in {recipe.precision} cannot be checked: {reasons}", remedy)
    lower = "or ease the limit that it missed"
    if not searched:
        others = "give more typical calibration data" if "worst_layers" in details else "use the recipe auto"
        if recipe.kind in ("static", "dynamic") and recipe.activations == "int8" and not recipe.reduce_range:
            others = f"turn on reduce_range, which x86 without VNNI needs; or {others}"
        return RejectedError(
            f"{model} in {recipe.precision} ({recipe}) fails the accuracy gate on {where}: "
            f"{reasons} ({figures})",
            f"{others}, keep layers in float with exclude_nodes, {lower}",
        )
    cause = (
        f"none of {len(details['tried'])} {recipe.precision} candidates for {model} passes the accuracy "
        f"gate. The best ({recipe}) has {figures}: {reasons}"
    )
    if details["worst_layers"]:
        cause += f". {name_worst(details)}"
    more = "the search ran out of time: raise time_budget_s" if details["out_of_time"] else "keep FP32"
    if any(tried["reduce_range"] for tried in details["tried"]):
        more += ", turn off reduce_range if no device is x86 without VNNI"
    return RejectedError(cause, f"{more}, give more typical calibration data, {lower}")
