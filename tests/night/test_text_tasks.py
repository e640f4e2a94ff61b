"""Rerankers and taggers through the quantizer, a check and nights."""

import json

import pytest

from airflow_edge_provider.errors import RejectedError
from airflow_edge_provider.night import evidence
from airflow_edge_provider.night.get.step import GetStep
from airflow_edge_provider.records import Code
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support import text_models
from tests.support.cells import QUICK, kinds, night
from tests.support.pages import client_of
from tests.support.steady import SteadyDevice

KINDS = {
    "ranking": (text_models.reranker, text_models.pairs, "pairs.csv", 0.15, "ndcg"),
    "token_classification": (text_models.tagger, text_models.tagged, "words.jsonl", 3.0, "entity_f1"),
}
each_task = pytest.mark.parametrize("task", KINDS)
with_and_without_labels = pytest.mark.parametrize("labels", [True, False], ids=["labels", "no labels"])


def made(task, folder, labels):
    """A sound model, a damaged copy, and their data."""
    build, write, name, noise, _ = KINDS[task]
    return (
        build(folder / "sound"),
        build(folder / "damaged", noise=noise),
        write(folder / name, labels=labels),
    )


def tonight(store, model, data, refused=None, **more):
    options = QUICK | {"validation": data, "preprocess": model.parent, "severity": {"larger": "info"}}
    return night(store, model, device=SteadyDevice(refused=refused), **options, **more)


@each_task
@with_and_without_labels
def test_a_sound_int8_passes_and_a_damaged_copy_fails(run_step, tmp_path, task, labels):
    sound, damaged, data = made(task, tmp_path, labels)
    options = {"preprocess": str(sound.parent)}
    int8 = run_step(QuantizeStep.of(model=str(sound), calibration=str(data), **options))
    accuracy = int8.accuracy
    assert (int8.precision, accuracy.model_task, accuracy.passed, accuracy.verified) == (
        "int8",
        task,
        True,
        True,
    )
    assert accuracy.metric == (KINDS[task][-1] if labels else None)
    assert accuracy.agreement > 0.95 and accuracy.max_diff > 0
    run_step(GetStep.of(model=int8.id, output_dir=str(tmp_path / "release")))
    interface = json.loads((tmp_path / "release" / "manifest.json").read_text())["interface"]
    assert (interface["preprocess"], interface["model_task"]) == (options["preprocess"], task)
    assert interface["classes"] == (None if task == "ranking" else text_models.TAGS)
    with pytest.raises(
        RejectedError, match=r"(rank correlation|F1 of its entities).* below min_agreement"
    ) as error:
        run_step(InvokeStep.of(model=str(damaged), reference=str(sound), inputs=str(data), **options))
    assert ("more than max_accuracy_drop" in error.value.cause) == labels


@each_task
@with_and_without_labels
def test_a_damaged_model_turns_a_night_red_and_only_its_page_has_the_text(store, tmp_path, task, labels):
    sound, damaged, data = made(task, tmp_path, labels)
    tonight(store, sound, data)
    second = tonight(store, damaged, data, budget={"accuracy": 0.99} if labels else None)
    (cell,) = second.cells
    assert set(kinds(cell, "error")) == ({"less_accurate", "budget"} if labels else {"answers_changed"})
    assert (cell.model_task, cell.baseline_score) == (task, pytest.approx(1) if labels else None)
    key = {"model": "net", "device": "board", "variant": "fp32"}
    page = client_of(store.location).get(f"/records/{second.id}/cell", params=key).text
    assert "<mark>" in page and ("<ol class=" if task == "ranking" else "[PER]") in page
    assert all(b"<mark>" not in store.files.read(blob) for blob in second.files.values())


@pytest.mark.parametrize(("labels", "by_record"), [(True, False), (False, False), (False, True)])
def test_a_baseline_keeps_its_own_tokenizer_length_and_order_of_tags(store, tmp_path, labels, by_record):
    data = text_models.tagged(tmp_path / "words.jsonl", labels=labels)
    (first,) = tonight(store, text_models.tagger(tmp_path / "old"), data).cells
    other = text_models.tagger(tmp_path / "new", tags=text_models.TAGS[::-1], pieces=True, length=48)
    (cell,) = tonight(store, other, data, refused=by_record and first.sha256).cells
    assert cell.accuracy_evidence == (evidence.RECORDED if by_record else evidence.COMPARED)
    assert not {"less_accurate", "answers_changed"} & set(kinds(cell))
    assert (cell.baseline_score, cell.score, cell.baseline_agreement) == (
        (1, 1, None) if labels else (None, None, 1)
    )


def test_a_type_of_entity_that_is_lost_is_named(store, tmp_path):
    data = text_models.tagged(tmp_path / "words.jsonl")
    tonight(store, text_models.tagger(tmp_path / "old"), data)
    fewer = text_models.tagger(tmp_path / "new", tags=text_models.TAGS[:3], blind_to=["LOC"])
    (cell,) = tonight(store, fewer, data).cells
    assert "the F1 of 'LOC' fell from 1.000 to 0.000" in [found.detail for found in cell.findings]


def test_a_check_that_passes_on_real_data_does_not_call_the_model_unchecked(run_step, tmp_path):
    sound, _, data = made("ranking", tmp_path, labels=False)
    int8 = run_step(QuantizeStep.of(model=str(sound), shapes={"input_ids": [1, 8]}))
    options = {"model": int8.id, "inputs": str(data), "preprocess": str(sound.parent)}
    for reference, verified in ((str(sound), True), (None, False)):
        run = run_step(InvokeStep.of(reference=reference, **options))
        assert (
            run.verified == verified != (Code.UNVERIFIED in [warning.code for warning in run.coded_warnings])
        )
