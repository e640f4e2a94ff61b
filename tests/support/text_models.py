"""A reranker and a tagger of entities that are built, not trained, with a vocab.txt and data for each."""

import csv
import json

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node, set_model_props

from tests.support.models import save, tensor

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
_WORDS = {
    "O": ["met", "in", "left", "for", "saw", "today", "and", "."],
    "B-PER": ["Ada", "Alan", "Grace"],
    "I-PER": ["Byron", "Turing", "Hopper"],
    "B-LOC": ["New", "Oslo", "Lima"],
    "I-LOC": ["York"],
}
_TOPICS = [[f"{topic}{number}" for number in range(6)] for topic in "bcdfgh"]
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_WIDTH = 64
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def _vocabulary(folder, words):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in _SPECIAL + words))
    return _SPECIAL + words


def _rotation(random):
    return np.linalg.qr(random.normal(size=(_WIDTH, _WIDTH)))[0]


def _save(folder, nodes, output, weights, length="sequence", **metadata):
    inputs = [tensor(name, ["batch", length], TensorProto.INT64) for name in _INPUTS]
    weights = {
        name: np.float32(value) if value.dtype.kind == "f" else value for name, value in weights.items()
    }
    model = onnx.load(save(folder / "model.onnx", nodes, inputs, [tensor("logits", output)], weights))
    set_model_props(model, metadata)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def tagger(folder, *, tags=TAGS, noise=0.0, blind_to=(), pieces=False, length="sequence"):
    """A word's tag follows from its first token. With ``pieces``, its tokenizer splits words into two."""
    random, tag_of = np.random.default_rng(0), {}
    for tag, words in _WORDS.items():
        for word in words:
            seen = "O" if tag[2:] in blind_to else tag
            split = pieces and len(word) > 3
            tag_of |= {word[:3]: seen, f"##{word[3:]}": "B-LOC"} if split else {word: seen}
    tokens = _vocabulary(folder, list(tag_of))
    codes, turn = _rotation(random)[: len(tags)], _rotation(random)
    table = 6 * codes[[tags.index(tag_of.get(token, "B-PER")) for token in tokens]]
    table += (0.1 + noise) * random.normal(size=table.shape)
    nodes = [
        make_node("Gather", ["table", "input_ids"], ["embedded"], "embed"),
        make_node("MatMul", ["embedded", "turn"], ["hidden"], "hidden"),
        make_node("MatMul", ["hidden", "head"], ["logits"], "head"),
    ]
    weights = {"table": table, "turn": turn, "head": turn.T @ codes.T}
    return _save(folder, nodes, ["batch", length, len(tags)], weights, length, names=json.dumps(tags))


def tagged(path, *, count=40, seed=0, labels=True):
    random, lines = np.random.default_rng(seed), []
    phrases = [["O"], ["O", "O"], ["B-PER"], ["B-PER", "I-PER"], ["B-LOC"], ["B-LOC", "I-LOC"]]
    for _ in range(count):
        tags = [
            tag for at in random.integers(len(phrases), size=random.integers(2, 9)) for tag in phrases[at]
        ]
        words = [str(random.choice(_WORDS[tag])) for tag in tags]
        lines.append(json.dumps({"tokens": words, "ner_tags": tags} if labels else {"text": " ".join(words)}))
    path.write_text("\n".join(lines))
    return path


def reranker(folder, *, noise=0.0):
    """The score grows with the passage's words on the query's topic. As in real ones, all are negative."""
    random = np.random.default_rng(0)
    _vocabulary(folder, [word for topic in _TOPICS for word in topic])
    table = np.vstack([np.zeros((len(_SPECIAL), _WIDTH)), _rotation(random)[: len(_TOPICS)].repeat(6, 0)])
    table += (0.01 + noise) * random.normal(size=table.shape)
    nodes = [
        make_node("Gather", ["table", "input_ids"], ["embedded"], "embed"),
        make_node("MatMul", ["embedded", "turn"], ["hidden"], "hidden"),
        make_node("Sub", ["attention_mask", "token_type_ids"], ["first"]),
    ]
    for side, mask in (("query", "first"), ("passage", "token_type_ids")):
        nodes += [
            make_node("Cast", [mask], [f"{side}_mask"], to=TensorProto.FLOAT),
            make_node("Unsqueeze", [f"{side}_mask", "last"], [f"{side}_weights"]),
            make_node("Mul", ["hidden", f"{side}_weights"], [f"{side}_tokens"]),
            make_node("ReduceSum", [f"{side}_tokens", "one"], [side], keepdims=0),
        ]
    nodes += [
        make_node("Mul", ["query", "passage"], ["product"]),
        make_node("ReduceSum", ["product", "one"], ["overlap"]),
        make_node("Add", ["overlap", "offset"], ["logits"]),
    ]
    weights = {"table": table, "turn": _rotation(random) / 2, "offset": np.array([-30.0])}
    return _save(folder, nodes, ["batch", 1], weights | {"one": np.array([1]), "last": np.array([2])})


def pairs(path, *, queries=12, seed=0, labels=True):
    random, rows = np.random.default_rng(seed), [["query", "passage", "label"]]
    for number in range(queries):
        topic = _TOPICS[number % len(_TOPICS)]
        others = [word for other in _TOPICS if other is not topic for word in other]
        query = " ".join(random.choice(topic, 4))
        for relevance in random.permutation(5).tolist():
            words = [*random.choice(topic, relevance), *random.choice(others, random.integers(3, 9))]
            rows.append([query, " ".join(words), relevance])
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(row[: 2 + labels] for row in rows)
    return path
