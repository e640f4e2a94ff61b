"""A recognizer's words, and its word error rate."""

import json

import jiwer
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_edge_provider.accuracy.compare import check_outputs
from airflow_edge_provider.accuracy.findings import of_accuracy
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.accuracy.tasks.ctc import words_of
from airflow_edge_provider.agent.batches import Outputs
from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.night import loss
from airflow_edge_provider.records import Code, Loss, TensorSpec
from tests.support.data import loaded

TOKENS = ["<pad>", "|", "A", "B", "'", "<s>", "<unk>", *"CDEFGHIJKLMNOPQ"]
AUDIO = TensorSpec(name="audio", dtype="float32", shape=["batch", 8000])


def run_of(values, name="logits"):
    return Outputs({name: values}, {name: 0}, 1)


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """``check(reference, candidate, transcripts)``, with each clip's top class in each frame."""
    folder = tmp_path_factory.mktemp("clips")
    for number in range(8):
        soundfile.write(folder / f"{number}.wav", np.zeros(4000), 8000)
    scratch, options = tmp_path_factory.mktemp("scratch"), DataOptions(preprocess={"sample_rate": 8000})
    length = TensorSpec(name="length", dtype="int64", shape=["batch"])
    plain, masked = (loaded(folder, specs, scratch, options=options) for specs in ([AUDIO], [AUDIO, length]))

    def check(reference, candidate, transcripts=None, tokens=TOKENS, *, width=None, form=None, **options):
        data = (masked if options.pop("masked", False) else plain).subset(range(len(reference)))
        data = data.with_labels(transcripts and np.array(transcripts)).changed(classes=tokens)
        width = width or len(tokens)
        scores = np.eye(width) * 9 + np.random.default_rng(0).normal(0, 0.3, (width, width))
        sides = (
            [run_of((form or np.asarray)(scores[list(frames)][None])) for frames in side]
            for side in (reference, candidate)
        )
        return check_outputs(*sides, AccuracyOptions(**options), data=data)

    return check


def spoken(text, frames=60):
    """Each letter for two frames, and then a blank."""
    numbers = [at for sign in text.upper().replace(" ", "|") for at in [TOKENS.index(sign)] * 2 + [0]]
    return numbers + [0] * (frames - len(numbers))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    from transformers import Wav2Vec2CTCTokenizer

    (path := tmp_path_factory.mktemp("tokens") / "vocab.json").write_text(
        json.dumps({token: number for number, token in enumerate(TOKENS)})
    )
    return Wav2Vec2CTCTokenizer(path)


FRAMES = st.lists(st.integers(0, 3), min_size=12, max_size=12).map(lambda frames: [2, *frames])
SENTENCE = st.lists(st.text("ab", min_size=1, max_size=2), min_size=1, max_size=5).map(" ".join)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(FRAMES, FRAMES, SENTENCE), min_size=1, max_size=8))
def test_the_figures_are_those_of_transformers_and_jiwer(check, tokenizer, clips):
    reference, candidate, transcripts = map(list, zip(*clips, strict=True))
    ours, theirs = ([tokenizer.decode(frames).lower() for frames in side] for side in (reference, candidate))
    accuracy = check(reference, candidate, transcripts).accuracy
    assert (accuracy.model_task, accuracy.metric) == ("ctc", "wer")
    assert accuracy.reference_score == pytest.approx(jiwer.wer(transcripts, ours))
    assert accuracy.score == pytest.approx(jiwer.wer(transcripts, theirs))
    assert accuracy.agreement == pytest.approx(max(0, 1 - jiwer.wer(ours, theirs)))


def test_case_and_punctuation_are_no_errors():
    assert words_of("“Don’t,” said the WELL-known 'Straße'.") == [
        "don't",
        "said",
        "the",
        "well",
        "known",
        "strasse",
    ]
    assert words_of("打开wifi吧。 नमस्ते") == ["打", "开", "wifi", "吧", "नमस्ते"]


@pytest.mark.parametrize(
    ("tokens", "width", "frames"),
    [
        (["-", "|", "h", "i", "o"], 5, [0, 2, 2, 0, 3, 1, 2, 4, 0, 4]),  # torchaudio
        (["▁h", "i", "o", "[UNK]"], 5, [4, 0, 0, 1, 4, 0, 2, 4, 2, 4]),  # NeMo, whose blank has no name
        (["h", "##i", "##o", "<s>", "[PAD]"], 5, [3, 0, 1, 1, 4, 0, 2, 4, 2, 3]),
        ([" ", "h", "i", "o", "<blk>"], 5, [1, 2, 0, 0, 1, 3, 4, 3, 0, 4]),
    ],
)
@pytest.mark.parametrize(
    "form", [None, lambda scores: scores.transpose(0, 2, 1), lambda scores: scores[None]]
)
def test_other_vocabularies_and_layouts_give_the_same_words(check, tokens, width, frames, form):
    assert check([frames], [frames], ["Hi, hoo"], tokens, width=width, form=form).accuracy.score == 0


def test_a_clip_with_as_many_frames_as_tokens_is_read_like_the_others(check):
    said = [spoken("ab"), spoken("ba a", len(TOKENS))]
    assert (
        check(said, said, ["ab", "ba a"], form=lambda scores: scores.transpose(0, 2, 1)).accuracy.score == 0
    )


def test_words_decide_and_not_frames(check):
    said = spoken("ab ba", 200)
    later = check([said], [np.roll(said, 2)], ["ab ba"]).accuracy
    assert later.passed and later.verified
    one_frame = check([said], [[*said[:2], 7, *said[3:]]])
    assert one_frame.accuracy.codes == {Code.AGREEMENT} and one_frame.accuracy.cosine > 0.99
    (shown,) = one_frame.damage().samples
    assert [(part.text, part.changed) for part in shown.candidate.parts] == [("acb", True), ("ba", False)]


def test_frames_that_the_model_was_told_are_padding_have_no_words(check):
    said = spoken("ab")
    noisy = [*said[:40], 1, 3, *said[42:]]
    assert check([said], [noisy], masked=True).accuracy.agreement == 1
    assert check([said], [noisy]).accuracy.agreement == 0


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)], ids=["frames first", "frames last"])
def test_padding_does_not_hide_damage_to_an_encoders_few_real_frames(tmp_path, axes):
    soundfile.write(tmp_path / "short.wav", np.zeros(8000), 8000)
    options = DataOptions(preprocess={"sample_rate": 8000, "seconds": 30})
    spec = AUDIO.model_copy(update={"shape": ["batch", "time"]})
    data = loaded(tmp_path / "short.wav", [spec], tmp_path, options=options)
    hidden, noise = np.random.default_rng(0).normal(size=(2, 1, 1500, 384))
    in_clip = (np.arange(1500) < 50)[:, None]

    def cosine(damaged):
        sides = (
            [run_of(side.transpose(axes), "hidden")] for side in (hidden, hidden + 0.3 * noise * damaged)
        )
        return check_outputs(*sides, AccuracyOptions(model_task="values"), data=data).accuracy.cosine

    assert cosine(in_clip) < 0.97 and cosine(~in_clip) == pytest.approx(1)


def test_a_reference_that_hears_nothing_or_nonsense_verifies_nothing(check):
    assert Code.NOTHING_COMPARED in check([spoken("")], [spoken("")]).accuracy.codes
    nonsense = check([spoken("ab")], [spoken("ab")], ["other words"]).accuracy
    assert nonsense.near_chance and not nonsense.verified


def test_unknown_or_wrong_tokens_are_refused_with_the_remedy(check):
    for tokens, options in [(None, {}), (None, {"model_task": "ctc"}), (TOKENS[:9], {"model_task": "ctc"})]:
        with pytest.raises(InputError, match="give classes"):
            check([spoken("a")], [spoken("a")], tokens=tokens, width=len(TOKENS), **options)
    sounds = [f"sound {number}" for number in range(len(TOKENS))]
    assert check([spoken("a")], [spoken("a")], tokens=sounds).accuracy.model_task != "ctc"


def test_a_rise_counts_in_points_and_adds_up_over_promotions(check):
    accuracy = check([spoken("a")], [spoken("a")], ["a"]).accuracy
    low, middle, high = (accuracy.model_copy(update={"score": score}) for score in (0.01, 0.025, 0.04))
    assert not [
        *of_accuracy(low, middle, 0.02),
        *of_accuracy(middle, high, 0.02),
        *of_accuracy(high, low, 0.02),
    ]
    (found,) = loss.of_summed_accuracy(loss.add_accuracy(Loss(), low, middle), middle, high, 0.02)
    assert "word error rate rose from 0.01 to 0.04 on 1 sample" in found.detail
