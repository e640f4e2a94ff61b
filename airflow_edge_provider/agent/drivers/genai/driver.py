"""ONNX Runtime GenAI on the device. One timed run reads a prompt and generates a fixed number of tokens.

The runtime takes its telemetry switch from ``ORT_DISABLE_TELEMETRY``, which the agent sets as it starts.
"""

from __future__ import annotations

import importlib
import json
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple

from ...measure.hardware import module_fingerprint
from ...protocol import Invoked, PhaseTimes, Probe, Settings, Subject
from ...task import Task, WorkError
from ..onnxruntime.driver import NodeTime, summarize_trace
from .model import ModelArgs, encode, greedy, load, read_texts, start_tokens
from .scoring import write_scores as write_scores

SCORES = "scores.json"
_TRACED_RUNS = 2


class GenaiSubject(Subject, ModelArgs):
    prompt_tokens: int
    new_tokens: int


class Prompt(NamedTuple):
    start: list[int]
    text: str


def fingerprint(settings: Settings) -> str:
    return module_fingerprint("onnxruntime_genai", "onnxruntime", "numpy")


def probe(settings: Settings) -> Probe:
    try:
        import onnxruntime
        import onnxruntime_genai
    except ImportError as error:
        return {"problem": str(error) or "its import failed"}
    return {"version": onnxruntime_genai.__version__, "details": {"onnxruntime": onnxruntime.__version__}}


def prepare(subject: GenaiSubject) -> Prompt:
    importlib.import_module("onnxruntime_genai")
    return Prompt(start_tokens(subject), "\n".join(read_texts(subject)))


def open_session(
    subject: GenaiSubject, prompt: Prompt, **session_options: object
) -> Callable[[], PhaseTimes]:
    import numpy as np

    model, tokenizer = load(subject, **session_options)
    length = subject["prompt_tokens"]
    text = np.resize(encode(tokenizer, prompt.text, prompt.start), length)  # repeated where it is too short
    tokens = np.array([*prompt.start, *text][:length], np.int32)
    return lambda: _generate(model, tokens, subject["new_tokens"])


def _generate(model: Any, prompt: Any, new_tokens: int) -> PhaseTimes:
    started = time.perf_counter()
    generator = greedy(model, len(prompt) + new_tokens)
    generator.append_tokens(prompt)
    generator.generate_next_token()
    first_token = time.perf_counter()
    while not generator.is_done():
        generator.generate_next_token()
    ended = time.perf_counter()
    made = len(generator.get_sequence(0)) - len(prompt)
    if made != new_tokens:
        raise WorkError(f"it stopped after {made} of {new_tokens} tokens, which would flatter its rate")
    return PhaseTimes(prefill=(first_token - started) * 1e3, decode=(ended - first_token) * 1e3)


def invoke(task: Task, subject: GenaiSubject) -> Invoked:
    task.call("drivers.genai.driver:write_scores", task.resolve(subject), str(task.out / SCORES))
    return {}


def layers(task: Task, subject: GenaiSubject) -> list[NodeTime]:
    return task.call("drivers.genai.driver:trace_layers", subject)


def trace_layers(subject: GenaiSubject) -> list[NodeTime]:
    """Each node's time in one whole generation."""
    run = open_session(subject, prepare(subject), enable_profiling="genai-trace")
    for _ in range(_TRACED_RUNS):
        run()
    del run  # the trace is written as the model is freed
    (trace,) = Path().glob("genai-trace*.json")
    events = json.loads(trace.read_bytes().decode(errors="replace"), strict=False)
    trace.unlink()
    # The graph runs once for each token. Only a generation's first pass may start a run of the summary.
    passes = [event for event in events if event.get("name") == "model_run"]
    nodes = [event for event in events if event.get("cat") == "Node"]
    return summarize_trace(passes[:: len(passes) // _TRACED_RUNS] + nodes)
