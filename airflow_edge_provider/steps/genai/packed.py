"""Giving the builder's INT4 model other weights. Its nodes and matrices keep their names."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper

from airflow_edge_provider.steps.genai.weights import Rounded

GRAPH = "model.onnx"
_DATA = f"{GRAPH}.data"


class PackedModel:
    def __init__(self, folder: Path) -> None:
        self._folder, self._model = folder, onnx.load(folder / GRAPH)
        # By the name of their node in FP32, and in the graph's order.
        self.layers = {
            node.name.removesuffix("_Q4"): node
            for node in self._model.graph.node
            if node.op_type == "MatMulNBits" and _attribute(node, "bits").i == 4
        }

    def block_size(self, layer: str) -> int:
        return _attribute(self.layers[layer], "block_size").i

    def save(self, weights: Mapping[str, Rounded]) -> None:
        graph = self._model.graph
        replaced, arrays, casts = set(), {}, []
        for layer, rounded in weights.items():
            node = self.layers[layer]
            replaced.update(node.input[1:4])
            codes, scales = node.input[1:3]
            # The runtime computes this as it loads the model.
            casts.append(helper.make_node("Cast", [f"{scales}_fp16"], [scales], scales, to=TensorProto.FLOAT))
            arrays[codes], arrays[f"{scales}_fp16"], zeros = rounded.packed()
            if zeros is not None:
                arrays[f"{layer}/zero_points"] = zeros
            node.input[3:4] = ["" if zeros is None else f"{layer}/zero_points"]
            _attribute(node, "bits").i = rounded.bits
            arrays |= self._tie_embeddings(node)
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name in replaced:
                del graph.initializer[index]
        # Wider types go first, so that each starts at a multiple of its size in the file.
        for name in sorted(arrays, key=lambda name: -arrays[name].itemsize):
            graph.initializer.append(numpy_helper.from_array(arrays[name], name))
        for cast in casts:
            graph.node.insert(0, cast)
        del graph.value_info[:]  # it has the old matrices' shapes
        (self._folder / _DATA).unlink()  # onnx would append to it
        onnx.save(self._model, self._folder / GRAPH, save_as_external_data=True, location=_DATA)

    def _tie_embeddings(self, layer: NodeProto) -> dict[str, np.ndarray]:
        """Tied embeddings are looked up in the output layer's matrix, reshaped to a row for each token."""
        constants = {}
        for node in self._model.graph.node:
            if node.op_type == "Reshape" and node.input[0] == layer.input[1]:
                node.input[1] = f"{node.name}/rows"
                constants[node.input[1]] = np.array([0, -1], np.int64)
            elif node.op_type == "GatherBlockQuantized" and node.input[2] == layer.input[2]:
                _attribute(node, "bits").i = _attribute(layer, "bits").i
                del node.input[3:]
        return constants


def _attribute(node: NodeProto, name: str) -> AttributeProto:
    return next(attribute for attribute in node.attribute if attribute.name == name)
