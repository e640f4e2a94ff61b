"""How well a model predicts given text. Logits are reduced here, to two numbers for each token."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, TypedDict

from ...task import WorkError
from .model import ModelArgs, encode, greedy, load, read_texts, start_tokens

if TYPE_CHECKING:
    import numpy as np

_CHUNK_TOKENS = 64  # bounds the memory of the logits
# A text's last tokens go in one at a time, because decoding uses other kernels than prefill does.
_DECODED_TOKENS = 8
_ANSWERS, _PROMPT_TOKENS, _ANSWER_TOKENS = 3, 12, 24


class Scores(TypedDict):
    start: list[int]  # the tokens that begin every window, such as BOS
    tokens: list[int]  # of the texts; without start tokens, nothing predicts a text's first
    predicted: list[int]  # the model's first choice for each, given the text before it
    losses: list[float | None]  # the negative log-probability of each; None where it is not finite
    answers: list[list[str]]  # each a prompt, and how the model goes on from it


def write_scores(args: ModelArgs, path: str) -> None:
    model, tokenizer = load(args)
    start, context_length = start_tokens(args), args["context_length"]
    texts = [encode(tokenizer, text, start) for text in read_texts(args)]
    scores: Scores = {"start": start, "tokens": [], "predicted": [], "losses": [], "answers": []}
    try:
        for tokens in texts:
            for given, following in _windows(tokens, start, context_length):
                _score(model, given, following, scores)
        prompts = [[*start, *tokens[:_PROMPT_TOKENS]][: context_length - 1] for tokens in texts if tokens]
        scores["answers"] = [
            _answer(model, tokenizer, prompt, context_length) for prompt in prompts[:_ANSWERS]
        ]
    except RuntimeError as error:
        remedy = "check that the folder's tokenizer and genai_config.json belong to its model"
        raise WorkError(f"the model failed to run: {error}", remedy) from error
    Path(path).write_text(json.dumps(scores))


def _windows(tokens: list[int], start: list[int], length: int) -> Iterator[tuple[list[int], list[int]]]:
    """A text in pieces that fit the context: the tokens that begin each, and those to predict after them."""
    size = length - max(len(start), 1)
    for first in range(0 if start else 1, len(tokens), size):
        yield start or [tokens[first - 1]], tokens[first : first + size]


def _score(model: Any, given: list[int], following: list[int], scores: Scores) -> None:
    import numpy as np

    tokens, done = np.array([*given, *following], np.int32), 1
    for rows in _logits(model, tokens[:-1]):
        first, done = max(done, len(given)), done + len(rows)
        actual = tokens[first:done]
        logits = rows[len(rows) - len(actual) :]
        with np.errstate(all="ignore"):
            shifted = logits - logits.max(axis=1, keepdims=True)
            losses = np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(actual)), actual]
        scores["tokens"] += actual.tolist()
        scores["predicted"] += logits.argmax(axis=1).tolist()
        scores["losses"] += [round(float(loss), 5) if np.isfinite(loss) else None for loss in losses]


def _logits(model: Any, tokens: np.ndarray, chunk_tokens: int = _CHUNK_TOKENS) -> Iterator[np.ndarray]:
    """The logits after each token, some rows at a time."""
    generator = greedy(model, len(tokens) + 1, may_stop=True)
    prefilled = max(0, len(tokens) - _DECODED_TOKENS)
    starts = [*range(0, prefilled, chunk_tokens), *range(prefilled, len(tokens))]
    for start, end in zip(starts, [*starts[1:], len(tokens)]):
        generator.append_tokens(tokens[start:end])
        logits = generator.get_output("logits")[0]
        if len(logits) < end - start:  # the model gives only the last token's, as the first chunk shows
            yield from _logits(model, tokens, 1)
            return
        yield logits.astype("float32")


def _answer(model: Any, tokenizer: Any, prompt: list[int], context_length: int) -> list[str]:
    generator = greedy(model, min(len(prompt) + _ANSWER_TOKENS, context_length), may_stop=True)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return [_text(tokenizer, prompt), _text(tokenizer, generator.get_sequence(0)[len(prompt) :])]


def _text(tokenizer: Any, tokens: np.ndarray | list[int]) -> str:
    try:
        return tokenizer.decode(tokens)
    except UnicodeDecodeError as error:  # a character can span tokens, and these may end inside one
        return error.object.decode(errors="replace")
