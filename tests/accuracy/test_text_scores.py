"""Ranking and entities on outputs that are written here, against scikit-learn and seqeval."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval.metrics import f1_score
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.metrics import ndcg_score

from airflow_edge_provider.accuracy.compare import check_outputs
from airflow_edge_provider.accuracy.gate import NOTHING_COMPARED, AccuracyOptions
from airflow_edge_provider.accuracy.tasks.ranking import ndcg
from airflow_edge_provider.data.axes import Hints, named_axes
from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.data.tags import entities
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Code, Meaning, TensorSpec
from tests.support import text_models
from tests.support.data import loaded
from tests.support.text_models import TAGS

INPUTS = [
    TensorSpec(name=name, dtype="int64", shape=["batch", "n"]) for name in ("input_ids", "attention_mask")
]
QUERIES, PASSAGES = 8, 30


class Options(DataOptions, AccuracyOptions):
    pass


@pytest.fixture
def load(tmp_path):
    text_models.tagger(tmp_path / "model", pieces=True)

    def read(rows, shape, **options):
        path = tmp_path / "data.jsonl"
        if isinstance(rows, list):
            path.write_text("\n".join(map(json.dumps, rows)))
        outputs = [TensorSpec(name="logits", dtype="float32", shape=["batch", *shape])]
        hints = Hints(named_axes(INPUTS, outputs), outputs=outputs)
        options = Options(preprocess=str(tmp_path / "model"), **options)
        source = path if isinstance(rows, list) else rows
        return loaded(source, INPUTS, tmp_path, use="validation", hints=hints, options=options)

    return read


def check(data, reference, candidate, settled=None, **gate):
    sides = [data.trim([{"logits": row[None]} for row in side]) for side in (reference, candidate)]
    return check_outputs(*sides, AccuracyOptions(**gate), data=data, settled=settled)


def ranking_rows(labels=None):
    rows = [{"query": f"q{at // PASSAGES}", "passage": f"p{at}"} for at in range(QUERIES * PASSAGES)]
    return (
        rows if labels is None else [row | {"label": x} for row, x in zip(rows, labels.tolist(), strict=True)]
    )


def scores(seed=0):
    return np.random.default_rng(seed).normal(size=(QUERIES * PASSAGES, 1)).astype(np.float32)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6)), min_size=2, max_size=25))
def test_ndcg_is_scikit_learns_with_ties_too(rows):
    gains, values = np.array([*rows, (1, 3)], float).T
    assert ndcg(gains, values) == pytest.approx(ndcg_score([gains], [values], k=10))


def test_a_checks_ndcg_is_the_mean_over_the_queries_that_have_an_order(load):
    reference, candidate = scores() - 9, scores() - 9 + scores(1)
    labels = np.rint(scores() + scores(2) / 2).clip(0).ravel()
    labels[:PASSAGES] = 0
    accuracy = check(load(ranking_rows(labels), [1]), reference, candidate).accuracy
    expected = [
        ndcg_score(labels.reshape(QUERIES, -1)[1:], side.reshape(QUERIES, -1)[1:], k=10)
        for side in (reference, candidate)
    ]
    assert [accuracy.reference_score, accuracy.score] == pytest.approx(expected)
    assert accuracy.warnings[0].startswith("1 of 8 queries were left out")


def first_sent_last(values):
    table = values.reshape(QUERIES, -1).copy()
    table[np.arange(QUERIES), table.argmax(1)] = table.min(1) - 0.1
    return table.reshape(-1, 1)


def top_reversed(values):
    table = values.reshape(QUERIES, -1).copy()
    top = np.argsort(-table)[:, :3]
    np.put_along_axis(table, top, np.take_along_axis(table, top[:, ::-1], 1), 1)
    return table.reshape(-1, 1)


@pytest.mark.parametrize("form", ["logits", "probabilities", "two classes"])
def test_only_the_order_within_a_query_counts_and_its_top_most(load, form):
    shaped = {
        "logits": lambda x: x - 30,
        "probabilities": lambda x: 1 / (1 + np.exp(9 - x)),
        "two classes": lambda x: np.hstack([5 - x, x - 5]),
    }[form]
    data, reference = load(ranking_rows(), [1 + (form == "two classes")]), scores()
    for sound in (reference + scores(1) / 100, np.where(reference < -0.5, -1 - scores(1) ** 2, reference)):
        accuracy = check(data, shaped(reference), shaped(sound)).accuracy
        assert (accuracy.model_task, accuracy.reasons) == ("ranking", []) and accuracy.agreement > 0.99
    for ruin in (first_sent_last, top_reversed, np.zeros_like, np.negative):
        accuracy = check(data, shaped(reference), shaped(ruin(reference))).accuracy
        assert "rank correlation" in accuracy.reasons[0]


def test_a_reference_that_gives_a_querys_passages_one_score_proves_nothing(load):
    same = scores()[::PASSAGES].repeat(PASSAGES, 0)
    assert check(load(ranking_rows(), [1]), same, same).accuracy.reasons == [NOTHING_COMPARED]


def test_ranks_given_as_relevance_leave_the_check_unverified(load):
    ranks = np.argsort(np.argsort(-scores().reshape(QUERIES, -1))).ravel()
    accuracy = check(load(ranking_rows(ranks), [1]), scores(), scores()).accuracy
    assert not accuracy.verified and "higher is more relevant" in accuracy.doubt


def test_a_reranker_that_was_taken_for_a_classifier_is_read_anew(load):
    settled = Meaning(model_task="classification", inferred="from the name 'logits'")
    assert check(load(ranking_rows(), [1]), scores(), scores(), settled).accuracy.model_task == "ranking"


def test_pairs_without_shared_queries_are_judged_by_their_scores_and_not_their_sign(load):
    data = load([{"query": f"q{at}", "passage": "p"} for at in range(len(scores()))], [1])
    accuracy = check(data, scores() - 30, scores(1) - 30).accuracy
    assert (accuracy.model_task, accuracy.passed) == ("regression", False)


def test_a_score_without_an_axis_is_ranked_too(load):
    data = load(ranking_rows(), [])
    sides = ([{"logits": np.array(score)} for score in scores(seed).ravel() - 30] for seed in (0, 1))
    accuracy = check_outputs(*map(data.trim, sides), AccuracyOptions(), data=data).accuracy
    assert "rank correlation" in accuracy.reasons[0]


def test_a_stated_ranking_needs_pairs(load):
    with pytest.raises(InputError, match="holds no pairs"):
        check(load([{"text": "a"}], [1]), scores()[:1], scores()[:1], model_task="ranking")


def test_a_changed_query_shows_both_orders(load):
    reference = scores()
    candidate = np.vstack([first_sent_last(reference)[:PASSAGES], reference[PASSAGES:]])
    (sample,) = check(load(ranking_rows(), [1]), reference, candidate).damage().samples
    best = f"p{reference[:PASSAGES].argmax()}"
    ranks = [
        {part.text: part.rank for part in side.parts}[best] for side in (sample.reference, sample.candidate)
    ]
    assert (sample.text, ranks) == ("q0", [1, PASSAGES])


@settings(derandomize=True, max_examples=200)
@given(
    st.lists(st.sampled_from(["O", *(f"{p}-{kind}" for p in "BIES" for kind in ("A", "B-C"))]), max_size=8)
)
def test_entities_are_seqevals(tags):
    found = entities(tags, [(at, at) for at in range(len(tags))])
    assert [(kind, start, end) for start, end, kind in found] == get_entities(tags)


def tag_scores(data, tags):
    """Each word's tag at its first token, and a wrong one at all other positions."""
    values = np.zeros((len(data), data.samples[0].tokens.padded, len(TAGS)), np.float32)
    values[:, :, 3] = 1
    for row, (sample, own) in enumerate(zip(data.samples, tags, strict=True)):
        for word, tag in zip(sample.tokens.words(), own, strict=True):
            values[row, word.token] = np.eye(len(TAGS))[TAGS.index(tag)]
    return values


def blurred(tags, share, seed):
    random = np.random.default_rng(seed)
    return [[str(random.choice(TAGS)) if random.random() < share else tag for tag in row] for row in tags]


@pytest.fixture
def rows(tmp_path):
    return list(map(json.loads, text_models.tagged(tmp_path / "a.jsonl").read_text().split("\n")))


def test_a_checks_f1_is_seqevals(load, rows):
    data, labels = load(rows, ["n", len(TAGS)], classes=TAGS), [row["ner_tags"] for row in rows]
    ours, theirs = blurred(labels, 0.1, 0), blurred(labels, 0.2, 1)
    accuracy = check(data, tag_scores(data, ours), tag_scores(data, theirs)).accuracy
    expected = [f1_score(labels, ours), f1_score(labels, theirs), f1_score(ours, theirs)]
    assert [accuracy.reference_score, accuracy.score, accuracy.agreement] == pytest.approx(expected)


def test_tags_that_are_numbered_in_another_order_leave_the_check_unverified(load, rows):
    order = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
    for names, verified in ((TAGS, True), (order, False)):
        numbered = [row | {"ner_tags": list(map(names.index, row["ner_tags"]))} for row in rows]
        data = load(numbered, ["n", len(TAGS)], classes=TAGS)
        values = tag_scores(data, [row["ner_tags"] for row in rows])
        accuracy = check(data, values, values).accuracy
        assert (accuracy.verified, Code.NEAR_CHANCE in accuracy.codes) == (verified, not verified)


def test_text_without_entities_proves_nothing(load):
    data = load([{"text": "met in"}, {"text": "left"}], ["n", len(TAGS)], classes=TAGS)
    values = tag_scores(data, [["O", "O"], ["O"]])
    assert check(data, values, values).accuracy.reasons == [NOTHING_COMPARED]


def test_a_changed_sentence_shows_both_models_entities(load):
    data = load([{"text": "Ada Byron left Oslo."}], ["n", len(TAGS)], classes=TAGS)
    ours, theirs = (tag_scores(data, [["B-PER", second, "O", "B-LOC", "O"]]) for second in ("I-PER", "O"))
    (sample,) = check(data, ours, theirs).damage().samples
    shown = [
        [(p.text, p.note, p.changed) for p in side.parts] for side in (sample.reference, sample.candidate)
    ]
    rest = [("Oslo", "LOC", False), (".", None, False)]
    assert shown[0] == [("Ada Byron", "PER", True), ("left", None, False), *rest]
    assert shown[1] == [("Ada", "PER", True), ("Byron left", None, False), *rest]


def test_arrays_are_scored_at_their_labelled_positions(load, tmp_path):
    labels, mask = np.array([[-100, 1, -100, 2, 0, 3, 0]]), np.array([[1] * 6 + [0]])
    np.savez(tmp_path / "a.npz", input_ids=mask, attention_mask=mask, labels=labels)
    data = load(tmp_path / "a.npz", ["n", len(TAGS)], classes=TAGS)
    ours, theirs = np.eye(len(TAGS), dtype=np.float32)[[[[3, 1, 0, 2, 0, 3, 3]], [[0, 1, 3, 2, 0, 0, 1]]]]
    accuracy = check(data, ours, theirs, model_task="token_classification").accuracy
    assert (accuracy.reference_score, accuracy.score) == (1, pytest.approx(2 / 3))
