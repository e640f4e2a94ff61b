"""What a chain of operators does to each value of a tensor, found by evaluating the chain.

Exporters spell an activation function in many ways, and its values are the same in all of them.
This runs in the converter's environment.
"""

from __future__ import annotations

import math
from typing import Callable, Mapping

import numpy as np

from .graph import Clamp, Graph, Operator, clamp_of

_erf = np.vectorize(math.erf, otypes=[float])
_CLAMPS = {code: name for name, code in vars(Clamp).items() if name.isupper()}


def hard_swish(x: np.ndarray) -> np.ndarray:
    return x * np.clip(x / 6 + 0.5, 0, 1)


def gelu(x: np.ndarray) -> np.ndarray:
    return x / 2 * (1 + _erf(x / math.sqrt(2)))


def approximate_gelu(x: np.ndarray) -> np.ndarray:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "POW": np.power,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "ABS": np.abs,
    "SIGN": np.sign,
    "NEG": np.negative,
    "SQUARE": np.square,
    "EXP": np.exp,
    "LOG": np.log,
    "TANH": np.tanh,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "RELU_0_TO_1": lambda x: np.clip(x, 0, 1),
    "RELU_N1_TO_1": lambda x: np.clip(x, -1, 1),
    "HARD_SWISH": hard_swish,
    "GELU": gelu,
}


def functions_of(
    graph: Graph, source: int, readers: Mapping[int, list[Operator]], x: np.ndarray
) -> dict[int, np.ndarray]:
    """The tensors that depend only on this one, value by value, and what they hold where it holds ``x``."""
    known, pending = {source: x}, list(readers.get(source, []))
    while pending:
        operator = pending.pop()
        if operator is None or graph.kind(operator) not in _FUNCTIONS or operator.outputs[0] in known:
            continue
        output, function = operator.outputs[0], _FUNCTIONS[graph.kind(operator)]
        arguments = [known.get(tensor, _scalar(graph, tensor)) for tensor in operator.inputs]
        if any(argument is None for argument in arguments) or graph.shape(output) != graph.shape(source):
            continue
        if getattr(operator.builtinOptions, "approximate", False):
            function = approximate_gelu
        with np.errstate(all="ignore"):
            known[output] = function(*arguments)
        if clamp := clamp_of(operator):
            known[output] = _FUNCTIONS[_CLAMPS[clamp]](known[output])
        pending += readers.get(output, [])
    return known


def _scalar(graph: Graph, tensor: int) -> float | None:
    values = graph.constant(tensor)
    return values.item() if values is not None and values.size == 1 else None
