"""Sentences from tables, as spreadsheets and scripts save them."""

import csv
import json
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.data.files import read_text
from airflow_edge_provider.data.readers import request
from airflow_edge_provider.data.tables import read_sentences
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.held_out import keep_apart

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
INPUTS = {name: ("int64", ["batch", "tokens"]) for name in ("input_ids", "attention_mask", "token_type_ids")}
SENTENCES = ["NA", 'He said "no", twice; then left', "Déjà vu \u2013 €5", "two\nlines", "007", "null"]


def read_texts(path, name):
    return [row.text for row in read_sentences(path, name)]


def write(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_spreadsheets_file_gives_the_sentences(tmp_path, encoding, delimiter, quoting):
    rows = [
        ["Reviews, 2026"],
        [],
        ["", "Label", " Text ", ""],
        *([n, n % 2, s, ""] for n, s in enumerate(SENTENCES)),
    ]
    path = write(tmp_path / "a.csv", [*rows, [""] * 4], encoding, delimiter=delimiter, quoting=quoting)
    assert [(row.text, row.label) for row in read_sentences(path, "a")] == list(
        zip(SENTENCES, "010101", strict=True)
    )


@given(
    st.lists(st.text('ab ,;"\t\n', min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_sentence_survives_csv(tmp_path_factory, sentences, delimiter):
    rows = [["text", "label"], *([sentence, 1] for sentence in sentences)]
    path = write(tmp_path_factory.getbasetemp() / "any.csv", rows, delimiter=delimiter)
    assert read_texts(path, "any") == sentences


@given(
    st.text(st.sampled_from("aeiouRST 01,;\n!?#@%éàüßñ€’“…ÃÂ©日本語дом😀\xa0")),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_unicode_text_is_never_misread(tmp_path_factory, text, encoding):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(text.encode(encoding))
    assert read_text(path, "any") == text


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("glue.tsv", 'sentence\tlabel\n"Well\t1\nit is 5" long"\t0\n', ['"Well', 'it is 5" long"']),
        ("one.csv", 'text\nyes, and no\n"a ""b"""\n', ["yes, and no", 'a "b"']),
        ("hint.csv", "sep=;\ntext;label\na,b;1\ntext;label\nc;0", ["a,b", "c"]),
        ("a.jsonl", '{"text": "NA"}\r\n\r\n{"id": 1, "text": "a\u2028b"}', ["NA", "a\u2028b"]),
        ("prompts.txt", "text\n\nyes, and no\n", ["text", "yes, and no"]),
    ],
)
def test_other_ways_to_write_them(tmp_path, name, content, texts):
    (tmp_path / name).write_bytes(content.encode())
    assert read_texts(tmp_path / name, name) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "review,stars\ngood,5", r"no column 'text' or 'sentence' \(found: review,stars\)"),
        ("a.csv", "label,text\n1,good\n0,bad, very", "line 3 of a.csv has more cells"),
        ("a.csv", 'text,label\n"good,1\nbad,0', "line 2 of a.csv is not valid CSV"),
        ("a.csv", "text,text\na,b", "several columns"),
        ("a.csv", "text,label\n", "holds no text"),
        ("a.csv", "PK\3\4\0\0", "is not text"),
        ("a.jsonl", '{"text": ["a", "b"]}', "'text' on line 1 of a.jsonl is not a string"),
        ("a.jsonl", '{"text": "a"}\n[1]', "line 2 of a.jsonl is not a JSON object"),
    ],
)
def test_a_file_that_is_unclear_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_sentences(tmp_path / name, name)


@pytest.fixture
def table(load, tmp_path):
    def read(rows, inputs=INPUTS, outputs=None, **options):
        return load(write(tmp_path / "a.csv", rows), inputs, outputs, **{"preprocess": MINILM} | options)

    return read


@pytest.mark.parametrize("model", [MINILM, "FacebookAI/roberta-base"])
@pytest.mark.parametrize("length", [None, 6])
def test_the_tokens_are_those_of_transformers(table, model, length):
    from transformers import AutoTokenizer

    padding = (
        {"padding": "max_length", "max_length": length, "truncation": True} if length else {"padding": True}
    )
    expected = AutoTokenizer.from_pretrained(model)(SENTENCES, return_token_type_ids=True, **padding)
    shapes = {"input_ids": [1, length]} if length else None
    data = table([["text"], *zip(SENTENCES)], preprocess=model, shapes=shapes)
    assert {name: array.tolist() for name, array in data.batches(None)[0].items()} == dict(expected)
    assert ["were cut to 6 tokens" in warning for warning in data.warnings] == [True] * bool(length)


def test_labels_are_numbers_or_names_among_the_classes(table):
    def labels(*cells, **options):
        rows = [["review", "mood"], *(["a", cell] for cell in cells)]
        return table(rows, text_column="Review", label_column="mood", **options).labels

    assert labels("2", "0.0").tolist() == [2, 0]
    assert labels("bad", "TRUE", classes=["true", "so-so", "bad"]).tolist() == [2, 0]
    assert labels("1", "3", classes=[1, 2, 3]).tolist() == [0, 2]
    assert labels("1.0", "2,0", classes=[1, 2, 3]).tolist() == [0, 1]
    assert labels("0,125", "-2,5", "3", outputs={"price": ["batch", 1]}).tolist() == [0.125, -2.5, 3]
    with pytest.raises(InputError, match=r"'0' in .* is not among the classes"):
        labels("0", "1", classes=[1, 2, 3])
    assert labels("bad", "good", outputs={"states": ["batch", "tokens", 8]}) is None
    for cells, message in [
        (("bad", "good"), "give classes"),
        (("1", ""), "line 3 of .* has no label"),
        (("1", "1,234"), "line 3 of .* not clearly one number"),
    ]:
        with pytest.raises(InputError, match=message):
            labels(*cells)


def test_a_spreadsheets_total_is_no_sample(table):
    rows = [["text", "label"], ["good", 1], ["fine", 1]]
    with pytest.raises(InputError, match=r"line 4 of .* is the total"):
        table([*rows, ["Total", 2]])
    assert table([*rows, ["Total", 0]]).labels.tolist() == [1, 1, 0]


def test_calibration_samples_across_the_named_column_of_labels(load, tmp_path, monkeypatch):
    monkeypatch.setattr(request, "CALIBRATION_SAMPLES", 4)
    rows = [
        ["text", "mood"],
        *([f"good {n}", "good"] for n in range(200)),
        ["bad 1", "bad"],
        ["bad 2", "bad"],
    ]
    path, strings = write(tmp_path / "a.csv", rows), {"x": ("string", ["N"])}
    data = load(path, strings, use="calibration", label_column="mood", labels="none")
    assert sorted(sample.text.split()[0] for sample in data.samples) == ["bad", "bad", "good", "good"]
    with pytest.raises(InputError, match="no column 'moods'"):
        load(path, strings, label_column="moods")


@pytest.mark.parametrize(("word", "encoding", "read"), [("café", "cp1252", "café"), ("дом", "cp1251", "äîì")])
def test_a_file_in_a_code_page_gets_a_warning_with_what_was_read(load, tmp_path, word, encoding, read):
    data = load(write(tmp_path / "a.csv", [["text"], [f"the {word}"]], encoding), {"x": ("string", ["N"])})
    (warning,) = data.warnings
    assert f"read as Windows-1252; if {read!r} is wrong" in warning


def test_a_model_of_strings_needs_no_tokenizer(table):
    read = partial(table, [["text"], ["NA"], ["longer"]], preprocess=None)
    assert np.array_equal(read({"x": ("string", ["N", 1])}).batches(None)[0]["x"], [["NA"], ["longer"]])
    with pytest.raises(InputError, match="does not name a tokenizer"):
        read()


def test_json_lines_give_what_csv_gives(table, load, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(json.dumps({"sentence": text, "label": 1}) for text in SENTENCES))
    rows = [["text", "label"], *([text, 1] for text in SENTENCES)]
    assert load(path, INPUTS, preprocess=MINILM).sha256 == table(rows).sha256


def test_a_sentence_in_both_files_does_not_both_calibrate_and_check(table):
    calibration = table([["text"], ["one"], ["two"], ["both"]], use="calibration")
    validation = table([["text"], ["both"], ["a sentence that makes the others longer"]])
    assert [sample.text for sample in keep_apart(calibration, validation).calibration.samples] == [
        "one",
        "two",
    ]


@pytest.mark.parametrize(
    ("name", "content", "mentioned"),
    [
        ("a.csv", "id;text;sentiment\n1;good;2\n", True),
        ("a.jsonl", '\n{"text": "good", "sentiment": 2}\n', True),
        ("a.csv", ",review_id,text\n0,7,good\n", False),
        ("a.txt", "good, sentiment\n", False),
    ],
)
def test_a_likely_label_column_under_another_name_is_mentioned(load, tmp_path, name, content, mentioned):
    (tmp_path / name).write_text(content)
    warnings = load(tmp_path / name, {"text": ("string", ["N"])}).warnings
    assert ["(sentiment), name it in label_column" in warning for warning in warnings] == [True] * mentioned
