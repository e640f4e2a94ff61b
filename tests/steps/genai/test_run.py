import json
import math
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer, processors

from airflow_edge_provider.agent.drivers.genai import driver
from airflow_edge_provider.errors import GateError, InputError, RejectedError
from airflow_edge_provider.records import Profile, new_id
from airflow_edge_provider.report.pages import render_report
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import CompareStep, ProfileStep
from airflow_edge_provider.steps.measure.sweep import SweepStep
from tests.support.cells import artifact_of, kinds, night
from tests.support.language_models import CONTEXT, WIDTH, damaged, shuffle
from tests.support.pages import Page, client_of

QUICK = {"settle_s": 0, "threads": 1, "prompt_tokens": 32, "new_tokens": 16}
OUTPUT_LAYER = "lm_head.MatMul.weight_Q4"


def weakened(tiny, tmp_path):
    """With half of the output layer's weights at zero."""
    return damaged(
        tiny.folder,
        tmp_path / "weak",
        OUTPUT_LAYER,
        lambda values: np.where(np.arange(len(values)) % 2, values, 0x80),
    )


def test_a_profile_makes_every_token_though_the_model_would_stop(tiny, run_step, store):
    profile = run_step(ProfileStep.of(model=tiny.int4, runs=1, processes=1, **QUICK))
    (process,) = json.loads(Path(store.files.uri(profile.files["samples"])).read_text())["processes"]
    prefill_ms, decode_ms = (process["phases"][name][0][0] for name in ("prefill", "decode"))
    assert profile.generation.model_dump() == pytest.approx(
        {
            "prompt_tokens": 32,
            "new_tokens": 16,
            "time_to_first_token_ms": prefill_ms,
            "prefill_tokens_per_s": 32e3 / prefill_ms,
            "decode_tokens_per_s": 15e3 / decode_ms,
        }
    )
    assert prefill_ms + decode_ms <= profile.latency_ms.median and profile.load_ms and profile.peak_memory_mb
    assert "MatMulNBits" in {layer.op_type for layer in profile.slowest_layers}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt_tokens": CONTEXT}, f"do not fit in the context of tiny-0.1, which holds {CONTEXT}"),
        ({"target": "npu"}, "was built for cpu"),
        ({"shapes": {"input_ids": [1, 8]}}, "shapes does not apply"),
    ],
)
def test_what_cannot_be_measured_as_asked_is_refused(options, cause, tiny, run_step):
    with pytest.raises(InputError, match=cause):
        run_step(ProfileStep.of(model=tiny.int4, **options))


BOS = "<|endoftext|>"


def template(single):
    return processors.TemplateProcessing(single=single, special_tokens=[(BOS, 0)])


def with_tokenizer(tiny, tmp_path, processor, **config):
    folder = shutil.copytree(tiny.fp32_folder, tmp_path / "model", copy_function=shutil.copyfile)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processor
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | config))
    return folder


@pytest.mark.parametrize("start", [[], [0], [0, 0]])
def test_perplexity_is_that_of_one_plain_pass_over_each_window(start, tiny, run_step, tmp_path):
    model = with_tokenizer(tiny, tmp_path, template([*[BOS] * len(start), "$A", BOS]))
    rows = tiny.text.read_text().splitlines()
    rows[0] = " ".join(rows)
    written = [*rows[:-1], BOS * len(start) + rows[-1]]  # as a chat template would write it
    (tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"body": row}) for row in written))
    invocation = run_step(InvokeStep.of(model=model, inputs=tmp_path / "text.jsonl", text_column="body"))

    tokenizer, windows = Tokenizer.from_file(str(tiny.source / "tokenizer.json")), []
    for row in rows:
        left = start + tokenizer.encode(row).ids
        while len(left) > max(len(start), 1):
            windows.append(left[:CONTEXT])
            left = (start or windows[-1][-1:]) + left[CONTEXT:]
    assert len(windows) > len(rows)
    session, losses = onnxruntime.InferenceSession(model / "model.onnx"), []
    past = {f"past_key_values.0.{part}": np.zeros((1, 2, 0, WIDTH // 2), "f") for part in ("key", "value")}
    for ids in windows:
        feed = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64), **past}
        logits = session.run(["logits"], feed)[0][0]
        chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
        losses += [-math.log(chances[at - 1, ids[at]]) for at in range(max(len(start), 1), len(ids))]
    assert invocation.accuracy.samples == len(losses) > 400
    assert invocation.accuracy.score == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    assert invocation.settings.get("scoring") == ("bos" if start else None)
    # Logits would be 1,280 bytes for each token.
    assert invocation.files["outputs"].size_bytes < 30 * len(losses)


@pytest.mark.parametrize(
    ("processor", "config", "start"),
    [
        (processors.ByteLevel(), {}, []),
        (template("$A"), {"tokenizer_class": "LlamaTokenizer", "bos_token": BOS}, []),  # as Phi-3
        (template(f"{BOS} $A"), {}, [0]),
        (processors.Sequence([processors.ByteLevel(), template(f"{BOS} $A")]), {}, [0]),  # as Llama 3
        (processors.RobertaProcessing((BOS, 0), (BOS, 0)), {}, [0]),
        (None, {"add_bos_token": True}, [0]),
    ],
)
@pytest.mark.parametrize("written", [False, True])
def test_a_timed_prompt_has_the_start_tokens_once(
    processor, config, start, written, tiny, tmp_path, monkeypatch
):
    folder = with_tokenizer(tiny, tmp_path, processor, **config)
    (tmp_path / "texts.json").write_text(json.dumps([BOS * len(start) * written + "the cat sees"]))
    subject = {"model": str(folder / "genai_config.json"), "inputs": str(tmp_path / "texts.json"), **QUICK}
    monkeypatch.setattr(driver, "_generate", lambda model, prompt, new_tokens: prompt.tolist())
    prompt = driver.open_session(subject, driver.prepare(subject))()
    assert len(prompt) == 32 and prompt[: len(start)] == start and 0 not in prompt[len(start) :]


def test_nan_weights_and_another_tokenizer_are_rejected(tiny, run_step, tmp_path):
    broken = damaged(tiny.folder, tmp_path / "nan", "lm_head.MatMul.weight_scales", lambda _: 255)
    other = shutil.copytree(tiny.folder, tmp_path / "other", copy_function=shutil.copyfile)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    del tokenizer["model"]["merges"][5:]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    for model, cause in ((broken, "NaN or infinite"), (other, "into other tokens")):
        with pytest.raises(RejectedError, match=cause):
            run_step(InvokeStep.of(model=model, reference=tiny.fp32, inputs=tiny.text))


def test_limits_are_honoured_or_refused_and_a_word_list_proves_nothing(tiny, run_step, tmp_path):
    (tmp_path / "words.txt").write_text("a\n" * 1100)
    usual = {"model": tiny.int4, "reference": tiny.fp32, "inputs": tiny.text}
    for options, error, cause in (
        ({"min_cosine": 0.5}, InputError, "min_cosine does not apply"),
        ({"inputs": tmp_path / "words.txt"}, InputError, "0 tokens to predict, too few"),
        (
            {"model": weakened(tiny, tmp_path), "max_perplexity_rise": 0, "min_agreement": 0},
            RejectedError,
            "perplexity rose",
        ),
    ):
        with pytest.raises(error, match=cause):
            run_step(InvokeStep.of(**usual | options))


def test_compare_checks_the_next_tokens_of_its_two_sides(tiny, run_step, tmp_path):
    options = {
        "baseline": tiny.int4,
        "inputs": tiny.text,
        "runs": 2,
        "processes": 1,
        "layers": False,
        **QUICK,
    }
    options["fail_on"] = ["answers_changed"]
    same = run_step(CompareStep.of(candidate=tiny.int4, candidate_options={"threads": 2}, **options))
    assert (same.accuracy.agreement, same.accuracy.verified) == (1, True)
    ruined = damaged(tiny.folder, tmp_path / "ruined", OUTPUT_LAYER, shuffle)
    step = CompareStep.of(candidate=ruined, **options)
    step.enforce(same)
    with pytest.raises(GateError, match="its outputs differ from the baseline's"):
        step.enforce(run_step(step))


def test_over_ssh_one_more_layer_is_slower_and_damaged_weights_are_rejected(tiny, store, board, tmp_path):
    def run(model, **options):
        options |= {"validation": tiny.text, "layers": False, "energy": False, **QUICK}
        return night(store, model, device=board.url, variant="int4", **options)

    first_night = run(tiny.int4, processes=1, runs=3)
    (first,), page = first_night.cells, Path(first_night.report_uri).read_text()
    assert (first.outcome, first.pinned, first.verified) == ("ok", True, True)
    assert first.score == pytest.approx(tiny.int4.accuracy.score) and first.generation.new_tokens == 16
    prompt = tiny.text.read_text()[:12]
    assert "tokens/s" in page and prompt not in page and "Prompt 1" not in page
    assert f"Prompt 1</b> {prompt}" in render_report(store, first_night, samples=True)

    budget = {"time_to_first_token_ms": 1e-6, "decode_tokens_per_s": 1e9, "prefill_tokens_per_s": 1e-3}
    (deeper,) = run(tiny.deeper, budget=budget).cells
    assert [found.detail.split()[0] for found in deeper.findings if found.kind == "budget"] == list(budget)[
        :2
    ]
    assert deeper.verdict == "slower" and "less_accurate" not in kinds(deeper)
    phases = store.get(deeper.profile_id, Profile).comparison.phases
    assert {name: phase.verdict for name, phase in phases.items()} == {
        "prefill": "slower",
        "decode": "slower",
    }
    assert "decode" in " ".join(found.detail for found in deeper.findings if found.kind == "slower")

    # As if the build had gone wrong, or the device's kernels did.
    ruined = artifact_of(store, damaged(tiny.folder, tmp_path / "ruined", OUTPUT_LAYER, shuffle))
    lineage = {"id": new_id("artifact"), "build": tiny.int4.build, "parents": [tiny.fp32.id]}
    store.put(ruined := ruined.model_copy(update=lineage))
    (rejected,) = run(ruined).cells
    assert rejected.status == "rejected" and "agreement on the next token" in rejected.findings[0].detail


def test_a_ready_folder_is_judged_by_its_baselines_perplexity(tiny, store, tmp_path):
    options = {
        "variant": "int4",
        "validation": tiny.text,
        "layers": False,
        "processes": 1,
        "runs": 3,
        **QUICK,
    }
    (first,) = night(store, str(tiny.folder), **options).cells
    assert first.pinned and "lost against FP32 is not measured" in first.findings[-1].detail
    worse = weakened(tiny, tmp_path)
    (second,) = night(store, str(worse), **options).cells
    assert "less_accurate" in kinds(second)
    was, now = (json.loads(Path(store.find(cell.invocation_id).uri).read_text()) for cell in (first, second))
    shown = json.loads(store.files.read(store.find(second.invocation_id).files["baseline_damage"]))["samples"]
    assert [[sample["text"], sample["reference"]["text"]] for sample in shown] == was["answers"]
    assert [[sample["text"], sample["candidate"]["text"]] for sample in shown] == now["answers"]


def test_a_sweep_has_each_points_tokens_a_second(tiny, store, run_step):
    sweep = run_step(SweepStep.of(model=tiny.int4, vary={"threads": [1, 2]}, processes=1, runs=3, **QUICK))
    page = Page(client_of(store.location).get(f"/records/{sweep.id}"))
    assert all(f"{point.generation.decode_tokens_per_s:.1f} tokens/s" in page.text for point in sweep.points)
