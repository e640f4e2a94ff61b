"""Pairs of sentences, lists of words with their tags, and tokenizers from vocab.txt."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_edge_provider.data.columns import Columns
from airflow_edge_provider.data.tables import read_rows
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.held_out import keep_apart
from tests.support import text_models
from tests.support.text_models import TAGS

RERANKER, NER, ROBERTA = (
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "dslim/bert-base-NER",
    "FacebookAI/roberta-base",
)
INPUTS = {name: ("int64", ["batch", "tokens"]) for name in ("input_ids", "attention_mask", "token_type_ids")}
SCORE, TAGGER = {"logits": ["batch", 1]}, {"logits": ["batch", "tokens", len(TAGS)]}
TEXTS = [
    "Who wrote Déjà Vu?",
    "北京 is big \u2013 [MASK] €5",
    "Wolfgangsson's e-mail, sent at 7:30, was unreadable",
]
WORDS = [["Wolfgangsson", "left", "St.", "Étienne"], ["U.S.", "\u200b", "1,000"]]


@pytest.fixture
def table(load, tmp_path):
    text_models.tagger(tmp_path / "model")

    def read(content, outputs=SCORE, name=None, inputs=INPUTS, **options):
        is_json = isinstance(content, list)
        path = tmp_path / (name or ("a.jsonl" if is_json else "a.csv"))
        path.write_text("\n".join(map(json.dumps, content)) if is_json else content, encoding="utf-8")
        return load(path, inputs, outputs, **{"preprocess": str(tmp_path / "model")} | options)

    return read


def tensors(data):
    return {name: array.tolist() for name, array in data.batches(None)[0].items()}


@pytest.mark.parametrize("model", [RERANKER, NER, ROBERTA])
def test_pairs_and_words_get_the_tensors_of_transformers(table, model):
    from transformers import AutoTokenizer

    options, theirs = (
        {"return_token_type_ids": True, "truncation": True},
        AutoTokenizer.from_pretrained(model),
    )
    rows = [{"text": a, "text_pair": b} for a, b in zip(TEXTS, TEXTS[::-1], strict=True)]
    assert tensors(table(rows, preprocess=model)) == dict(theirs(TEXTS, TEXTS[::-1], padding=True, **options))
    cut = table(rows, preprocess=model, shapes={"input_ids": [1, 13]})
    assert tensors(cut) == dict(theirs(TEXTS, TEXTS[::-1], padding="max_length", max_length=13, **options))

    theirs = AutoTokenizer.from_pretrained(model, **{"add_prefix_space": True} if model == ROBERTA else {})
    expected = theirs(WORDS, is_split_into_words=True, padding=True, **options)
    data = table([{"tokens": words} for words in WORDS], TAGGER, preprocess=model)
    assert tensors(data) == dict(expected)
    for row, sample in enumerate(data.samples):
        numbers = expected.word_ids(row)
        firsts = [(numbers.index(n), word) for n, word in enumerate(WORDS[row]) if n in numbers]
        assert [(token, sample.text[start:end]) for token, start, end in sample.tokens.words()] == firsts


@pytest.mark.parametrize(
    ("files", "ids"),
    [
        ({}, [2, 5, 6, 1, 3]),
        ({"tokenizer_config.json": {"max_len": 9}}, [2, 6, 6, 1, 3]),
        (
            {"tokenizer_config.json": {"do_lower_case": False}, "added_tokens.json": {"Zed": 7}},
            [2, 5, 6, 7, 3],
        ),
    ],
)
def test_a_vocabulary_follows_its_configuration_or_else_its_capitals(table, tmp_path, files, ids):
    (tmp_path / "vocab.txt").write_bytes(
        b"\xef\xbb\xbf[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\n[MASK]\r\nAda\r\nada\r\n"
    )
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert tensors(table("text\nAda ada Zed", preprocess=str(tmp_path / "vocab.txt")))["input_ids"] == [ids]


def test_the_vocabulary_of_another_kind_of_tokenizer_is_refused(table, tmp_path):
    (tmp_path / "model" / "config.json").write_text('{"model_type": "mpnet"}')
    with pytest.raises(InputError, match="is for mpnet, not for BERT"):
        table("text\nAda")


@pytest.mark.parametrize(
    ("header", "options", "pair", "named"),
    [
        ("text,text_pair", {}, True, False),
        ("Sentence1,Sentence2", {}, True, False),
        ("query,passage", {}, True, False),
        ("question,answer", {"text_column": "question", "text_pair_column": "answer"}, True, False),
        ("question,answer", {"text_column": "question"}, False, True),
        ("text,passage", {}, False, True),
        ("text,text_pair", {"text_pair_column": "none"}, False, False),
        ("text,url", {}, False, False),
    ],
)
def test_a_second_text_is_used_or_named(table, header, options, pair, named):
    data = table(f"{header}\nAda,met Alan in Oslo\n", **options)
    assert (data.samples[0].text_pair is not None, max(tensors(data)["token_type_ids"][0])) == (pair, pair)
    assert [f"the text in {header.split(',')[1]!r}" in text for text in data.warnings] == [True] * named


def test_a_pair_that_lacks_a_text_is_left_out(table):
    data = table("query,passage\nAda,met\nAda,\n,left\n")
    assert len(data) == 1 and "2 rows without both texts, from line 3" in data.warnings[0]


def test_a_model_of_two_strings_gets_both(table):
    strings = {"a": ("string", ["N"]), "b": ("string", ["N"])}
    assert tensors(table("query,passage\nAda,met\n", inputs=strings, preprocess=None)) == {
        "a": ["Ada"],
        "b": ["met"],
    }


def lengths(text, text_pair):
    return [float(len(text)), float(len(text_pair))]


def test_a_function_gets_a_pair_as_two_arguments(table):
    data = table("query,passage\nAda,left\n", inputs={"x": ["N", 2]}, preprocess=f"{__name__}:lengths")
    assert tensors(data) == {"x": [[3, 4]]}


def test_queries_stay_whole_in_a_sample_and_in_a_split(table, tmp_path):
    content = text_models.pairs(tmp_path / "pairs.csv").read_text()
    split, some = keep_apart(table(content), None), table(content, max_samples=23)
    for data, queries in ((split.calibration, 6), (split.validation, 6), (some, 4), (some.sample(12), 2)):
        assert (len({sample.text for sample in data.samples}), len(data)) == (queries, 5 * queries)


def test_pairs_are_ranked_only_for_a_score_and_shared_first_texts(table):
    shared = "text,text_pair,relevance\nAda,met,TRUE\nAda,left,FALSE\n"
    assert table(shared).samples[0].is_query and table(shared).labels.tolist() == [1, 0]
    assert not table(shared, {"logits": ["batch", 3]}, labels="none").samples[0].is_query
    assert not table(shared.replace("Ada,left", "Alan,left"), labels="none").samples[0].is_query
    with pytest.raises(InputError, match="passages of different relevance"):
        table(shared.replace("FALSE", "TRUE"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [{"id": 1, "tokens": ["Ada", "#"], "pos_tags": [7, 9], "ner_tags": [1, 0]}]),
        ("a.jsonl", [{"text": "Ada#", "words": ["Ada", "#"], "labels": ["B-PER", "O"]}]),
        ("a.txt", "-DOCSTART- -X- -X- O\n\nAda NNP B-NP B-PER\n# # B-NP O\n"),
        ("a.conll", "# sent_id = 1\nAda\tB-PER\r\n#\tO\r\n \r\n"),
    ],
)
def test_the_usual_files_of_tagged_words(table, name, content):
    data = table(content, TAGGER, name, classes=TAGS)
    assert ([(one.words, one.label) for one in data.samples], data.warnings) == (
        [(("Ada", "#"), ("B-PER", "O"))],
        [],
    )


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.lists(
        st.lists(st.tuples(st.text('aO#,"-', min_size=1), st.sampled_from(TAGS)), min_size=2), min_size=1
    )
)
def test_any_words_survive_conll(tmp_path_factory, sentences):
    path = tmp_path_factory.getbasetemp() / "words.txt"
    path.write_text("\n\n".join("\n".join(map(" ".join, sentence)) for sentence in sentences))
    rows = read_rows(path, "words", Columns(), print).rows
    assert [list(zip(row.words, row.tags, strict=True)) for row in rows] == sentences


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"tokens": ["Ada", "left"], "tags": ["B-PER"]}], "line 1 of .* has 2 words and 1 tags"),
        ([{"tokens": [101, 7], "tags": [0, 1]}], "are not strings"),
        ([{"tokens": ["Ada"], "tags": ["B-PERSON"]}], r"\(PERSON\) are none of the model's \(PER, LOC\)"),
        ([{"tokens": ["Ada"], "tags": [5]}], "the tag 5, but the model has 5 classes"),
        ([{"tokens": ["Ada"], "tags": ["O"]}], "mark no entity"),
        ([{"tokens": ["Ada"], "tags": [1]}, {"tokens": ["left"]}], "line 2 of .* has no tags"),
        ([{"tokens": ["Ada"]}, {"text": "left"}], "both sentences and lists of words"),
        ([{"text": "Ada", "label": [[0, 3, "PER"]]}], "the model tags words"),
    ],
)
def test_tags_that_cannot_be_scored_are_refused(table, rows, message):
    with pytest.raises(InputError, match=message):
        table(rows, TAGGER, classes=TAGS, details={"stated_task": "BertForTokenClassification"})


def test_a_type_that_the_model_lacks_is_named(table):
    (warning,) = table(
        [{"tokens": ["Ada", "today"], "tags": ["b-per", "B-DATE"]}], TAGGER, classes=TAGS
    ).warnings
    assert "no class for DATE" in warning


def test_words_may_have_one_label_and_tags_under_another_name_are_mentioned(table):
    assert table([{"tokens": ["Ada", "left"], "label": 1}]).labels.tolist() == [1]
    (warning,) = table([{"id": 3, "tokens": ["Ada"], "slots": ["B-PER"]}], TAGGER).warnings
    assert "(slots), name it in label_column" in warning
