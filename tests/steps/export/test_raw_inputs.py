"""Exports that are given images or text, and models from Hugging Face."""

import shutil

import numpy as np
import pytest
from PIL import Image

from airflow_edge_provider.agent.blobs import file_hash
from airflow_edge_provider.data.axes import hints_for
from airflow_edge_provider.data.synthetic import random_dataset
from airflow_edge_provider.onnx_graph.metadata import HUB_ID, stated_details
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep


@pytest.mark.parametrize("example", [True, False])
def test_a_module_is_exported_from_a_folder_of_images(run_step, tmp_path, example):
    import torch

    for number in range(3):
        Image.new("RGB", (20 + number, 9), (number, 50, 200)).save(tmp_path / f"{number}.png")
    model = torch.nn.Conv2d(3, 2, 3)
    factory = (lambda: (model, torch.zeros(1, 3, 12, 12))) if example else (lambda: model)
    artifact = run_step(ExportStep.of(model_factory=factory, inputs=tmp_path, preprocess="imagenet"))
    side = 12 if example else 224
    assert artifact.input_specs[0].shape == ["batch", 3, side, side]
    assert artifact.accuracy.verified
    assert artifact.details["data"]["inputs"]["samples"] == 3


def test_an_export_names_its_source_and_its_data(run_step, cnn, images):
    details = run_step(ExportStep.of(model=cnn, inputs=images)).details
    assert (details["source"]["name"], details["source"]["sha256"]) == (str(cnn), file_hash(cnn))
    assert details["data"]["inputs"]["name"] == str(images)
    np.savez(images, image=np.ones((2, 3, 16, 16), np.float32))
    again = run_step(ExportStep.of(model=cnn, inputs=images)).details
    assert again["data"]["inputs"]["sha256"] != details["data"]["inputs"]["sha256"]


def test_a_hugging_face_model_brings_its_tokenizer_and_its_classes(run_step, tmp_path):
    import torch
    import transformers

    folder, words = tmp_path / "tiny", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very"]
    transformers.BertTokenizer(vocab={word: id_ for id_, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), id2label={0: "sad", 1: "glad"}, **sizes)
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    table = tmp_path / "moods.csv"
    table.write_text(
        "text;label\n" + "".join(f"{'very ' * n}good;glad\n{'very ' * n}bad;sad\n" for n in range(5))
    )

    exported = run_step(ExportStep.of(model=folder, inputs=table))
    assert [spec.shape for spec in exported.input_specs] == [["batch", "sequence"]] * 3
    assert [spec.name for spec in exported.output_specs] == ["logits"]
    assert exported.accuracy.verified
    quantized = run_step(QuantizeStep.of(model=exported, validation=table, recipe="dynamic"))
    assert quantized.accuracy.reference_score == 0.5  # untrained, it gives every sentence one class
    assert (quantized.details["class_names"], quantized.details["tokenizer"]) == (
        ["sad", "glad"],
        str(folder),
    )


def test_a_copy_of_a_file_from_a_hugging_face_id_still_knows_its_tokenizer(run_step, tmp_path):
    exported = run_step(ExportStep.of(model="cross-encoder/ms-marco-MiniLM-L6-v2"))
    copy, table = shutil.copy(exported.uri, tmp_path / "copy.onnx"), tmp_path / "pairs.csv"
    table.write_text("query,passage,label\nwhere is Oslo,I like tea,0\nwhere is Oslo,Oslo is in Norway,1\n")
    accuracy = run_step(InvokeStep.of(model=copy, inputs=table)).accuracy
    assert (accuracy.model_task, accuracy.metric, accuracy.score) == ("ranking", "ndcg", 1)


@pytest.mark.parametrize("place", ["/models/bert", "../bert", "s3://models/bert", "models.text:prepare"])
def test_a_files_metadata_names_no_other_place_than_an_id(place):
    assert stated_details({HUB_ID: place}) == {}


def test_a_processor_that_keeps_the_aspect_ratio_leaves_the_size_dynamic(run_step, tmp_path):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Detr", "size": 32}')
    free = run_step(ExportStep.of(model=tmp_path))
    assert (free.input_specs[0].shape, free.warnings) == (["batch", 3, "height", "width"], [])
    example = random_dataset(free.input_specs, hints=hints_for(free)).example()
    assert example["pixel_values"].shape == (1, 3, 32, 32)
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (20, 10)).save(tmp_path / "photos" / "wide.png")
    run = run_step(InvokeStep.of(model=free, inputs=tmp_path / "photos"))  # it knows its processor
    assert run.settings["shapes"] == {"pixel_values": [1, 3, 32, 64]}
