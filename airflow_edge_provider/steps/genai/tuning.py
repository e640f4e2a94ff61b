"""Rounds the builder's INT4 model again, from FP32, so that it predicts calibration text as FP32 does.

``builder.py`` runs this as a program. The graph and the block size stay the builder's.
"""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from airflow_edge_provider.agent.drivers.genai.model import ModelArgs
from airflow_edge_provider.runtimes.catalog import GENAI
from airflow_edge_provider.runtimes.genai.folder import read_folder
from airflow_edge_provider.steps.genai.calibration import FloatModel, windows
from airflow_edge_provider.steps.genai.packed import PackedModel
from airflow_edge_provider.steps.genai.weights import Rounded, moments_of, to_4_bits, to_8_bits

_MOST_IN_8_BITS = 1 / 3  # of the weights, beside the output layer's
_SMALL_DIVERGENCE = 0.02  # in nats a token, which is about the fraction by which perplexity rises
_DEPTHS = 3  # the layers of one kind are tried in this many groups
_PROBE_TEXTS, _PROBE_TOKENS = 4, 64
_MOST_THREADS = 8  # each holds a few matrices of a layer's inputs squared


def tune(fp32: Path, int4: Path, texts: Path, scratch: Path) -> None:
    facts = read_folder(int4 / GENAI.file_name).details

    def args(folder: Path) -> ModelArgs:
        config = str(folder / GENAI.file_name)
        return ModelArgs(
            model=config, inputs=str(texts), threads=None, context_length=facts["context_length"]
        )

    calibration = windows(args(int4), facts["vocab_size"])
    model, original = PackedModel(int4), FloatModel(args(fp32), scratch / "fp32")
    *inner, output_layer = (layer for layer in model.layers if layer in original.layers)
    inputs = original.watch(inner, calibration)

    def rounded(layer: str) -> Rounded:
        moments = moments_of(original.inputs(layer, inputs[layer]))
        return to_4_bits(original.weight(layer), model.block_size(layer), moments)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        weights = dict(zip(inner, pool.map(rounded, inner), strict=True))
    # The output layer's errors go straight into the logits, and it often holds the embeddings too.
    for layer in [*most_sensitive(original, weights, calibration), output_layer]:
        weights[layer] = to_8_bits(original.weight(layer), model.block_size(layer))
    model.save(weights)


def most_sensitive(
    original: FloatModel, weights: Mapping[str, Rounded], texts: Sequence[np.ndarray]
) -> list[str]:
    """The layers whose rounding moves the predictions most for their size, until the rest hardly does.

    Trying each layer alone would take time with the square of the model's size, so groups are tried.
    """
    longest = sorted(texts, key=len, reverse=True)[:_PROBE_TEXTS]
    probe = [tokens[:_PROBE_TOKENS] for tokens in longest]
    expected = original.log_probabilities(probe, {})
    shares, sizes = np.exp(expected), {layer: rounded.codes.size for layer, rounded in weights.items()}
    harm: dict[str, float] = {}  # the Kullback-Leibler divergence, for each weight
    for group in _groups(list(weights)):
        changed = {layer: weights[layer] for layer in group}
        divergence = (shares * (expected - original.log_probabilities(probe, changed))).sum(1).mean()
        harm |= dict.fromkeys(group, float(divergence) / sum(sizes[layer] for layer in group))
    chosen, room = [], _MOST_IN_8_BITS * sum(sizes.values())
    left = sum(harm[layer] * sizes[layer] for layer in harm)
    for layer in sorted(harm, key=harm.__getitem__, reverse=True):
        if left > _SMALL_DIVERGENCE and sizes[layer] <= room:
            chosen.append(layer)
            room, left = room - sizes[layer], left - harm[layer] * sizes[layer]
    return chosen


def _groups(layers: Sequence[str]) -> list[list[str]]:
    """Layers whose names differ only in their numbers are of one kind."""
    kinds = defaultdict(list)
    for layer in layers:
        kinds[re.sub(r"\d+", "", layer)].append(layer)
    return [part.tolist() for kind in kinds.values() for part in np.array_split(kind, _DEPTHS) if len(part)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as folder:
        fp32_folder, int4_folder, texts_file = map(Path, sys.argv[1:])
        tune(fp32_folder, int4_folder, texts_file, Path(folder))
