"""Splits large depthwise filters, such as ConvNeXt's, for a CPU. This runs in the converter's environment.

XNNPACK's depthwise kernels end at 25 weights. It runs a larger filter as one matrix product for each
channel, which takes dozens of times as long. So bands of the filter's rows are applied apart, and summed.
"""

from __future__ import annotations

import copy

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .graph import Clamp, Graph, Operator

MAX_DEPTHWISE_WEIGHTS = 25  # for one channel
_BAND = "edgebench_band"  # starts the name of a band's weight


def split_large_filters(graph: Graph) -> None:
    graph.operators = [part for operator in graph.operators for part in _split(graph, operator)]


def is_band(graph: Graph, operator: Operator) -> bool:
    return graph.name(operator.inputs[1]).startswith(_BAND)


def _split(graph: Graph, operator: Operator) -> list[Operator]:
    if graph.kind(operator) != "DEPTHWISE_CONV_2D" or (weight := graph.constant(operator.inputs[1])) is None:
        return [operator]
    source, output, options = operator.inputs[0], operator.outputs[0], operator.builtinOptions
    _, height, width, channels = weight.shape
    if not (width <= MAX_DEPTHWISE_WEIGHTS < height * width and graph.has_fixed_shape(source)):
        return [operator]
    result, shape = [], graph.shape(source)
    # The rows and columns of the input that the filter covers on its way.
    covered = [
        (graph.shape(output)[1] - 1) * options.strideH + (height - 1) * options.dilationHFactor + 1,
        (graph.shape(output)[2] - 1) * options.strideW + (width - 1) * options.dilationWFactor + 1,
    ]
    missing = [0, max(covered[0] - shape[1], 0), max(covered[1] - shape[2], 0), 0]
    if any(missing):
        shape = [size + more for size, more in zip(shape, missing)]
        edges = graph.add_constant(np.array([[more // 2, more - more // 2] for more in missing], np.int32))
        result.append(graph.operator("PAD", [source, edges], graph.add_activation(source, shape)))
        source = result[-1].outputs[0]

    band_options = copy.copy(options)
    band_options.padding, band_options.fusedActivationFunction = schema.Padding.VALID, Clamp.NONE
    rows, total = MAX_DEPTHWISE_WEIGHTS // width, None
    for top in range(0, height, rows):
        band = weight[:, top : top + rows]
        start = [0, top * options.dilationHFactor, 0, 0]
        size = [shape[0], covered[0] - (height - band.shape[1]) * options.dilationHFactor, *shape[2:]]
        window, part = graph.add_activation(source, size), graph.add_activation(output)
        bounds = [graph.add_constant(np.array(values, np.int32)) for values in (start, size)]
        bias = [graph.add_constant(np.zeros(channels, np.float32))] if top else operator.inputs[2:]
        convolution = copy.copy(operator)
        convolution.inputs = [window, graph.add_constant(band, _BAND), *bias]
        convolution.outputs, convolution.intermediates = [part], []
        convolution.builtinOptions = band_options
        result += [graph.operator("SLICE", [source, *bounds], window), convolution]
        if total is not None:
            result.append(
                graph.operator("ADD", [total, part], graph.add_activation(output), schema.AddOptionsT())
            )
        total = result[-1].outputs[0]
    result[-1].outputs = [output]
    result[-1].builtinOptions.fusedActivationFunction = options.fusedActivationFunction
    return result
