"""Two token classifiers' entities, against each other and against the labels.

A word has the tag of its first token. Entities are places in the text, so models with different tokenizers,
orders of classes or tagging schemes can be compared.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from airflow_edge_provider.accuracy.answers import are_probabilities, as_floats, softmax
from airflow_edge_provider.accuracy.scoring import Scores, like_guessing
from airflow_edge_provider.accuracy.tasks.base import (
    ClassAgreement,
    Evaluation,
    GroundTruth,
    Recognized,
    TaskEvaluator,
)
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.data.classes import GIVE_CLASSES, plain_name
from airflow_edge_provider.data.masks import Masks
from airflow_edge_provider.data.samples import Word, word_spans
from airflow_edge_provider.data.tags import (
    OUTSIDE,
    Entity,
    entities,
    is_tagging,
    look_like_tags,
    split_tag,
    types_of,
)
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import damage, words

_CHANCE_F1, _MIN_LABELS_FOR_CHANCE = 0.1, 10
_SHOWN_CHARACTERS, _CONTEXT_CHARACTERS = 400, 100


class _Matches:
    """By type: the entities on either side, and those on both."""

    def __init__(self) -> None:
        self.expected, self.found, self.both = Counter[str](), Counter[str](), Counter[str]()

    def add(self, expected: set[Entity], found: set[Entity]) -> None:
        for counter, side in ((self.expected, expected), (self.found, found), (self.both, expected & found)):
            counter.update(entity.type for entity in side)

    def f1(self, kind: str | None = None) -> float | None:
        expected, found, both = (
            counter.total() if kind is None else counter[kind]
            for counter in (self.expected, self.found, self.both)
        )
        return 2 * both / (expected + found) if expected + found else None


class EntityEvaluator(TaskEvaluator):
    """The output has scores for each token, or each token's class."""

    task = "token_classification"

    def __init__(self, truth: GroundTruth, output: str) -> None:
        super().__init__(truth, output)
        self._sides = truth.of_reference, truth
        # The reference's types come first. Other spellings of one, such as "per", are read as the first.
        self._types: dict[str, str] = {}
        for side in self._sides:
            for kind in types_of(side.class_names):
                self._types.setdefault(plain_name(kind), kind)
        self._between, self._scored = _Matches(), (_Matches(), _Matches())
        self._named: list[tuple[str, str]] = []  # the reference's type for a labelled place, and its label
        self._error = self._energy = 0.0
        self._masks = Masks(truth.data)
        self._outside = [split_tag(name)[0] == OUTSIDE for name in truth.class_names]

    @classmethod
    def recognize(cls, examples: Feed, truth: GroundTruth, *, stated: bool) -> Recognized | None:
        grounds = cls._grounds(truth)
        if not (stated or grounds):
            return None
        count = len(truth.class_names)
        for name, array in examples.items():
            has_scores = array.ndim == 3 and array.dtype.kind == "f" and array.shape[2] == count
            has_classes = (
                array.ndim == 2 and array.dtype.kind in "iu" and 0 <= array.min() <= array.max() < count
            )
            tokens = truth.samples[0].tokens if truth.samples else None
            if (has_scores or has_classes) and (not tokens or array.shape[1] == tokens.padded):
                return Recognized(name, grounds or "")
        if stated or truth.label_kind == "text":
            raise InputError(
                f"no output has a score for each token and each of {count} classes"
                if count
                else "the model does not name its tags",
                GIVE_CLASSES,
            )
        return None

    @staticmethod
    def _grounds(truth: GroundTruth) -> str | None:
        """Arrays do not show where words begin, so they need the user's word."""
        if not (truth.data and truth.samples and truth.samples[0].tokens) or truth.samples[0].text_pair:
            return None
        if is_tagging(truth.data.hints.stated_task):
            return "from the file's metadata"
        if look_like_tags(truth.class_names):
            return "from the names of its classes"
        return "from the labels" if truth.label_kind == "text" else None

    @classmethod
    def check_labels(cls, truth: GroundTruth, example: np.ndarray) -> None:
        labels, count = truth.labels, len(truth.class_names)
        if truth.label_kind == "text" and not truth.samples[0].tokens:
            raise InputError(
                "a function prepared the words, so it is not known which token begins each",
                "set preprocess to the model's tokenizer, or pass a metric",
            )
        if labels is not None and (
            labels.shape[1:] != example.shape[1:2] or labels.dtype.kind not in "iu" or labels.max() >= count
        ):
            raise InputError(
                f"the labels (shape {list(labels.shape)}) are not one of {count} classes for each token",
                "give each word's class at its first token, and -100 at the others",
            )

    def class_name(self, number: int) -> str:
        return list(self._types.values())[number]

    def add(self, reference: Feed, candidate: Feed, samples: range) -> None:
        for row, sample in enumerate(samples):
            outputs = reference[self._output][row], candidate[self._output][row]
            seen = self._words(self._sides[0], sample, len(outputs[0]))
            own = (
                seen
                if self.truth.reference_data is None
                else self._words(self.truth, sample, len(outputs[1]))
            )
            ours, theirs = map(self._found, self._sides, outputs, (seen, own))
            self._between.add(ours, theirs)
            if self.truth.label_kind:
                self._add_labels(self._labelled(sample, own), ours, theirs)
            if own is seen and outputs[0].ndim == 2 and seen:
                self._add_error(*(as_floats(output[[word.token for word in seen]]) for output in outputs))
            if ours != theirs:
                answers = self._shown(sample, ours, ours ^ theirs), self._shown(sample, theirs, ours ^ theirs)
                self._note(len(ours ^ theirs), sample, *answers)

    def _words(self, side: GroundTruth, sample: int, length: int) -> list[Word]:
        """In arrays, each position is a word, but for those with a negative label."""
        if side.samples and (tokens := side.samples[sample].tokens):
            return [word for word in tokens.words() if word.token < length]
        labels = self._position_labels(sample)
        kept = range(length) if labels is None else np.flatnonzero(labels[:length] >= 0).tolist()
        return [Word(at, at, at + 1) for at in kept]

    def _position_labels(self, sample: int) -> np.ndarray | None:
        if self.truth.labels is None:
            return None
        labels, masks = self.truth.labels[sample], self._masks.of_sample(sample)
        return labels[masks[0].real] if len(masks) == 1 and len(masks[0].real) == len(labels) else labels

    def _found(self, side: GroundTruth, output: np.ndarray, seen: Sequence[Word]) -> set[Entity]:
        numbers = output.argmax(1) if output.ndim == 2 else output.astype(int)
        tags = [side.class_name(number) for number in numbers[[word.token for word in seen]].tolist()]
        return self._entities(tags, [word[1:] for word in seen])

    def _labelled(self, sample: int, seen: Sequence[Word]) -> set[Entity]:
        """All of the sentence's, so those in words that were cut off count as missed."""
        if (labels := self._position_labels(sample)) is not None:
            return self._found(self.truth, labels, seen)
        one = self.truth.samples[sample]
        return self._entities(one.label or (), word_spans(one.words or ()))

    def _entities(self, tags: Sequence[str], spans: Sequence[Sequence[int]]) -> set[Entity]:
        return {
            entity._replace(type=self._types.get(plain_name(entity.type), entity.type))
            for entity in entities(tags, spans)
        }

    def _add_labels(self, labelled: set[Entity], ours: set[Entity], theirs: set[Entity]) -> None:
        for matches, found in zip(self._scored, (ours, theirs), strict=True):
            matches.add(labelled, found)
        types = {entity[:2]: entity.type for entity in labelled}
        self._named += [(entity.type, types[entity[:2]]) for entity in ours if entity[:2] in types]

    def _add_error(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        if not are_probabilities(ours):
            ours, theirs = softmax(ours), softmax(theirs)
        self._error += float(np.sum((ours - theirs) ** 2))
        self._energy += float(np.sum(ours[:, np.logical_not(self._outside)] ** 2))

    def _shown(self, sample: int, found: set[Entity], changed: Collection[Entity]) -> damage.Answer:
        """The text around the first change, with the entities marked."""
        summary = f"{len(found)} {'entity' if len(found) == 1 else 'entities'}"
        one = self.truth.samples[sample] if self.truth.samples else None
        if not (one and one.tokens and one.text):
            listed = [f"{kind} at {start}" for start, _, kind in sorted(found & set(changed))]
            return damage.Answer(text=f"{summary}; only here: {words.some(listed) or 'none'}")
        text, parts = one.text, []
        at = max(min(changed).start - _CONTEXT_CHARACTERS, 0) if len(text) > _SHOWN_CHARACTERS else 0
        end = at + _SHOWN_CHARACTERS
        for entity in sorted(entity for entity in found if at < entity.end and entity.start < end):
            marked = damage.Part(
                text=text[entity.start : min(entity.end, end)], note=entity.type, changed=entity in changed
            )
            parts += [damage.Part(text=text[at : entity.start].strip()), marked]
            at = entity.end
        parts.append(damage.Part(text=text[at:end].strip()))
        return damage.Answer(text=summary, parts=[part for part in parts if part.text])

    def result(self) -> Evaluation:
        between, types = self._between, list(self._types.values())
        return Evaluation(
            agreement=between.f1(),
            what="the F1 of its entities against the reference's",
            error=self._error / max(self._energy, 1) if self._energy else None,
            by_class={
                number: ClassAgreement(f1, between.expected[kind])
                for number, kind in enumerate(types)
                if (f1 := between.f1(kind)) is not None
            },
            scores=self._scores(types) if self.truth.label_kind else None,
            blank=between.f1() is None,
        )

    def _scores(self, types: Sequence[str]) -> Scores:
        ours, theirs = self._scored
        if not ours.expected:
            raise InputError("the tags mark no entity, so they give no F1", "tag some, or set labels to none")
        by_class = {
            number: (ours.f1(kind) or 0, theirs.f1(kind) or 0, ours.expected[kind])
            for number, kind in enumerate(types)
            if ours.expected[kind]
        }
        before, after = ours.f1() or 0, theirs.f1() or 0
        # With few types, tags that are numbered in another order still earn some F1.
        predicted, labelled = np.array(self._named).reshape(-1, 2).T
        guesses = len(set(labelled)) > 1 and like_guessing(predicted, labelled)
        guesses |= before < _CHANCE_F1 and ours.expected.total() >= _MIN_LABELS_FOR_CHANCE
        return Scores(
            before, after, "entity_f1", [], by_class, f"an entity F1 of {before:.3f}" if guesses else None
        )
