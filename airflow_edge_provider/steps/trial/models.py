"""Tiny models, written without a framework, from operators that every accelerator has."""

from __future__ import annotations

import json
import string
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, helper, numpy_helper

from airflow_edge_provider.runtimes.catalog import GENAI

_COLOURS, _SIZE, _CHANNELS, _SAMPLES = 3, 32, 12, 6
_END = "<|endoftext|>"
_HEAD_SIZE = 8


def write_classifier(folder: Path) -> tuple[Path, Path]:
    """A model that names an image's strongest colour, and images on which no rounding changes its answer."""
    random = np.random.default_rng(0)
    colour_of_channel = np.eye(_COLOURS)[np.arange(_CHANNELS) % _COLOURS]
    kernel = colour_of_channel[:, :, None, None] / 9 + random.normal(0, 0.01, (_CHANNELS, _COLOURS, 3, 3))
    weights = {"kernel": kernel, "dense": colour_of_channel + random.normal(0, 0.05, colour_of_channel.shape)}
    graph = helper.make_graph(
        [
            helper.make_node(
                "Conv", ["image", "kernel"], ["conv"], "conv", kernel_shape=[3, 3], pads=[1] * 4
            ),
            helper.make_node("Relu", ["conv"], ["relu"], "relu"),
            helper.make_node("GlobalAveragePool", ["relu"], ["pool"], "pool"),
            helper.make_node("Flatten", ["pool"], ["flatten"], "flatten"),
            helper.make_node("MatMul", ["flatten", "dense"], ["logits"], "classifier"),
        ],
        "colours",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, _COLOURS, _SIZE, _SIZE])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, _COLOURS])],
        [numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()],
    )
    _save(graph, model := folder / "colours.onnx")
    images = random.uniform(0, 0.4, (_SAMPLES, _COLOURS, _SIZE, _SIZE))
    images[np.arange(_SAMPLES), np.arange(_SAMPLES) % _COLOURS] += 0.6
    np.savez(data := folder / "colours.npz", image=images.astype(np.float32))
    return model, data


def write_language_model(folder: Path) -> Path:
    """A GenAI folder whose tokens are bytes. It expects lower-case text, which is better than guessing."""
    folder = folder / "letters"
    folder.mkdir()
    tokens = [*_byte_tokens(), _END]
    logits = np.zeros(len(tokens), np.float32)
    logits[list(f"{string.ascii_lowercase} ".encode())] = 5
    _save(_decoder(np.tile(logits, (len(tokens), 1))), folder / "model.onnx")
    end = tokens.index(_END)
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
        **dict.fromkeys(("head_size", "hidden_size"), _HEAD_SIZE),
    }
    model = {"type": "llama", "decoder": decoder, "context_length": 256, "vocab_size": len(tokens)}
    model |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    files = {
        GENAI.file_name: {"model": model, "search": {"max_length": model["context_length"]}},
        "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer", "eos_token": _END, "unk_token": _END},
        "tokenizer.json": {
            "added_tokens": [{"id": end, "content": _END, "special": True}],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": []},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _byte_tokens() -> list[str]:
    """How byte-level tokenizers spell each byte: as itself, or from U+0100 on where it is not visible."""
    hidden = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]


def _decoder(next_logits: np.ndarray) -> GraphProto:
    """Looks up each token's row of logits. GenAI also demands a cache that grows with each token."""
    nodes = [
        helper.make_node("Gather", ["next_logits", "input_ids"], ["logits"], "predict"),
        helper.make_node("Gather", ["embeddings", "input_ids"], ["embedded"], "embed"),
        helper.make_node("Unsqueeze", ["embedded", "head_axis"], ["entries"], "split_heads"),
    ]
    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "new"]),
        helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "all"]),
    ]
    outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "new", len(next_logits)])]
    for part in ("key", "value"):
        past, present = f"past_key_values.0.{part}", f"present.0.{part}"
        nodes.append(helper.make_node("Concat", [past, "entries"], [present], f"cache_{part}", axis=2))
        inputs.append(
            helper.make_tensor_value_info(past, TensorProto.FLOAT, ["batch", 1, "past", _HEAD_SIZE])
        )
        outputs.append(
            helper.make_tensor_value_info(present, TensorProto.FLOAT, ["batch", 1, "all", _HEAD_SIZE])
        )
    weights: dict[str, np.ndarray] = {
        "next_logits": next_logits,
        "embeddings": np.ones((len(next_logits), _HEAD_SIZE), np.float32),
        "head_axis": np.array([1], np.int64),
    }
    initializers = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    return helper.make_graph(nodes, "letters", inputs, outputs, initializers)


def _save(graph: GraphProto, path: Path) -> None:
    """In an opset that the oldest runtimes on boards can read."""
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7), path)
