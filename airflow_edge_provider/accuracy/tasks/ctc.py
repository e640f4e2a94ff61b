"""Speech to text by CTC: two recognizers' words against each other, and against the transcripts."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from airflow_edge_provider.accuracy.answers import are_probabilities, as_floats, softmax
from airflow_edge_provider.accuracy.scoring import Scores
from airflow_edge_provider.accuracy.tasks.base import Evaluation, GroundTruth, Recognized, TaskEvaluator
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.data.hub_audio import is_ctc
from airflow_edge_provider.data.shapes import Dimension
from airflow_edge_provider.errors import InputError, require
from airflow_edge_provider.records import damage, words

_SCORES = re.compile(r"logit|prob|softmax|emission", re.IGNORECASE)
_FEWEST_LETTERS = 20  # with fewer classes for each frame, a model more likely finds speech or speakers
_BLANK = re.compile(r"[<\[](pad|blank|blk|b|ctc_blank|eps|epsilon)[>\]]", re.IGNORECASE)
_PLAIN_BLANKS = ("-", "_", "")  # as the first token; torchaudio's is the first of these
_SPECIAL = re.compile(r"<.+>|\[.+\]")
_SPACES = ("|", "<space>")
# In Thai, Lao, Burmese, Khmer, Japanese and Chinese, no spaces show the words, so each character is one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
_NEAR_CHANCE = 0.9  # word error rate
_MOST_SHOWN_WORDS = 120
_GIVE_TOKENS = "give classes: the model's vocab.json or tokens.txt, or its tokens in order"


def words_of(text: str) -> list[str]:
    """In lower case, and without punctuation but for an apostrophe within a word."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    spaced = "".join(" " if sign != "'" and unicodedata.category(sign)[0] == "P" else sign for sign in text)
    return [word for found in _WORD.findall(spaced) if (word := found.strip("'"))]


def _levenshtein() -> Any:
    return require("rapidfuzz.distance", "audio").Levenshtein


class _Speller:
    """Greedy decoding, with one model's tokens."""

    def __init__(self, truth: GroundTruth) -> None:
        tokens = truth.class_names
        self._has_blank = any(map(_BLANK.fullmatch, tokens))
        self._starts_with_blank = not self._has_blank and tokens[0] in _PLAIN_BLANKS
        # WordPiece marks the pieces that go on with a word, and SentencePiece those that start one.
        start = " " if any(token.startswith("##") for token in tokens) else ""
        self._texts = [_text_of(token, start) for token in tokens]
        self._axis: int | None = None
        for spec in truth.data.outputs if truth.data is not None else ():
            if len(spec.shape or ()) > 2:
                self.class_axis((spec.shape or ())[1:])

    def class_axis(self, shape: Sequence[Dimension]) -> int | None:
        """Of one sample's scores. A list of tokens without a blank leaves it the last class, as in NeMo."""
        count = len(self._texts)
        widths = [count] * (self._has_blank or self._starts_with_blank) + [count + 1] * (not self._has_blank)
        axes = [axis for axis, size in enumerate(shape) if size in widths]
        if len(axes) == 1:
            self._axis = axes[0]
        # A clip may have as many frames as there are tokens. Then the file, or an earlier clip, tells.
        return self._axis if self._axis in axes else max(axes, default=None)

    def frames(self, output: np.ndarray) -> np.ndarray:
        """One sample's [frames, classes], or each frame's class."""
        if output.ndim == 1:
            return output
        if (axis := self.class_axis(output.shape)) is None:
            cause = f"the model has {len(self._texts)} tokens, but gave scores of {list(output.shape)}"
            raise InputError(cause, _GIVE_TOKENS)
        return as_floats(np.moveaxis(output, axis, -1)).reshape(-1, output.shape[axis])

    def words(self, frames: np.ndarray) -> list[str]:
        texts = dict(enumerate(self._texts))
        if self._starts_with_blank and frames.shape[1:] != (len(texts) + 1,):
            del texts[0]
        best = frames.argmax(1) if frames.ndim == 2 else frames
        return words_of("".join(texts.get(number, "") for number, _ in groupby(best.tolist())))


def _text_of(token: str, start: str) -> str:
    if token in _SPACES:
        return " "
    if _SPECIAL.fullmatch(token):
        return f"{start}<unk>" if token[1:-1].lower() == "unk" else ""
    return token[2:] if token.startswith("##") else start + token.replace("▁", " ")


class CtcEvaluator(TaskEvaluator):
    """The agreement is 1 minus the word error rate against the reference's own words."""

    task = "ctc"

    def __init__(self, truth: GroundTruth, output: str) -> None:
        super().__init__(truth, output)
        self._spellers = [_Speller(side) for side in (truth.of_reference, truth)]
        self._words = self._changes = self._labelled_words = 0
        self._errors = [0, 0]  # of the reference and the candidate, against the transcripts
        self._squared_error = self._energy = 0.0

    @classmethod
    def recognize(cls, examples: Feed, truth: GroundTruth, *, stated: bool) -> Recognized | None:
        by_file = truth.data is not None and is_ctc(truth.data.hints.stated_task)
        hears = bool(truth.samples and truth.samples[0].duration)
        scores = [name for name, array in examples.items() if _has_frames(array)]
        if not (stated or by_file or (hears and scores)):
            return None
        sure = stated or by_file or truth.label_kind == "text"
        if not truth.class_names:
            _ask_for_tokens(examples, scores, sure=sure)
            return None
        speller = _Speller(truth)
        if fitting := [name for name in scores if speller.class_axis(examples[name].shape[1:]) is not None]:
            grounds = "from the file's metadata" if by_file else "from its tokens"
            return Recognized(fitting[0], grounds) if sure or _are_tokens(truth.class_names) else None
        if not sure:
            return None
        chosen = [name for name, array in examples.items() if array.ndim == 2 and array.dtype.kind in "iu"]
        if chosen and not scores and _are_tokens(truth.class_names):
            return Recognized(chosen[0], "from its tokens")
        found = ", ".join(f"{name} {list(array.shape[1:])}" for name, array in examples.items())
        raise InputError(
            f"no output ({found}) has a score for each of the {len(truth.class_names)} tokens and a blank",
            f"{_GIVE_TOKENS}, with the blank named <blank>",
        )

    @classmethod
    def check_labels(cls, truth: GroundTruth, example: np.ndarray) -> None:
        transcripts = _transcripts(truth)
        if not transcripts:
            raise InputError(
                "the labels are not transcripts, which ctc is scored on",
                "give each sample's text, as in a metadata.csv with file_name and transcription",
            )
        if not any(words_of(text) for text in transcripts if text):
            raise InputError("the transcripts hold no words", "correct them, or set labels to none")

    def add(self, reference: Feed, candidate: Feed, samples: range) -> None:
        for row, sample in enumerate(samples):
            frames = [
                speller.frames(run[self._output][row])
                for speller, run in zip(self._spellers, (reference, candidate), strict=True)
            ]
            ours, theirs = (speller.words(side) for speller, side in zip(self._spellers, frames, strict=True))
            changes = _levenshtein().distance(ours, theirs)
            self._words += len(ours)
            self._changes += changes
            self._add_error(*frames)
            summaries = [words.count(len(heard), "word") for heard in (ours, theirs)]
            if (transcript := _transcript(self.truth, sample)) is not None:
                said = words_of(transcript)
                self._labelled_words += len(said)
                for side, heard in enumerate((ours, theirs)):
                    self._errors[side] += (errors := _levenshtein().distance(said, heard))
                    summaries[side] = f"{words.count(errors, 'error')} in {words.count(len(said), 'word')}"
            if changes:
                both = zip(summaries, _marked(ours, theirs), strict=True)
                answers = (damage.Answer(text=summary, parts=parts) for summary, parts in both)
                # Of two clips with equally many changes, the shorter changed more.
                self._note(changes + changes / max(len(ours), len(theirs)), sample, *answers)

    def _add_error(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        """Of the probabilities, which move long before a word does."""
        if ours.shape == theirs.shape and ours.ndim == 2:
            if not are_probabilities(ours):
                ours, theirs = softmax(ours), softmax(theirs)
            self._squared_error += float(((ours - theirs) ** 2).sum())
            self._energy += float((ours**2).sum())

    def result(self) -> Evaluation:
        scores = None
        if self._labelled_words:
            before, after = (errors / self._labelled_words for errors in self._errors)
            chance = f"a word error rate of {before:.1%}" if before >= _NEAR_CHANCE else None
            scores = Scores(before, after, "wer", near_chance=chance)
        return Evaluation(
            agreement=max(0, 1 - self._changes / max(self._words, 1)),
            what="1 minus its word error rate against the reference's words",
            error=self._squared_error / self._energy if self._energy else None,
            scores=scores,
            blank=not (self._words or self._changes),
        )


def _has_frames(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.ndim >= 3 and sum(size > 1 for size in array.shape[1:]) == 2


def _are_tokens(classes: Sequence[str]) -> bool:
    """Unlike the names of sounds or speakers, they have a blank, or mark the spaces."""
    return any(_BLANK.fullmatch(name) or name in (*_SPACES, " ") or name.startswith("▁") for name in classes)


def _ask_for_tokens(examples: Feed, scores: Sequence[str], *, sure: bool) -> None:
    """Most frames are blank, so a recognizer that was judged by its frames would pass with wrong words."""
    if sure:
        raise InputError("the model's tokens are not known, so its words cannot be read", _GIVE_TOKENS)
    for name in scores:
        array = examples[name]
        is_scores = _SCORES.search(name) or are_probabilities(array)
        if is_scores and min(size for size in array.shape[1:] if size > 1) >= _FEWEST_LETTERS:
            raise InputError(
                f"output {name!r} has scores for each frame of audio, and their classes are not known",
                f"for speech to text, {_GIVE_TOKENS}; else set model_task",
            )


def _transcript(truth: GroundTruth, sample: int) -> str | None:
    """From a folder's table, or from strings that came with arrays."""
    if truth.label_kind == "text":
        return label if isinstance(label := truth.samples[sample].label, str) else None
    labels = truth.labels
    if labels is None or labels.ndim != 1 or labels.dtype.kind not in "SU":
        return None
    return text.decode(errors="replace") if isinstance(text := labels[sample], bytes) else str(text)


def _transcripts(truth: GroundTruth) -> list[str]:
    count = len(truth.samples) if truth.labels is None else len(truth.labels)
    return [text for sample in range(count) if (text := _transcript(truth, sample)) is not None]


def _marked(ours: list[str], theirs: list[str]) -> list[list[damage.Part]]:
    """Both models' words, from shortly before the first that differs where they are many."""
    kept = _levenshtein().opcodes(ours, theirs).as_matching_blocks()
    same = (
        {at for block in kept for at in range(block.a, block.a + block.size)},
        {at for block in kept for at in range(block.b, block.b + block.size)},
    )
    first = kept[0].size if kept[0].a == kept[0].b == 0 else 0
    start = max(0, first - 10) if max(len(ours), len(theirs)) > _MOST_SHOWN_WORDS else 0
    answers = []
    for heard, unchanged in zip((ours, theirs), same, strict=True):
        shown = range(start, min(len(heard), start + _MOST_SHOWN_WORDS))
        parts = [damage.Part(text=heard[at], changed=at not in unchanged) for at in shown]
        dots = [damage.Part(text="…")]
        answers.append([*dots * (start > 0), *parts, *dots * (shown.stop < len(heard))])
    return answers
