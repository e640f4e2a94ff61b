"""SmolLM2-135M-Instruct: INT4 against FP32, the gate against damage, and decoding against a bare loop.

Both loops run in fresh processes and take turns. A ratio is the median over the turns, with its 95% interval.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from airflow_edge_provider.agent.measure.hardware import physical_cores
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.runtimes.genai.gate import judge, limits_for
from airflow_edge_provider.runtimes.genai.runtime import NEW_TOKENS, PROMPT_TOKENS
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.genai.check import scores_on_worker
from airflow_edge_provider.steps.genai.step import GenaiStep
from airflow_edge_provider.steps.genai.texts import validation_texts
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.store import Store
from benchmarks.quantization import interval
from tests.support.cells import run_step
from tests.support.language_models import damaged, shuffle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_name("genai_text.txt")  # model-written
BARE_LOOP = Path(__file__).with_name("by_hand") / "generate.py"
STORE = Path("~/.cache/edgebench-benchmarks/genai-store").expanduser()
RUNS = 3


def corrupt(values):
    rng = np.random.default_rng(0)
    return np.where(rng.random(len(values)) < 0.01, rng.integers(0, 256, len(values), np.uint8), values)


DAMAGE = {
    "One matrix shuffled": ("layers.10.mlp.down_proj.MatMul.weight_Q4", shuffle),
    "Two bits of every byte cleared": ("proj.MatMul.weight_Q4", lambda values: values & 0xEE),
    "1% of the layers' bytes random": ("proj.MatMul.weight_Q4", corrupt),
    "One matrix packed in the wrong order": (
        "layers.5.mlp.up_proj.MatMul.weight_Q4",
        lambda values: values << 4 | values >> 4,
    ),
    "One matrix's scales zero": ("layers.20.mlp.down_proj.MatMul.weight_scales", np.zeros_like),
    "A small matrix's scales zero": ("layers.15.attn.o_proj.MatMul.weight_scales", np.zeros_like),
}


def accuracy(store, fp32, int4, plain):
    print("| Model | Size | Perplexity | Next-token agreement | Gate |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        work = Workspace(store, Path(scratch))
        texts = validation_texts(work, str(TEXT), None).file
        reference, models = (
            scores_on_worker(work, fp32, texts),
            {"FP32": fp32, "INT4": int4, "The builder's INT4": plain},
        )
        for name, damage in DAMAGE.items():
            folder = damaged(work.path(int4.files["model"]).parent, work.folder() / "model", *damage)
            models[name] = resolve(work, str(folder))
        for name, model in models.items():
            scores, limits = scores_on_worker(work, model, texts), limits_for(model.precision, None, None)
            found = judge(scores, reference, limits, model.details["vocab_size"], verified=True)
            figures = f"{model.size_bytes / 1e6:.0f} MB | {found.score:.1f} | {found.agreement:.1%}"
            print(f"| {name} | {figures} | {'passed' if found.passed else 'rejected'} |", flush=True)
    print(f"On {found.samples} tokens. Target: INT4 within 15% of FP32, in 120 MB; no other passes.\n")


def profile(store, model, threads):
    step = ProfileStep.of(model=model, runs=RUNS, processes=1, layers=False, settle_s=0, threads=threads)
    return run_step(step, store)


def bare_rate(model, threads):
    arguments = [Path(model.uri).parent, threads, PROMPT_TOKENS, NEW_TOKENS, RUNS]
    return float(subprocess.check_output([sys.executable, BARE_LOOP, *map(str, arguments)]))


def speed(store, fp32, int4, turns, threads):
    profiles, ratios = {"FP32": [], "INT4": []}, []
    for turn in range(turns):
        profiles["FP32"].append(profile(store, fp32, threads))
        bare = bare_rate(int4, threads) if turn % 2 else None
        profiles["INT4"].append(profile(store, int4, threads))
        ratios.append(
            profiles["INT4"][-1].generation.decode_tokens_per_s / (bare or bare_rate(int4, threads))
        )
    print("| Model | First token | Prefill | Decode | Peak memory |\n|---|---|---|---|---|")
    for name, records in profiles.items():
        first, prefill, decode = (
            statistics.median(getattr(record.generation, key) for record in records)
            for key in ("time_to_first_token_ms", "prefill_tokens_per_s", "decode_tokens_per_s")
        )
        rates = f"{prefill:.0f} tokens/s | {decode:.1f} tokens/s"
        print(f"| {name} | {first:.0f} ms | {rates} | {records[0].peak_memory_mb:.0f} MB |")
    rates = np.array([[run.generation.decode_tokens_per_s for run in runs] for runs in profiles.values()])
    gain = "{:.2f} ({:.2f} to {:.2f})".format(*interval(rates[1] / rates[0], np.median))
    print(f"\nINT4's decode rate over FP32's: {gain}. Target: 2.")
    ratio = "{:.3f} ({:.3f} to {:.3f})".format(*interval(ratios, np.median))
    print(f"INT4's decode rate over the bare loop's, in {turns} turns: {ratio}. Target: 0.95 to 1.05.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["accuracy", "speed"])
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--threads", type=int, default=physical_cores())
    options = parser.parse_args()
    store = Store(str(STORE))
    int4 = run_step(GenaiStep.of(model=MODEL), store)
    fp32 = store.find(int4.parents[0])
    if options.only != "speed":
        plain = run_step(GenaiStep.of(model=MODEL, builder_options={"algo_config": "default"}), store)
        accuracy(store, fp32, int4, plain)
    if options.only != "accuracy":
        speed(store, fp32, int4, options.turns, options.threads)


if __name__ == "__main__":
    main()
