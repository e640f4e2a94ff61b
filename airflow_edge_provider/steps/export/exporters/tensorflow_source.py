"""A Keras model, a SavedModel or a ``tf.function``, converted by tf2onnx."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .source import Axes, Feed, Source, SourceError, Spec, leaves, need, output_name, parameter_names

_LAST_OPSET = 18  # that tf2onnx writes


class TensorFlowSource(Source):
    framework = "tensorflow"
    version = str(tf.__version__)

    def __init__(self, model: Any, example: Any = None) -> None:
        self._model = model  # a signature does not keep its variables alive
        self._structure: Any = None  # how a Keras model nests its inputs
        self._signature = _serving_signature(model) if hasattr(model, "signatures") else None
        self._compiled: dict[tuple[str, ...], Any] = {}
        if self._signature is not None:
            declared = self._signature.structured_input_signature[1]
            self.specs = [_spec(name, declared[name]) for name in sorted(declared)]
        elif (structure := _keras_inputs(model)) is not None:
            self._structure = structure
            names = sorted(structure) if isinstance(structure, Mapping) else None
            flat = tf.nest.flatten(structure)
            names = names if names and len(names) == len(flat) else [spec.name for spec in flat]
            self.specs = [_spec(name, spec) for name, spec in zip(names, flat, strict=True)]
        else:
            self.parameters = parameter_names(
                getattr(model, "call", None) or getattr(model, "python_function", model)
            )
            if declared := getattr(model, "input_signature", None):
                names = [spec.name or self.parameters[index] for index, spec in enumerate(declared)]
                self.specs = [_spec(name, spec) for name, spec in zip(names, declared, strict=True)]
        if example is not None:
            self._take_example(example)

    def methods(self, opset: int) -> list[str]:
        return ["tf2onnx"]

    def prepare(self, feed: Feed) -> Callable[[], Any]:
        names, tensors = tuple(feed), [tf.constant(array) for array in feed.values()]
        # As a graph, which is how TensorFlow serves a model; eager calls would flatter ONNX Runtime.
        function = self._compiled.setdefault(names, tf.function(lambda *inputs: self._call(names, inputs)))
        return lambda: function(*tensors)

    def outputs(self, feed: Feed) -> list[tuple[str, np.ndarray]]:
        found = _tensors(self.prepare(feed)())
        own = getattr(self._model, "output_names", None) or ()
        if len(own) == len(found) > 1 and all(isinstance(path[0], int) for path, _ in found):
            found = [((name,), value) for name, (_, value) in zip(own, found, strict=True)]
        return [(output_name(path), _array(value)) for path, value in found]

    def export(
        self, method: str, path: str, feed: Feed, axes: Axes, outputs: list[str], opset: int
    ) -> dict[str, str]:
        tf2onnx = need("tf2onnx", "tensorflow")
        # TensorFlow rewrites names that it does not like, so the real ones are put in afterwards.
        inputs = {f"edgebench_input_{index}": name for index, name in enumerate(axes)}
        results = {f"edgebench_output_{index}": name for index, name in enumerate(outputs)}
        signature = [
            tf.TensorSpec(
                [None if dynamic else size for dynamic, size in zip(axes[name], array.shape, strict=True)],
                tf.constant(array).dtype,
                placeholder,
            )
            for (placeholder, name), array in zip(inputs.items(), feed.values(), strict=True)
        ]

        def flat(*tensors: Any) -> dict[str, Any]:
            values = [value for _, value in _tensors(self._call(list(feed), tensors))]
            return dict(zip(results, values, strict=True))

        tf2onnx.convert.from_function(
            tf.function(flat), input_signature=signature, opset=min(opset, _LAST_OPSET), output_path=path
        )
        return inputs | results

    def _call(self, names: Sequence[str], tensors: Sequence[Any]) -> Any:
        if self._signature is not None:
            return self._signature(**dict(zip(names, tensors, strict=True)))
        if self._structure is not None:
            return self._model(tf.nest.pack_sequence_as(self._structure, list(tensors)), training=False)
        if hasattr(self._model, "call"):  # a subclassed Keras model takes all its inputs as one argument
            return self._model(tensors[0] if len(tensors) == 1 else list(tensors), training=False)
        if set(names) <= set(self.parameters) and self.specs is None:
            return self._model(**dict(zip(names, tensors, strict=True)))
        return self._model(*tensors)

    def _take_example(self, example: Any) -> None:
        if not isinstance(example, Mapping):
            values = list(example) if isinstance(example, (tuple, list)) else [example]
            names = [spec["name"] for spec in self.specs or ()] or list(self.parameters)
            if len(names) != len(values):
                names = ["input"] if len(values) == 1 else [f"input_{index}" for index in range(len(values))]
            example = dict(zip(names, values, strict=True))
        self.example = {name: _array(value) for name, value in example.items()}
        if self.specs is None:
            self.example = {
                name: array.astype(np.float32) if array.dtype == np.float64 else array
                for name, array in self.example.items()
            }


def _serving_signature(model: Any) -> Any:
    signatures = dict(model.signatures)
    if "serving_default" in signatures or len(signatures) == 1:
        return signatures.get("serving_default") or next(iter(signatures.values()))
    raise SourceError(
        f"the SavedModel has no serving_default signature (found: {', '.join(signatures) or 'none'})",
        "save it with signatures=the function to export",
    )


def _keras_inputs(model: Any) -> Any:
    if not getattr(model, "inputs", None):
        return None
    # A Sequential model has inputs, but before its first call no input.
    structure = getattr(model, "input", None)
    if structure is None or (len(model.inputs) == 1 and not isinstance(structure, Mapping)):
        return model.inputs[0] if len(model.inputs) == 1 else list(model.inputs)
    return structure


def _spec(name: str, tensor: Any) -> Spec:
    shape = tf.TensorShape(tensor.shape)
    sizes = None if shape.rank is None else shape.as_list()
    return {"name": name, "dtype": tf.as_dtype(tensor.dtype).name, "shape": sizes}


def _tensors(result: Any) -> list[tuple[tuple[str | int, ...], Any]]:
    """Sorted by key, since tracing may reorder a dict."""
    found = [(path, value) for path, value in leaves(result) if tf.is_tensor(value)]
    return sorted(found, key=lambda leaf: [(isinstance(key, str), key) for key in leaf[0]])


def _array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return np.char.decode(array.astype(bytes), "utf-8") if array.dtype.kind in "OS" else array
