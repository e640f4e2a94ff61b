"""Running the FP32 model on calibration text: what its layers see, and what an error in them does."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo

from airflow_edge_provider.agent.drivers.genai.model import (
    ModelArgs,
    encode,
    greedy,
    load,
    read_texts,
    start_tokens,
)
from airflow_edge_provider.steps.genai.packed import GRAPH
from airflow_edge_provider.steps.genai.weights import Rounded

_TOKENS, _WINDOW = 8192, 256
_STORED_AS = ml_dtypes.bfloat16  # half the disk, and unlike float16 it cannot overflow


def windows(args: ModelArgs, vocab_size: int) -> list[np.ndarray]:
    """The user's text as tokens, and as much as it lacks of text that the model writes itself."""
    model, tokenizer = _load(args)
    start, length = start_tokens(args), min(_WINDOW, args["context_length"] - 1)
    size = length - len(start)
    texts = [encode(tokenizer, text, start) for text in read_texts(args)]
    found = [[*start, *text[first : first + size]] for text in texts for first in range(0, len(text), size)]
    if (lacking := (_TOKENS - sum(map(len, found))) // length) > 0:
        found += _written(model, start, lacking, length, vocab_size)
    return [np.array(tokens, np.int32) for tokens in found]


def _written(model: Any, start: list[int], count: int, length: int, vocab_size: int) -> list[list[int]]:
    """Each text begins with another token, or they would all be alike."""
    import onnxruntime_genai as genai

    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(
        batch_size=count,
        do_sample=True,
        random_seed=0,
        temperature=1.0,
        top_k=min(50, vocab_size),
        top_p=1.0,
        num_beams=1,
        repetition_penalty=1.0,
        min_length=length,
        max_length=length,
    )
    generator = genai.Generator(model, parameters)
    firsts = np.linspace(0, vocab_size // 2, count + 1)[1:]
    generator.append_tokens(np.array([[*start, first] for first in firsts], np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(index).tolist() for index in range(count)]


def _load(args: ModelArgs) -> tuple[Any, Any]:
    return load(args, **{"session.intra_op.allow_spinning": "0"})


class FloatModel:
    """A copy of the FP32 folder, in which tensors can be watched and matrices changed."""

    def __init__(self, args: ModelArgs, folder: Path) -> None:
        source = Path(args["model"])
        shutil.copytree(source.parent, folder, copy_function=shutil.copyfile)
        folder.chmod(0o700)
        self._args: ModelArgs = {**args, "model": str(folder / source.name)}
        self._source, self._folder = source.parent, folder
        self._model = onnx.load(folder / GRAPH, load_external_data=False)
        self._stored = {tensor.name: tensor for tensor in self._model.graph.initializer}
        self.layers = {
            node.name: node
            for node in self._model.graph.node
            if node.op_type == "MatMul" and node.input[1] in self._stored
        }

    def weight(self, layer: str) -> np.ndarray:
        """As [output, input]."""
        return self._mapped(layer, self._source, "r").T

    def watch(self, layers: Sequence[str], texts: Sequence[np.ndarray]) -> dict[str, Path]:
        """By layer, a file with its inputs. All of them together would not fit in memory."""
        tensors = dict.fromkeys(self.layers[name].input[0] for name in layers)
        files = {name: self._folder / f"inputs-{index}" for index, name in enumerate(tensors)}
        watched = onnx.ModelProto()
        watched.CopyFrom(self._model)
        watched.graph.output.extend(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in tensors
        )
        (self._folder / GRAPH).write_bytes(watched.SerializeToString())
        for generator in self._read(texts):
            for name, path in files.items():
                with path.open("ab") as file:
                    file.write(generator.get_output(name).astype(_STORED_AS).tobytes())
        (self._folder / GRAPH).write_bytes(self._model.SerializeToString())
        return {name: files[self.layers[name].input[0]] for name in layers}

    def inputs(self, layer: str, path: Path) -> np.ndarray:
        """What ``watch`` saw, as [token, input]."""
        return np.fromfile(path, _STORED_AS).reshape(-1, self.weight(layer).shape[1])

    def log_probabilities(self, texts: Sequence[np.ndarray], changed: Mapping[str, Rounded]) -> np.ndarray:
        """Of every next token, as [token, vocabulary], while these layers are rounded."""
        for layer, rounded in changed.items():
            self._mapped(layer, self._folder, "r+")[...] = rounded.values(self.weight(layer).shape[1]).T
        logits = np.concatenate([generator.get_output("logits")[0] for generator in self._read(texts)])
        for layer in changed:
            self._mapped(layer, self._folder, "r+")[...] = self.weight(layer).T
        logits -= logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def _read(self, texts: Sequence[np.ndarray]) -> Iterator[Any]:
        model, _ = _load(self._args)
        for tokens in texts:
            generator = greedy(model, len(tokens) + 1, may_stop=True)
            generator.append_tokens(tokens)
            yield generator

    def _mapped(self, layer: str, folder: Path, mode: Any) -> np.ndarray:
        tensor = self._stored[self.layers[layer].input[1]]
        place = ExternalDataInfo(tensor)
        return np.memmap(folder / place.location, np.float32, mode, place.offset or 0, tuple(tensor.dims))
