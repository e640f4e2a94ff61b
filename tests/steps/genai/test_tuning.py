"""Rounding a language model on text, and keeping its sensitive layers in 8 bits."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.steps.genai import builder
from airflow_edge_provider.steps.genai.options import GenaiOptions
from airflow_edge_provider.steps.genai.packed import PackedModel
from airflow_edge_provider.steps.genai.step import GenaiStep
from airflow_edge_provider.steps.genai.texts import build_texts
from airflow_edge_provider.steps.genai.tuning import most_sensitive
from airflow_edge_provider.steps.genai.weights import moments_of, to_4_bits, to_8_bits
from airflow_edge_provider.steps.measure.check import accuracy_check_step
from tests.support.language_models import sentences
from tests.support.models import save, tensor
from tests.support.quantize_models import normal


@pytest.fixture
def built_once(tiny, monkeypatch):
    """The builder's INT4 model is copied, since the builder takes seconds to start."""

    def build(source, wanted, trust_remote_code, folder):
        shutil.copytree(tiny.plain_folder, folder / "int4")

    monkeypatch.setattr(builder, "build", build)


def passages(path, rows):
    path.write_text("\n".join(" ".join(sentences(10, seed)) for seed in rows))
    return path


def test_errors_cancel_on_inputs_like_those_that_calibrated():
    inputs = normal(0, 2000, 8) @ normal(1, 8, 64) + normal(2, 2000, 64, scale=0.3)
    inputs[0] *= 1e4  # as a text's first token is
    weight = normal(3, 48, 64)
    tuned, plain = (
        np.linalg.norm(inputs[1000:] @ (to_4_bits(weight, 32, moments).values(64) - weight).T)
        for moments in (moments_of(inputs[:1000]), np.eye(64))
    )
    assert tuned < 0.7 * plain


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("inputs", "block"), [(64, 32), (80, 32), (48, 16)])
def test_the_runtime_reads_the_values_that_were_meant(tmp_path, bits, inputs, block):
    weight = normal(0, 6, inputs)
    weight[1], weight[2] = 0, np.abs(weight[2])
    rounded = to_8_bits(weight, block) if bits == 8 else to_4_bits(weight, block, np.eye(inputs))
    sizes = {"K": inputs, "N": 6, "bits": 4, "block_size": block}
    node = helper.make_node(
        "MatMulNBits", ["x", "w", "s"], ["y"], "layer_Q4", domain="com.microsoft", **sizes
    )
    ends = [tensor("x", [inputs, inputs])], [tensor("y", [inputs, 6])]
    path = save(tmp_path / "model.onnx", [node], *ends, {"w": weight, "s": weight}, external=True)
    model = onnx.load(path, load_external_data=False)
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path)

    PackedModel(tmp_path).save({"layer": rounded})
    (read,) = onnxruntime.InferenceSession(path).run(None, {"x": np.eye(inputs, dtype=np.float32)})
    assert pytest.approx(rounded.values(inputs), abs=1e-5) == read.T
    assert np.abs(read.T - weight).max() < (0.02 if bits == 8 else 0.6)


@pytest.mark.parametrize(("shift", "expected"), [(0.2, []), (0.5, ["1.b"]), (9, ["1.b", "2.b"])])
def test_8_bits_go_to_the_layers_that_do_harm_up_to_a_third(shift, expected):
    harm = {"0.a": 0, "1.a": 0, "2.a": 0, "0.b": 0.2, "1.b": 1, "2.b": 0.3}

    def log_probabilities(texts, changed):
        logits = np.array([[0, shift * sum(harm[layer] for layer in changed)]])
        return logits - np.log(np.exp(logits).sum())

    weights = dict.fromkeys(harm, to_8_bits(np.ones((4, 32), np.float32), 32))
    assert most_sensitive(SimpleNamespace(log_probabilities=log_probabilities), weights, []) == expected


def test_no_passage_both_calibrates_and_checks(store, tmp_path):
    work, many = Workspace(store, tmp_path), passages(tmp_path / "many.txt", range(12))

    def split(**options):
        texts = build_texts(work, GenaiOptions(model="m", **options))
        checking = json.loads(work.path(texts.validation.file).read_text())
        assert not set(checking) & set(texts.calibration)
        return len(texts.calibration), len(checking), len(texts.warnings)

    assert split(calibration=many) == (6, 6, 0)
    assert split(validation=many) == (0, 12, 0)
    assert split(calibration=many, validation=passages(tmp_path / "some.txt", range(8, 14))) == (8, 6, 1)
    assert split(calibration=passages(tmp_path / "few.txt", range(5))) == (0, 5, 1)


def test_the_users_text_rounds_the_weights_and_a_night_leaves_it_out(
    tiny, run_step, store, tmp_path, built_once
):
    text = passages(tmp_path / "text.txt", range(12))
    built = run_step(GenaiStep.of(model=tiny.source, calibration=text))
    assert built.verified and built.sha256 != tiny.int4.sha256 and len(built.details["held_out"]) == 6
    work = Workspace(store, tmp_path)
    check = accuracy_check_step(work, built, {"calibration": str(text)}, built.details["held_out"])
    assert run_step(check).accuracy.samples == built.accuracy.samples


def test_the_same_inputs_give_the_same_file_on_any_number_of_cores(tiny, tmp_path):
    folder, cores = shutil.copytree(tiny.plain_folder, tmp_path / "int4"), os.sched_getaffinity(0)
    (tmp_path / "none.json").write_text("[]")
    os.sched_setaffinity(0, {min(cores)})
    try:
        builder.tune(tiny.fp32_folder, folder, tmp_path / "none.json")
    finally:
        os.sched_setaffinity(0, cores)
    for name in ("model.onnx", "model.onnx.data"):
        assert (folder / name).read_bytes() == (tiny.folder / name).read_bytes()
    assert (folder / name).read_bytes() != (tiny.plain_folder / name).read_bytes()


def test_with_algo_config_the_builders_rounding_is_kept(tiny, run_step, built_once):
    built = run_step(GenaiStep.of(model=tiny.source, builder_options={"algo_config": "default"}))
    assert (
        Path(built.uri).with_name("model.onnx").read_bytes()
        == (tiny.plain_folder / "model.onnx").read_bytes()
    )
