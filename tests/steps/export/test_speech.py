"""Tiny Hugging Face models of speech, from their folders."""

from contextlib import nullcontext

import pytest
import torch
import transformers

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.export import framework
from airflow_edge_provider.steps.export.exporters.exporter import Exporter
from airflow_edge_provider.steps.export.process import ExporterClient
from airflow_edge_provider.steps.genai.source import text_model
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from tests.support import speech


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """Importing transformers again would take longer than all else."""
    monkeypatch.setattr(
        framework, "exporter_process", lambda *_: nullcontext(ExporterClient(Exporter().call, None))
    )
    torch.manual_seed(0)


@pytest.fixture
def clips(tmp_path):
    return speech.utterances(tmp_path / "clips", 3, words=1)


@pytest.mark.parametrize("masked", [False, True])
def test_a_recognizer_needs_only_its_folder_and_clips(export, run_step, tmp_path, clips, masked):
    (folder := tmp_path / "model").mkdir()
    (folder / "vocab.json").write_text('{"a": 0, "b": 1, "_": 2, "[UNK]": 3, "[PAD]": 4}')
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "word_delimiter_token": "_"}
    transformers.Wav2Vec2Processor(
        transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masked),
        transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", **special),
    ).save_pretrained(folder)
    config = transformers.Wav2Vec2Config(
        vocab_size=5,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[8, 8],
        conv_stride=[20, 16],
        conv_kernel=[20, 16],
        num_conv_pos_embeddings=4,
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)

    artifact = export(model=str(folder), inputs=clips)
    assert artifact.verified and artifact.details["class_names"] == ["a", "b", "|", "[UNK]", "<pad>"]
    assert [spec.shape for spec in artifact.input_specs] == [["batch", "time"]] * (1 + masked)
    assert artifact.output_specs[0].shape == ["batch", "frames", 5]
    accuracy = run_step(InvokeStep.of(model=artifact.id, reference=artifact.id, inputs=clips)).accuracy
    assert (accuracy.model_task, accuracy.metric, accuracy.agreement) == ("ctc", "wer", 1)


def test_whisper_gives_its_encoder_and_refuses_its_decoder(export, run_step, tmp_path, clips):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(d_model=16, max_source_positions=50, **both)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder := tmp_path / "model")
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)

    artifact = export(model=str(folder), inputs=clips)
    assert artifact.verified and "only the encoder was exported" in artifact.warnings[0]
    assert [spec.shape for spec in artifact.input_specs] == [["batch", 80, 100]]
    invocation = run_step(InvokeStep.of(model=artifact.id, reference=artifact.id, inputs=clips))
    assert invocation.accuracy.model_task == "embedding" and "transcripts of" in invocation.warnings[0]
    with pytest.raises(InputError, match="use the encoder alone"):
        export(model=str(folder), shapes={"decoder_input_ids": [1, 4]})
    with pytest.raises(InputError, match="gives its encoder"):
        text_model(folder)


def test_a_module_without_an_example_takes_its_shape_from_the_clips(export, clips):
    preprocess = {"sample_rate": 8000, "features": "whisper", "mel_bins": 20}
    artifact = export(model_factory=lambda: torch.nn.Conv1d(20, 3, 3), inputs=clips, preprocess=preprocess)
    batch, bins, frames = artifact.input_specs[0].shape
    assert artifact.verified and (batch, bins) == ("batch", 20) and isinstance(frames, str)
