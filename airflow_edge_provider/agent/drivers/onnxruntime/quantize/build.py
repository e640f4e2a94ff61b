"""Applies recipes with ONNX Runtime's quantizers. The worker's search and the device share this code."""

from __future__ import annotations

import copy
import difflib
import inspect
from collections import Counter
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper
from onnxruntime.quantization import CalibrationMethod, QuantizationMode, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
from onnxruntime.quantization.quant_utils import add_infer_metadata

from ....batches import Feed
from ....task import WorkError
from . import weights
from .channels import float_values, scale_per_channel
from .dense import DenseSurvey
from .equalization import Equalizer
from .gates import useful_ranges
from .graph import LAYER_OPS, biased_layers, float_activations, infer_types, layers, prepare, tidy_versions
from .int4 import pack_layers
from .patterns import normalize
from .ranges import Observed, Survey, observe, require_finite, watch
from .recipe import Recipe
from .repair import protect_float_nodes, repair_layer, rounded
from .rounding import PatchSurvey
from .targets import FORMS

_PATCH_BATCHES = 64  # at most; ranges are taken from all
_DENSE_BATCHES = 128  # at most


class Quantizer:
    """One float model. It is prepared once and calibrated once, however many recipes are applied.

    The large weights of ``model`` lie in ``scratch``, so it is read and saved through weights.py.
    """

    def __init__(
        self,
        source: Path,
        calibration: Sequence[Feed],
        scratch: Path,
        custom_ops: Sequence[Path] = (),
        kind: str = "static",
    ) -> None:
        """``kind`` is that of the recipes to come, where their target needs a graph of its own."""
        self.model, self._names = prepare(source, scratch, custom_ops)
        self._for_cpu = kind in ("static", "dynamic")
        if self._for_cpu:
            normalize(self.model)
        if kind in FORMS and (for_target := FORMS[kind].prepare):
            self.model = for_target(self.model, calibration[0], scratch, custom_ops)
            self._names |= {node.name for node in self.model.graph.node}
        self.custom_ops = custom_ops
        self._calibration, self._scratch = calibration, scratch
        self.observed: dict[str, Observed] = {}
        self._covariances: Mapping[str, np.ndarray] | None = None
        self._rounded: dict[tuple[object, ...], TensorProto] = {}
        self._ranges: dict[tuple[str, str], tuple[float, float]] = {}
        self._tuned: dict[bool, Quantizer] = {}  # by whether its dense layers are balanced

    def build(self, recipe: Recipe, path: Path) -> int:
        """Write the quantized model, and return how many layers it quantized."""
        chosen = self.chosen(recipe)
        model = self.for_recipe(recipe)._quantize(recipe, chosen)
        tidy_versions(model)
        weights.save(model, path)
        return len(chosen)

    def for_recipe(self, recipe: Recipe) -> Quantizer:
        """This one, or a copy whose dense layers are tuned."""
        if not recipe.tune_dense:
            return self
        # Balancing costs the weights some precision, so it is only for 8-bit activations.
        balanced = recipe.kind != "int4" and recipe.activations == "int8"
        if balanced not in self._tuned:
            covariances, survey = self.tune(), DenseSurvey(self.model, self._scratch)
            every = len(self._calibration) // _DENSE_BATCHES + 1
            batches = islice(self._calibration, 0, None, every)
            for results in watch(self.model, [survey.extra], batches, self.custom_ops):
                survey.add(results)
            tuned = self._tuned[balanced] = copy.copy(self)
            if balanced:
                tuned.model = copy.deepcopy(self.model)
                survey.balance(tuned.model)
            tuned._covariances, tuned._rounded = survey.covariances(covariances), {}
        return self._tuned[balanced]

    def covariances(self, recipe: Recipe) -> Mapping[str, np.ndarray]:
        return self.tune() if recipe.calibrates else {}

    def rounded_weight(self, node: NodeProto, weight: TensorProto, recipe: Recipe) -> TensorProto:
        """Of a layer that has a covariance. Rounding together is slow, so candidates share the result."""
        key = node.name, recipe.precision, recipe.per_channel, recipe.weight_levels
        if key not in self._rounded:
            result = copy.deepcopy(weight)
            weights.write(result, rounded(node, weights.read(weight), recipe, self.tune()[node.name]))
            self._rounded[key] = result
        return self._rounded[key]

    def _quantize(self, recipe: Recipe, chosen: Collection[str]) -> ModelProto:
        if recipe.kind == "int4":
            model = copy.deepcopy(self.model)
            pack_layers(model, chosen, self.covariances(recipe))
            return model
        try:
            quantizer = (self._dynamic if recipe.kind == "dynamic" else self._static)(recipe, chosen)
            graph, floats = quantizer.model.graph(), {}
            if recipe.per_channel and recipe.kind != "dynamic":
                layer_names = {node.name for node in layers(quantizer.model.model, recipe.kind)}
                floats = float_values(graph, layer_names.intersection(quantizer.nodes_to_quantize))
                quantizer.per_channel = not floats
            quantizer.quantize_model()
            scale_per_channel(graph, floats, recipe.weight_levels)
            if recipe.has_ranges and FORMS[recipe.kind].protects_float_nodes:
                protect_float_nodes(graph, set(quantizer.nodes_to_quantize))
            quantizer.model.remove_unused_constant()
            quantizer.model.topological_sort()
        except (ValueError, RuntimeError, AssertionError, KeyError, IndexError) as error:
            raise WorkError(
                f"ONNX Runtime could not quantize the model ({recipe}): {type(error).__name__}: {error}",
                "try another recipe, or keep the node that it names in float with exclude_nodes",
            ) from error
        return quantizer.model.model

    def _copy(self, recipe: Recipe, chosen: Collection[str]) -> ModelProto:
        """The model in memory, with these layers' weights rounded together, where they can be."""
        covariances = self.covariances(recipe)
        model = copy.deepcopy(self.model)
        stored = {tensor.name: tensor for tensor in model.graph.initializer}
        for node in model.graph.node:
            if node.name in chosen and node.name in covariances:
                tensor = stored[node.input[1]]
                tensor.CopyFrom(self.rounded_weight(node, tensor, recipe))
        weights.bring_into_memory(model)
        return model

    def tune(self, tensors: Collection[str] = ()) -> Mapping[str, np.ndarray]:
        """Balance the channels, once, in a pass that also observes these. Returns the layers' covariances."""
        if self._covariances is None:
            equalizer = Equalizer(self.model, across_hard_swish=self._for_cpu)
            survey = Survey(self.model, {*tensors, *equalizer.needs}, equalizer.maps, False)
            patches, every = PatchSurvey(self.model), len(self._calibration) // _PATCH_BATCHES + 1
            extras = [survey.extra, patches.extra]
            for index, results in enumerate(watch(self.model, extras, self._calibration, self.custom_ops)):
                survey.add(results)
                if index % every == 0:
                    patches.add(results)
            self.observed = survey.observed
            self._limit_ranges()
            self._covariances = patches.covariances(equalizer.apply(self.observed))
        return self._covariances

    def chosen(self, recipe: Recipe) -> set[str]:
        for name in set(recipe.float_layers) - self._names:
            close = difflib.get_close_matches(name, self._names, n=1)
            remedy = f"did you mean {close[0]!r}?" if close else "edgebench inspect --netron shows the names"
            raise WorkError(f"the model has no node {name!r} to keep in float", remedy, "input")
        found = {node.name for node in layers(self.model, recipe.kind)}
        if not found:
            raise WorkError(
                f"the model has no layer that the {recipe.kind} recipe quantizes "
                f"({', '.join(LAYER_OPS[recipe.kind])} with float32 weights, outside control flow)",
                "use the recipe static" if layers(self.model, "static") else "run this model in float",
                "input",
            )
        if found <= set(recipe.float_layers):
            raise WorkError("exclude_nodes leaves no layer to quantize", "exclude fewer nodes", "input")
        return found - set(recipe.float_layers)

    def _dynamic(self, recipe: Recipe, chosen: Collection[str]) -> ONNXQuantizer:
        # Made as a dynamic one, the quantizer would take these two steps on two more copies of the model.
        model = self._copy(recipe, chosen)
        ONNXModel(model).replace_gemm_with_matmul()
        infer_types(model)
        quantizer = _construct(
            ONNXQuantizer,
            model,
            recipe,
            mode=QuantizationMode.IntegerOps,
            static=True,
            activation_qType=QuantType.QUInt8,
            tensors_range=None,
            # Each Gemm is now a MatMul of this name and an Add.
            nodes_to_quantize=[*chosen, *(f"{name}_MatMul" for name in chosen)],
            op_types_to_quantize=["MatMul", "LSTM"],
            extra_options={"MatMulConstBOnly": True},
        )
        quantizer.static = False
        return quantizer

    def _static(self, recipe: Recipe, chosen: Collection[str]) -> QDQQuantizer:
        form = FORMS[recipe.kind]
        # Calibrating equalizes the channels, which may add nodes.
        self.ranges(form.nodes(self.model, chosen, recipe.float_layers), recipe.calibration_method)
        nodes = form.nodes(self.model, chosen, recipe.float_layers)
        activations, options = form.activations, form.options
        if recipe.activations == "int16":
            if not hasattr(QuantType, "QUInt16"):
                raise WorkError("16-bit activations need ONNX Runtime 1.17 or later", "upgrade it", "input")
            # ONNX's own operators have 16 bits only from opset 21.
            activations, options = QuantType.QUInt16, {**options, "UseQDQContribOps": True}
        ranges = self.ranges(nodes, recipe.calibration_method)
        # Copied only now, since calibrating balances the weights. The other layers are rounded below.
        model = self._copy(recipe, {node.name for node in nodes if node.op_type == "MatMul"})
        for node in biased_layers(node for node in model.graph.node if node.name in chosen):
            if (seen := self.observed.get(node.input[0])) and seen.batches:
                low, high = ranges[node.input[0]]
                step = (high - low) / recipe.activation_steps or 1.0
                repair_layer(model.graph, node, recipe, step, seen.means, self.tune().get(node.name))
        names = {node.name for node in nodes}
        if form.lower:
            form.lower(model, recipe, names, ranges)
            nodes = [node for node in model.graph.node if node.name in names]
        arrays = {name: tuple(np.array(end, np.float32) for end in ends) for name, ends in ranges.items()}
        return _construct(
            QDQQuantizer,
            model,
            recipe,
            mode=QuantizationMode.QLinearOps,
            static=True,
            activation_qType=activations,
            tensors_range=TensorsData(CalibrationMethod.MinMax, arrays),
            nodes_to_quantize=[node.name for node in nodes],
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            extra_options={**options, **form.options_for(nodes)},
        )

    def ranges(self, nodes: Sequence[NodeProto], method: str) -> dict[str, tuple[float, float]]:
        """Of the tensors around these nodes. Only those not yet seen cost a pass over the data."""
        floats = float_activations(self.model)
        readers = Counter(name for node in self.model.graph.node for name in node.input)
        # What only a clamp reads gets the clamp's range. Unwatched, the two also run as one kernel.
        folded = {
            node.input[0]: node.output[0]
            for node in nodes
            if node.op_type in ("Relu", "Clip") and readers[node.input[0]] == 1 and node.output[0] in floats
        }
        folded = {name: output for name, output in folded.items() if output not in folded}
        tensors = {name for node in nodes for name in [*node.input, *node.output]} & floats
        self._observe(tensors - folded.keys(), histograms=method != "minmax")
        for name in sorted(tensors - folded.keys()):
            if (name, method) not in self._ranges:
                self._ranges[name, method] = self.observed[name].range(method)
        return {name: self._ranges[folded.get(name, name), method] for name in tensors}

    def _observe(self, tensors: set[str], histograms: bool) -> None:
        self.tune(() if histograms else tensors)  # histograms are of the balanced model
        known = {name for name, seen in self.observed.items() if not histograms or seen.counts is not None}
        if missing := tensors - known:
            self.observed.update(observe(self.model, missing, self._calibration, histograms, self.custom_ops))
        require_finite(self.observed, tensors)
        self._limit_ranges()

    def _limit_ranges(self) -> None:
        for name, limits in useful_ranges(self.model).items():
            if name in self.observed:
                self.observed[name].limit(*limits)


def _construct(kind: type, model: ModelProto, recipe: Recipe, **arguments: Any) -> Any:
    """Releases of ONNX Runtime differ in which of these arguments a quantizer takes."""
    if not hasattr(onnx, "mapping"):  # gone from current onnx, but ONNX Runtime up to 1.18 reads this table
        types = {code: helper.tensor_dtype_to_np_dtype(code) for code in helper.get_all_tensor_dtypes()}
        vars(onnx)["mapping"] = SimpleNamespace(TENSOR_TYPE_TO_NP_TYPE=types)
    add_infer_metadata(model)
    arguments.update(
        model=model,
        per_channel=recipe.per_channel,
        reduce_range=recipe.reduce_range,
        weight_qType=QuantType.QInt8,
        nodes_to_exclude=[],
    )
    accepted = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in arguments.items() if name in accepted})
