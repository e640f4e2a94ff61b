"""Folders of audio: their files, their tensors, and their transcripts or classes."""

import json

import numpy as np
import pytest
import soundfile
from pydantic import ValidationError

from airflow_edge_provider.data.audio import clips
from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.errors import InputError
from tests.support import speech

WAVEFORM = {"input_values": ["batch", "time"]}
FRAMES = {"logits": ["batch", "frames", len(speech.TOKENS)]}
AT_16K = {"sample_rate": 16000}
WAV2VEC2, WHISPER = "facebook/wav2vec2-base-960h", "openai/whisper-tiny"


def chord(rate, seconds=0.5):
    time = np.arange(round(rate * seconds)) / rate
    return 0.3 * np.sin(2 * np.pi * 440 * time) + 0.2 * np.sin(2 * np.pi * 1250 * time)


def feeds(data):
    return list(data.batches())


@pytest.fixture
def noises(tmp_path):
    """A folder, and its waveforms: one shorter than a second and one longer, with silence and an offset."""
    waveforms = [np.float32(speech.say(text, 16000) + 0.01) for text in ("abc", "abc def ghij")]
    waveforms[1][3000:5000] = 0
    (folder := tmp_path / "noises").mkdir()
    for number, waveform in enumerate(waveforms):
        soundfile.write(folder / f"{number}.wav", waveform, 16000, "FLOAT")
    return folder, waveforms


@pytest.fixture
def transcribed(load, tmp_path):
    folder = speech.utterances(tmp_path / "clips", 3, transcripts=False)

    def read(text=None, name="metadata.csv", encoding="utf-8", **options):
        if text is not None:
            (folder / name).write_bytes(text.encode(encoding))
        options = {"preprocess": speech.PREPROCESS, "classes": speech.TOKENS} | options
        return load(folder, WAVEFORM, FRAMES, **options)

    read.folder = folder
    return read


def transcripts(data):
    return [sample.label for sample in data.samples]


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype", "error"),
    [
        ("a.wav", 8000, 1, "PCM_U8", 0.02),
        ("a.WAV", 16000, 1, "PCM_16", 1e-4),
        ("a.wav", 44100, 2, "PCM_24", 1e-3),
        ("a.wav", 96000, 6, "FLOAT", 1e-3),
        ("a.wav", 8000, 1, "ULAW", 0.03),
        ("\udce9.flac", 22050, 2, "PCM_16", 1e-3),
        ("a.ogg", 48000, 2, "VORBIS", 0.05),
        ("a.ogg", 48000, 1, "OPUS", 0.1),
        ("a.mp3", 32000, 1, "MPEG_LAYER_III", 0.05),
    ],
)
def test_any_format_rate_width_and_channels_give_one_waveform(
    load, tmp_path, name, rate, channels, subtype, error
):
    (folder := tmp_path / "clips").mkdir()
    balance = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    with open(folder / name, "wb") as file:
        soundfile.write(file, np.outer(chord(rate), balance), rate, subtype, format=name.rpartition(".")[2])
    ((waveform,),) = feeds(load(folder, WAVEFORM, preprocess=AT_16K))[0].values()
    assert waveform.dtype == np.float32 and len(waveform) == 8000
    assert np.abs(waveform - chord(16000))[400:-400].max() < error


def test_what_the_new_rate_cannot_hold_is_filtered_out(load, tmp_path):
    soundfile.write(tmp_path / "high.wav", np.sin(2 * np.pi * 11000 * np.arange(48000) / 48000) / 2, 48000)
    data = load(tmp_path / "high.wav", WAVEFORM, preprocess=AT_16K)
    assert np.abs(feeds(data)[0]["input_values"][0, 400:-400]).max() < 1e-3


@pytest.mark.parametrize("length", [None, 16000])
@pytest.mark.parametrize("masked", [False, True])
def test_waveforms_are_those_of_transformers(load, noises, tmp_path, length, masked):
    from transformers import Wav2Vec2FeatureExtractor

    (folder, waveforms), model = noises, WAV2VEC2
    if masked:
        Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(model := tmp_path / "masked")
    extractor = Wav2Vec2FeatureExtractor.from_pretrained(model)
    shape = ["batch", length or "time"]
    inputs = {"input_values": shape} | ({"attention_mask": ("int64", shape)} if masked else {})
    fixed = {"padding": "max_length", "max_length": length, "truncation": True} if length else {}
    for ours, waveform in zip(feeds(load(folder, inputs, preprocess=model)), waveforms, strict=True):
        theirs = extractor(waveform, sampling_rate=16000, return_tensors="np", **fixed)
        assert ours.keys() == theirs.keys()
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)


@pytest.mark.filterwarnings("ignore:At least one mel filter")
@pytest.mark.parametrize(
    ("kind", "settings", "shape"),
    [
        ("Whisper", None, [80, 3000]),
        ("Whisper", {"feature_size": 128, "chunk_length": 1}, ["mels", "frames"]),
        ("AST", {}, [1024, 128]),
        ("AST", {"max_length": 64, "num_mel_bins": 64, "mean": -6.8, "std": 5.5}, [64, 64]),
    ],
)
def test_spectrograms_are_those_of_transformers(load, noises, tmp_path, kind, settings, shape):
    import transformers

    (folder, waveforms), model = noises, WHISPER
    extractor_class = getattr(transformers, f"{kind}FeatureExtractor")
    if settings is not None:
        extractor_class(**settings).save_pretrained(model := tmp_path / "own")
    data = load(folder, {"x": ["batch", *shape]}, preprocess=model)
    # A baseline is later run with the mapping.
    again = load(folder, {"x": ["batch", *shape]}, preprocess=data.recipe)
    assert again.sha256 == data.sha256
    for ours, waveform in zip(feeds(data), waveforms, strict=True):
        (theirs,) = extractor_class.from_pretrained(model)(waveform, sampling_rate=16000).values()
        np.testing.assert_allclose(ours["x"], np.array(theirs), atol=1e-4)


@pytest.mark.parametrize("shape", [["N", 16000], [1, 1, 16000], [1, 16000, 1], [16000], ["N", "time"]])
def test_clips_are_cut_or_padded_in_the_models_layout(load, noises, shape):
    folder, (short, long) = noises
    data = load(folder, {"x": shape}, preprocess=AT_16K | {"seconds": 1})
    first, second = (feed["x"] for feed in feeds(data))
    assert first.ndim == len(shape)
    assert np.array_equal(first.ravel(), np.pad(short, (0, 16000 - len(short))))
    assert np.array_equal(second.ravel(), long[:16000])
    assert data.warnings == [f"1 of the 2 clips of {folder} were cut to 1 seconds"]
    assert data.samples[0].duration.input_s == 1


def test_lengths_and_16_bit_samples_are_fed_where_the_model_takes_them(load, noises):
    folder, (short, _) = noises
    inputs = {"pcm": ("int16", ["batch", 16000]), "length": ("int64", ["batch"])}
    first, second = feeds(load(folder, inputs, preprocess=AT_16K))
    assert (first["length"].tolist(), second["length"].tolist()) == ([len(short)], [16000])
    assert np.abs(first["pcm"][0, : len(short)] / 32768 - short).max() < 2e-5


def energy(waveform, sample_rate):
    return np.float32([waveform.std(), sample_rate])


def test_a_function_gets_the_waveform_and_its_rate(load, noises):
    folder, (short, _) = noises
    data = load(folder, {"x": ["N", 2]}, preprocess="tests.data.test_audio:energy")
    assert feeds(data)[0]["x"].tolist() == [[pytest.approx(short.std()), 16000]]


def test_only_the_start_of_a_long_recording_is_decoded(load, tmp_path, monkeypatch):
    soundfile.write(tmp_path / "long.wav", chord(8000, 30), 8000)
    decoded, mono = [], clips._mono
    monkeypatch.setattr(clips, "_mono", lambda *given: decoded.append(mono(*given)) or decoded[-1])
    cut = feeds(load(tmp_path / "long.wav", {"x": ["N", 16000]}, preprocess=AT_16K))[0]["x"]
    whole = feeds(load(tmp_path / "long.wav", {"x": ["N", "time"]}, preprocess=AT_16K))[0]["x"]
    assert len(decoded[0]) < 9000 and np.allclose(cut, whole[:, :16000], atol=1e-5)
    monkeypatch.setattr(clips, "MAX_SECONDS", 20)
    with pytest.raises(InputError, match="split it into utterances"):
        load(tmp_path / "long.wav", {"x": ["N", "time"]}, preprocess=AT_16K)


def test_subfolders_or_a_table_give_a_classifiers_labels(load, tmp_path):
    folder = speech.keywords(tmp_path / "words", each=2)
    (folder / "up/notes.m4a").write_bytes(b"x")
    options = {"inputs": {"x": ["N", 4000]}, "preprocess": speech.PREPROCESS}
    data = load(folder, **options, classes=["up", "down", "left"])
    assert data.labels.tolist() == [1, 1, 2, 2, 0, 0] and "up/notes.m4a; convert them" in data.warnings[0]
    rows = (f"{sample.name},{'left' if '0' in sample.name else 'up'}" for sample in data.samples)
    (folder / "metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    assert load(folder, **options, classes=["up", "down", "left"]).labels.tolist() == [2, 0] * 3


@pytest.mark.parametrize(
    ("name", "encoding", "text"),
    [
        ("metadata.csv", "utf-8", 'file_name,transcription\n0001.wav,b\n0000.wav,"a, é"\n0002.wav,NA\n'),
        (
            "Metadata.CSV",
            "utf-16",
            "ID;File_Name;Text\r\n1;.\\0000.wav;a, é\r\n2;0001;b\r\n3;0002.wav;NA\r\n;;\r\n",
        ),
        ("metadata.tsv", "cp1252", "path\tsentence\n/mnt/clips/0000.wav\ta, é\n0001.wav\tb\n0002.wav\tNA"),
        (
            "metadata.jsonl",
            "utf-8-sig",
            "\n".join(
                json.dumps({"file_name": f"000{n}.wav", "text": t}) for n, t in enumerate(["a, é", "b", "NA"])
            ),
        ),
    ],
)
def test_transcripts_are_read_as_people_save_them(transcribed, name, encoding, text):
    data = transcribed(text, name, encoding)
    assert (data.label_kind, transcripts(data)) == ("text", ["a, é", "b", "NA"])


def test_the_folders_own_table_chooses_no_clips_and_a_given_one_does(transcribed, tmp_path):
    data = transcribed("file_name,text\n0001.wav,b\n0002.wav,\ngone.wav,c\n")
    assert transcripts(data) == [None, "b", None]
    assert "lacks: gone.wav" in data.warnings[0] and "score: 0000.wav, 0002.wav" in data.warnings[1]
    assert len(transcribed(labels="none")) == 3 and transcribed(labels="none").label_kind is None
    assert transcribed("file_name,text\n0001.wav,c\n").fingerprint() != data.fingerprint()
    (tmp_path / "manifest.json").write_text('{"audio_filepath": "/data/clips/0002.wav", "text": "z"}')
    assert transcripts(transcribed(labels=tmp_path / "manifest.json")) == ["z"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0000|hello|hello\n", "no column 'file_name'"),
        ("file_name,text\nother.wav,a\n", "none of the clips"),
        ("file_name,text\n0000.wav,a\n0000.wav,b\n", "lines 2 and 3"),
        ("file_name,text\n0000.wav,a, b\n", "more cells"),
    ],
)
def test_an_unclear_table_is_refused_but_does_not_stop_calibration(transcribed, text, cause):
    with pytest.raises(InputError, match=cause):
        transcribed(text)
    assert cause in transcribed(use="calibration").warnings[0]


def test_transcripts_that_give_no_score_are_named(transcribed):
    assert "label_column" in transcribed("file_name,words\n0000.wav,a\n").warnings[0]
    assert transcripts(transcribed(label_column="words")) == ["a", None, None]
    assert "were not used" in transcribed(label_column="words", classes=None).warnings[0]


def test_tokens_come_from_the_hub_model_or_a_file(load, noises, tmp_path):
    folder, outputs = noises[0], {"logits": ["batch", "frames", 32]}
    tokens = load(folder, WAVEFORM, outputs, preprocess=WAV2VEC2).classes
    assert (tokens[0], tokens[4], tokens[5], len(tokens)) == ("<pad>", "|", "E", 32)
    assert load(folder, WAVEFORM, {"hidden": ["batch", "frames", 768]}, preprocess=WAV2VEC2).classes is None
    (tmp_path / "vocab.json").write_text('{",": 1, "<blk>": 0, " ": 2}')
    (tmp_path / "tokens.txt").write_text("<blk> 0 \n,\t1\n  2\n")
    for file in ("vocab.json", "tokens.txt"):
        assert load(folder, WAVEFORM, outputs, preprocess=AT_16K, classes=tmp_path / file).classes == [
            "<blk>",
            ",",
            " ",
        ]


@pytest.mark.parametrize(
    ("inputs", "preprocess", "cause"),
    [
        (WAVEFORM, None, "preprocess does not say"),
        (WAVEFORM, "imagenet", "is for images"),
        (WAVEFORM, "sentence-transformers/all-MiniLM-L6-v2", "no feature extractor"),
        ({"x": ["N", 49, 10, 1]}, AT_16K, "gives a waveform"),
        ({"x": ["N", 128, 3000]}, WHISPER, "80 mel bins"),
        ({"x": ["N", 16000]}, {"sample_rate": 8000, "seconds": 1}, "holds 2 seconds at 8000 Hz"),
        ({"x": ["N", 512], "state": [2, "N", 128]}, AT_16K, "first axis"),
        (
            {"input_ids": ("int64", ["N", "T"]), "encoder_hidden_states": ["N", 1500, 384]},
            WHISPER,
            "encoder alone",
        ),
    ],
)
def test_a_model_that_the_clips_do_not_fit_is_refused(load, noises, inputs, preprocess, cause):
    with pytest.raises(InputError, match=cause):
        load(noises[0], inputs, preprocess=preprocess)


def test_bad_files_and_mappings_are_named(load, tmp_path):
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "nan.wav", np.full(99, np.nan), 8000, "FLOAT")
    soundfile.write(tmp_path / "cut.flac", chord(8000, 5), 8000)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:9000])
    (tmp_path / "text.wav").write_text("not a sound")
    causes = {"empty.wav": "no sound", "nan.wav": "NaN", "cut.flac": "damaged", "text.wav": "damaged"}
    for file, cause in causes.items():
        with pytest.raises(InputError, match=f"{file} .*{cause}"):
            load(tmp_path / file, WAVEFORM, preprocess=AT_16K)
    (tmp_path / "memos").mkdir()
    (tmp_path / "memos/a.m4a").write_bytes(b"x")
    with pytest.raises(InputError, match="ffmpeg"):
        load(tmp_path / "memos", WAVEFORM, preprocess=AT_16K)
    for mapping, cause in [({"seconds": 1}, "sample_rate"), (AT_16K | {"mel_bins": 40}, "set features")]:
        with pytest.raises(ValidationError, match=cause):
            DataOptions(preprocess=mapping)
