"""A language in which each letter is a tone, and tiny models that hear it without any training."""

import csv
import json

import numpy as np
import onnx
import soundfile
from onnx.helper import make_node as node

from tests.support import models

RATE = 8000
LETTERS = "abcdefghijklmnopqrstuvwx"
TOKENS = ["<pad>", "|", *LETTERS]
PREPROCESS = {"sample_rate": RATE}
KEYWORDS = {"down": "d", "left": "l", "up": "u"}
_WINDOW, _TONE_S, _PAUSE_S = 160, 0.04, 0.06


def pitch(token):
    return 200 + 100 * TOKENS.index(token)


def say(text, rate=RATE, seed=0):
    """Most of it is pauses, as most of a recognizer's frames are blank."""
    generator = np.random.default_rng(seed)
    time, pause = np.arange(round(_TONE_S * rate)) / rate, np.zeros(round(_PAUSE_S * rate))
    loudness = generator.uniform(0.4, 0.6)
    tones = (loudness * np.sin(2 * np.pi * pitch(token) * time) for token in text.lower().replace(" ", "|"))
    sound = np.concatenate([part for tone in tones for part in (pause, tone)] + [pause])
    return sound + generator.normal(0, 0.005, len(sound))


def sentence(seed, words=4):
    generator = np.random.default_rng(seed)
    return " ".join("".join(generator.choice(list(LETTERS), generator.integers(2, 6))) for _ in range(words))


def utterances(folder, count=12, first=0, transcripts=True, words=4, rate=RATE):
    """A folder of clips of different lengths. The transcripts have capitals and full stops."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [("file_name", "transcription")]
    for seed in range(first, first + count):
        text = sentence(seed, words)
        soundfile.write(folder / f"{seed:04}.wav", say(text, rate, seed), rate)
        rows.append((f"{seed:04}.wav", f"{text.capitalize()}."))
    if transcripts:
        with open(folder / "metadata.csv", "w", newline="") as file:
            csv.writer(file).writerows(rows)
    return folder


def keywords(folder, each=6, first=0):
    """A subfolder for each keyword, with clips of up to half a second."""
    for name, letter in KEYWORDS.items():
        (folder / name).mkdir(parents=True)
        for seed in range(first, first + each):
            soundfile.write(folder / name / f"{seed}.flac", say(letter * (2 + seed % 3), 16000, seed), 16000)
    return folder


def _loudness(tones, rate=RATE, hop_s=0.02):
    """Nodes and weights that give each tone's amplitude in each frame, as [batch, frames, tones]."""
    window = _WINDOW * rate // RATE
    angles = 2 * np.pi * np.outer([pitch(tone) for tone in tones], np.arange(window) / rate)
    weights = {
        "axis": np.array([1]),
        "waves": np.float32(np.vstack([np.cos(angles), np.sin(angles)])[:, None] * 2 / window),
        "pairs": np.float32(np.vstack([np.eye(len(tones))] * 2)),
    }
    nodes = [
        node("Unsqueeze", ["audio", "axis"], ["channel"]),
        node("Conv", ["channel", "waves"], ["parts"], strides=[round(hop_s * rate)]),
        node("Abs", ["parts"], ["sizes"]),
        node("Transpose", ["sizes"], ["by_frame"], perm=[0, 2, 1]),
        node("MatMul", ["by_frame", "pairs"], ["loudness"]),
    ]
    return nodes, weights


def recognizer(path, tokens=TOKENS, deaf_to="", rate=RATE, hop_s=0.02, named=True):
    """``deaf_to`` are letters that it takes for pauses."""
    nodes, weights = _loudness(TOKENS[1:], rate, hop_s)
    heard = np.array([[tone == token and token not in deaf_to for token in tokens] for tone in TOKENS[1:]])
    weights |= {
        "w": np.float32(heard * 20),
        "b": np.float32([6 * (token == "<pad>") - 2 for token in tokens]),
    }
    nodes += [node("MatMul", ["loudness", "w"], ["heard"]), node("Add", ["heard", "b"], ["logits"])]
    inputs = [models.tensor("audio", ["batch", "time"])]
    models.save(path, nodes, inputs, [models.tensor("logits", ["batch", "frames", len(tokens)])], weights)
    if named:
        model = onnx.load(path)
        onnx.helper.set_model_props(model, {"task": "ctc", "names": json.dumps(tokens)})
        onnx.save(model, path)
    return path


def spotter(path, hears="dlu"):
    """Of half a second. ``hears`` has the letter that it takes for each keyword."""
    nodes, weights = _loudness(hears)
    nodes += [
        node("ReduceMean", ["loudness"], ["mean"], axes=[1], keepdims=0),
        node("MatMul", ["mean", "w"], ["logits"]),
    ]
    ends = [models.tensor("audio", ["batch", RATE // 2])], [models.tensor("logits", ["batch", 3])]
    return models.save(path, nodes, *ends, weights | {"w": np.float32(np.eye(3) * 50 - 10)})
