"""Tiny models of speech through the quantizer and through nights."""

import pytest

from airflow_edge_provider.errors import RejectedError
from airflow_edge_provider.night import evidence
from airflow_edge_provider.records import Invocation
from airflow_edge_provider.records.damage import AGAINST_BASELINE, Damage
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support import speech
from tests.support.cells import QUICK, kinds, night
from tests.support.steady import SteadyDevice

DEAF_TO = "abc"  # these letters are under a twentieth of the frames


@pytest.fixture
def clips(tmp_path):
    return speech.utterances(tmp_path / "clips")


@pytest.fixture
def sound(tmp_path):
    return speech.recognizer(tmp_path / "sound.onnx")


@pytest.fixture
def deaf(tmp_path):
    return speech.recognizer(tmp_path / "deaf.onnx", deaf_to=DEAF_TO)


def tonight(store, model, clips, budget=None, refused=None, **more):
    data = {"validation": clips, "preprocess": speech.PREPROCESS} | more
    options = QUICK | {"severity": {"larger": "info"}, "budget": budget}
    return night(store, model, device=SteadyDevice(refused=refused), data=data, **options).cells[0]


@pytest.mark.parametrize("labels", [None, "none"])
def test_a_damaged_recognizer_is_rejected(run_step, clips, sound, deaf, labels):
    options = {"inputs": clips, "preprocess": speech.PREPROCESS, "labels": labels}
    with pytest.raises(RejectedError, match="word error rate against the reference's words") as caught:
        run_step(InvokeStep.of(model=deaf, reference=sound, **options))
    assert ("word error rate rose from 0 to" in caught.value.cause) == (labels is None)


@pytest.mark.parametrize("labels", [None, "none"])
def test_a_damaged_keyword_spotter_is_rejected(run_step, tmp_path, labels):
    options = {
        "inputs": speech.keywords(tmp_path / "words"),
        "preprocess": speech.PREPROCESS,
        "labels": labels,
    }
    sound, damaged = speech.spotter(tmp_path / "sound.onnx"), speech.spotter(tmp_path / "bad.onnx", "dul")
    with pytest.raises(RejectedError, match="agreement") as caught:
        run_step(InvokeStep.of(model=damaged, reference=sound, **options))
    assert ("accuracy fell from 1 to" in caught.value.cause) == (labels is None)


def test_a_sound_int8_recognizer_is_verified_and_passes_its_night(run_step, store, tmp_path, clips, sound):
    calibration = speech.utterances(tmp_path / "more", 6, first=100)
    options = {"calibration": calibration, "validation": clips, "preprocess": speech.PREPROCESS}
    built = run_step(QuantizeStep.of(model=sound, **options))
    accuracy = built.accuracy
    assert (built.precision, built.verified, accuracy.model_task) == ("int8", True, "ctc")
    assert (accuracy.metric, accuracy.reference_score, accuracy.score, accuracy.agreement) == ("wer", 0, 0, 1)
    cell = tonight(store, built.id, clips, budget={"accuracy": 0.1, "real_time_factor": 100})
    assert (cell.outcome, cell.verified, cell.score) == ("ok", True, 0)


def test_a_sound_int8_keyword_spotter_is_verified(run_step, tmp_path):
    data = {
        "calibration": speech.keywords(tmp_path / "a", 3, 50),
        "validation": speech.keywords(tmp_path / "b"),
    }
    model = speech.spotter(tmp_path / "net.onnx")
    built = run_step(QuantizeStep.of(model=model, preprocess={"sample_rate": 8000, "seconds": 0.5}, **data))
    assert (built.precision, built.verified, built.accuracy.score) == ("int8", True, 1)


def test_a_higher_word_error_rate_fails_the_night_and_shows_the_words(store, tmp_path, clips, sound, deaf):
    first = tonight(store, sound, clips)
    for refused, kind in ((None, evidence.COMPARED), (first.sha256, evidence.RECORDED)):
        cell = tonight(store, deaf, clips, budget={"accuracy": 0.1}, refused=refused)
        assert (cell.accuracy_evidence, cell.baseline_score) == (kind, 0) and cell.score > 0.2
        assert set(kinds(cell, "error")) == {"less_accurate", "budget"}
        assert any("word error rate rose from 0 to" in found.detail for found in cell.findings)
        file = store.get(cell.invocation_id, Invocation).files[AGAINST_BASELINE]
        worst = Damage.model_validate_json(store.files.localize(file, tmp_path).read_text()).samples[0]
        said = speech.sentence(int(worst.name[:4]))
        assert (worst.text, worst.reference.text) == (f"{said.capitalize()}.", "0 errors in 4 words")
        marked = [(word, bool({*word} & {*DEAF_TO})) for word in said.split()]
        assert [(part.text, part.changed) for part in worst.reference.parts] == marked


def test_a_lower_word_error_rate_passes(store, clips, sound, deaf):
    tonight(store, deaf, clips)
    cell = tonight(store, sound, clips)
    assert cell.score == 0 < cell.baseline_score and not kinds(cell, "error")


def test_without_transcripts_changed_words_fail_the_night(store, clips, sound, deaf):
    tonight(store, sound, clips, labels="none")
    cell = tonight(store, deaf, clips, labels="none")
    assert kinds(cell, "error") == ["answers_changed"] and cell.baseline_agreement < 0.8


@pytest.mark.parametrize("labels", [None, "none"])
def test_a_baseline_keeps_its_own_rate_tokens_and_frames(store, tmp_path, clips, labels):
    old = speech.recognizer(tmp_path / "old.onnx", named=False)
    tonight(store, old, clips, classes=speech.TOKENS, labels=labels)
    tokens = [*speech.TOKENS[::-1], "<unk>"]
    new = speech.recognizer(tmp_path / "new.onnx", tokens, rate=16000, hop_s=0.01, named=False)
    cell = tonight(store, new, clips, classes=tokens, labels=labels, preprocess={"sample_rate": 16000})
    assert cell.accuracy_evidence == evidence.COMPARED and not {*kinds(cell, "error")} - {"slower"}
    assert (cell.baseline_agreement == 1) if labels else (cell.score == cell.baseline_score == 0)


@pytest.mark.parametrize("on_clips", [True, False], ids=["clips", "random data"])
def test_the_real_time_factor_is_the_latency_over_the_timed_audio(store, tmp_path, on_clips):
    words, model = speech.keywords(tmp_path / "words", 1), speech.spotter(tmp_path / "net.onnx")
    timed = {"shapes": {"audio": [4, 4000]}, "inputs": words if on_clips else None}
    cell = tonight(store, model, words, {"real_time_factor": 1e-9}, **timed)
    assert cell.real_time_factor == pytest.approx(cell.median_ms / 1000 / (4 * 0.5))
    assert [found.about for found in cell.findings if found.kind == "budget"] == ["real_time_factor"]
