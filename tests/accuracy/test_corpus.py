"""The gate's verdicts and figures on sound and damaged outputs, so that a change shows what it moves.

After a change that is meant, run this file as a module to record them again, and read the difference.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from airflow_edge_provider.accuracy.compare import compare_outputs
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.errors import InputError
from tests.support.detections import LAYOUTS, RUINS, scenes

RECORDED = Path(__file__).with_name("corpus.jsonl")
SAMPLES = 48
FIGURES = ("agreement", "top1_agreement", "cosine", "relative_error", "reference_score", "score")


def sound_outputs():
    """By name: a model's outputs, and labels that it mostly meets."""
    random = np.random.default_rng(0)
    classes = np.arange(SAMPLES) % 6
    logits = random.normal(size=(SAMPLES, 6)) + 3 * np.eye(6)[classes]
    vectors = random.normal(size=(6, 32))[classes] + random.normal(0, 0.5, (SAMPLES, 32))
    targets = random.normal(20, 4, (SAMPLES, 2))
    masks = random.integers(0, 3, (SAMPLES, 2, 2)).repeat(8, 1).repeat(8, 2)
    tokens = random.integers(0, 5, (SAMPLES, 7))
    return {
        "logits": ({"logits": logits}, classes),
        "unnamed scores": ({"y": logits}, classes),
        "probabilities": ({"y": np.exp(logits) / np.exp(logits).sum(1, keepdims=True)}, classes),
        "one score": ({"logit": (classes % 2 * 4 - 2 + random.normal(size=SAMPLES))[:, None]}, classes % 2),
        "two heads": ({"logits": logits, "embedding": vectors}, classes),
        "tokens": ({"logits": 4 * np.eye(5)[tokens] + random.normal(size=(SAMPLES, 7, 5))}, tokens),
        "embedding": ({"y": vectors / np.linalg.norm(vectors, axis=1, keepdims=True)}, None),
        "regression": ({"y": targets + random.normal(size=targets.shape)}, targets),
        "segmentation": ({"y": np.moveaxis(8 * np.eye(3)[masks] - 4, 3, 1)}, masks),
        "picture": ({"y": random.uniform(size=(SAMPLES, 3, 8, 8))}, None),
    }


def noisy(share):
    return lambda array: array + np.random.default_rng(1).normal(0, share * array.std(), array.shape)


DAMAGE = {
    "none": lambda array: array,
    "rounding": noisy(0.01),
    "noise": noisy(0.15),
    "ruin": noisy(1.5),
    "half the scale": lambda array: array / 2,
    "columns moved": lambda array: np.roll(array, 1, 1),
    "last column lost": lambda array: np.concatenate([array[:, :-1], 0 * array[:, -1:] + array.min()], 1),
    "zero": lambda array: 0 * array,
    "nan": lambda array: np.where(array == array.max(), np.nan, array),
}


def batches(outputs):
    return [
        {name: array[at : at + 8].astype("f") for name, array in outputs.items()}
        for at in range(0, SAMPLES, 8)
    ]


def cases():
    for model, (outputs, labels) in sound_outputs().items():
        for damage, change in DAMAGE.items():
            last = list(outputs)[-1]
            runs = batches(outputs), batches(outputs | {last: change(outputs[last])})
            yield f"{model}: {damage}", runs, None
            if labels is not None:
                yield f"{model}, labelled: {damage}", runs, labels
    for layout, lay_out in LAYOUTS.items():
        for damage, change in {"none": lambda rows: rows, **RUINS}.items():
            runs = [lay_out(rows) for rows in scenes()], [lay_out(change(rows)) for rows in scenes()]
            yield f"detector, {layout}: {damage}", runs, None


def verdict(name, runs, labels):
    try:
        accuracy = compare_outputs(*runs, AccuracyOptions(), labels=labels).to_dict()
    except InputError as error:
        return {"case": name, "refused": error.cause}
    figures = {key: round(accuracy[key], 4) for key in FIGURES if accuracy[key] is not None}
    words = {
        key: accuracy[key]
        for key in ("passed", "verified", "model_task", "decode", "metric")
        if accuracy[key] is not None
    }
    return {
        "case": name,
        **words,
        **figures,
        "reasons": len(accuracy["reasons"]),
        "warnings": len(accuracy["warnings"]),
    }


def test_the_gate_gives_the_recorded_verdicts_and_figures():
    recorded = list(map(json.loads, RECORDED.read_text().splitlines()))
    for expected, case in zip(recorded, cases(), strict=True):
        assert verdict(*case) == pytest.approx(expected, abs=2e-4)


if __name__ == "__main__":
    RECORDED.write_text("".join(json.dumps(verdict(*case)) + "\n" for case in cases()))
