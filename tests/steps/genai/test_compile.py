import json
import re
import shutil
from pathlib import Path

import onnx
import pytest

from airflow_edge_provider.errors import InputError, JobError, RejectedError, StoreError
from airflow_edge_provider.steps.genai import builder
from airflow_edge_provider.steps.genai.source import identify
from airflow_edge_provider.steps.genai.step import GenaiStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from tests.support.airflow_home import REPO
from tests.support.language_models import checkpoint


@pytest.fixture
def builds(monkeypatch):
    """What the builder was asked for. It does not run."""
    asked = []

    def refuse(checkpoint, wanted, *_):
        asked.append(wanted)
        raise JobError("not built")

    monkeypatch.setattr(builder, "build", refuse)
    return asked


def test_int4_is_built_from_fp32_and_checked_against_it(tiny):
    fp32, int4, accuracy = tiny.fp32, tiny.int4, tiny.int4.accuracy
    assert (int4.model, int4.format, int4.precision, fp32.precision) == ("tiny-0.1", "genai", "int4", "fp32")
    assert int4.size_bytes < fp32.size_bytes / 3 and int4.verified and accuracy.passed
    assert (accuracy.metric, accuracy.model_task) == ("perplexity", "generation")
    assert 1 < accuracy.reference_score < 3 and accuracy.score != accuracy.reference_score


def test_a_models_own_code_runs_only_when_asked(tiny):
    assert tiny.code_ran == (False, True)


def test_a_cached_build_is_judged_anew(tiny, builds, run_step):
    again = run_step(GenaiStep.of(model=tiny.source))
    assert (again.cached, again.sha256, again.verified) == (True, tiny.int4.sha256, False)
    assert run_step(GenaiStep.of(model=tiny.source, precision="fp32")).sha256 == tiny.fp32.sha256
    with pytest.raises(RejectedError, match="is that of guessing") as rejection:
        run_step(GenaiStep.of(model=tiny.source, validation=REPO / "benchmarks" / "genai_text.txt"))
    assert len(json.loads(rejection.value.files["damage"])["samples"]) == 3
    assert builds == []


def test_other_options_or_weights_are_built_again(tiny, builds, run_step, tmp_path):
    changed = shutil.copytree(tiny.source, tmp_path / tiny.source.name)
    with (changed / "model.safetensors").open("ab") as weights:
        weights.write(b" ")
    for options in ({"model": tiny.source, "builder_options": {"block_size": 16}}, {"model": changed}):
        with pytest.raises(JobError, match="not built"):
            run_step(GenaiStep.of(**options))
    assert builds == [{"int4": {"block_size": 16}}, {"fp32": {}, "int4": {}}]


def test_a_ready_folder_is_taken_as_it_is(tiny, builds, run_step):
    # The two have the same genai_config.json.
    for folder, built in ((tiny.folder, tiny.int4), (tiny.fp32_folder, tiny.fp32)):
        taken = run_step(GenaiStep.of(model=folder))
        assert (taken.sha256, taken.precision, taken.build) == (built.sha256, built.precision, {})
    with pytest.raises(InputError, match="holds an int4 model, but precision is fp32"):
        run_step(GenaiStep.of(model=tiny.folder, precision="fp32"))


def _edit_config(change):
    def edit(folder):
        config = json.loads((folder / "genai_config.json").read_text())
        change(config["model"])
        (folder / "genai_config.json").write_text(json.dumps(config))

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "model.onnx.data").unlink(), "lacks its weights"),
        (lambda folder: (folder / "model.onnx.data").write_bytes(b"cut"), "is truncated"),
        (lambda folder: (folder / "tokenizer_config.json").unlink(), "has no tokenizer_config.json"),
        (lambda folder: (folder / "genai_config.json").write_text("{"), "is not JSON"),
        (lambda folder: (folder / "genai_config.json").unlink(), "is not a folder with a config.json"),
        (_edit_config(lambda model: model.update(vision={})), "has a separate vision model"),
        (_edit_config(lambda model: model["decoder"].update(filename="../a.onnx")), "has no ../a.onnx"),
        (
            _edit_config(lambda model: model["decoder"]["session_options"].update(custom_ops_library="a.so")),
            "would run the code in a.so",
        ),
    ],
)
def test_a_broken_folder_is_refused(damage, cause, tiny, run_step, tmp_path):
    damage(shutil.copytree(tiny.folder, tmp_path / "ready", copy_function=shutil.copyfile))
    with pytest.raises(InputError, match=cause):
        run_step(GenaiStep.of(model=tmp_path / "ready"))


def test_bad_options_are_refused_before_any_build(builds, run_step, tmp_path):
    source = checkpoint(tmp_path / "source")
    (tmp_path / "short.txt").write_text("Too short.")
    for options, cause in (
        ({"validation": tmp_path / "short.txt"}, "10 characters of text, too few"),
        ({"revision": "v2"}, "revision is for a Hugging Face id"),
        ({"builder_options": {"hf_remote": True}}, "'hf_remote' cannot be set here"),
        ({"builder_options": {"hf_remote ": True}}, "cannot be set here"),
    ):
        with pytest.raises(InputError, match=cause):
            run_step(GenaiStep.of(model=source, **options))
    assert builds == []


@pytest.mark.system
def test_weights_that_a_checkpoint_lacks_are_not_made_up(run_step, tmp_path):
    source = checkpoint(tmp_path / "source", layers=1, num_hidden_layers=2)
    with pytest.raises(InputError, match=r"lacks weights, such as model\.layers\.1"):
        run_step(GenaiStep.of(model=source, precision="fp32"))


@pytest.mark.system
def test_a_model_with_a_sliding_window_and_tied_embeddings_is_tuned(run_step, tmp_path):
    import torch
    from transformers import Gemma2Config, Gemma2ForCausalLM

    source = checkpoint(tmp_path / "source")  # for its tokenizer
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    torch.manual_seed(0)
    config = Gemma2Config(**sizes, **heads, sliding_window=512, max_position_embeddings=1024)
    Gemma2ForCausalLM(config).save_pretrained(source)
    built = run_step(GenaiStep.of(model=source))
    graph = onnx.load(Path(built.uri).with_name("model.onnx"), load_external_data=False).graph
    (lookup,) = (node for node in graph.node if node.op_type == "GatherBlockQuantized")
    assert onnx.helper.get_node_attr_value(lookup, "bits") == 8
    assert run_step(ProfileStep.of(model=built, runs=1, processes=1, layers=False, settle_s=0)).generation


@pytest.mark.system
def test_an_id_is_pinned_to_a_commit_and_never_to_a_stale_one(monkeypatch):
    step = GenaiStep.of(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = identify(None, step)
    assert re.fullmatch("[0-9a-f]{40}", source.revision) and not source.is_ready()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(StoreError, match="cannot download the commit"):
        identify(None, step)
    pinned = identify(None, step.model_copy(update={"revision": source.revision}))
    assert pinned == source and not pinned.is_ready()
