"""Language models, as the profile and compare steps see them."""

from __future__ import annotations

from pathlib import Path

from airflow_edge_provider.agent.measure.pairing import of_phase
from airflow_edge_provider.agent.protocol import MeasuredSubject
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.jobs import Outcome
from airflow_edge_provider.records import (
    Artifact,
    DeviceInfo,
    Generation,
    Layer,
    ModelFacts,
    RunSettings,
    RuntimeInfo,
    Shapes,
)
from airflow_edge_provider.runtimes.base import Reading, RunOptions, Runtime, Setup
from airflow_edge_provider.timing import latency

PROMPT_TOKENS, NEW_TOKENS = 128, 64
_CPU = "CPUExecutionProvider"


class Genai(Runtime):
    install_remedy = (
        "on the device: python3 -m pip install onnxruntime-genai; or name a Python that has it in the "
        "connection's python extra"
    )
    reads_text = True

    def read_model(self, path: Path) -> ModelFacts:
        from airflow_edge_provider.runtimes.genai.folder import read_folder

        return read_folder(path)

    def set_up(self, artifact: Artifact, options: RunOptions, device: DeviceInfo, shapes: Shapes) -> Setup:
        installed = self.installed(device)
        target, context_length = artifact.details["target"], artifact.details["context_length"]
        if options.target and options.target.lower() != target:
            raise InputError(
                f"target is {options.target!r}, but {artifact.model} was built for {target}",
                "leave target out, or give a GenAI folder that was built for that provider",
            )
        prompt_tokens, new_tokens = options.prompt_tokens or PROMPT_TOKENS, options.new_tokens or NEW_TOKENS
        if prompt_tokens + new_tokens > context_length:
            raise InputError(
                f"{prompt_tokens} prompt tokens and {new_tokens} new ones do not fit in the context of "
                f"{artifact.model}, which holds {context_length}",
                "lower prompt_tokens or new_tokens",
            )
        threads = options.threads or device.hardware["cores"]
        chosen = RunSettings(threads=threads, prompt_tokens=prompt_tokens, new_tokens=new_tokens)
        return Setup(
            # One run takes seconds, and is itself many passes through the model.
            args={**chosen, "context_length": context_length, "min_runs": 3, "warm_up_runs": 1},
            settings={"target": target, **chosen, "onnxruntime_version": installed.details["onnxruntime"]},
        )

    def read_measurement(
        self, artifact: Artifact, setup: Setup, subject: MeasuredSubject, outcome: Outcome
    ) -> Reading:
        prefill_ms, decode_ms = (
            latency.summarize(of_phase(subject["processes"], phase)).median for phase in ("prefill", "decode")
        )
        prompt_tokens, new_tokens = setup.args["prompt_tokens"], setup.args["new_tokens"]
        generation = Generation(
            prompt_tokens=prompt_tokens,
            new_tokens=new_tokens,
            time_to_first_token_ms=prefill_ms,
            prefill_tokens_per_s=prompt_tokens * 1e3 / prefill_ms,
            decode_tokens_per_s=(new_tokens - 1) * 1e3 / decode_ms,  # prefill gave the first
        )
        target = setup.settings["target"].upper()
        layers = subject["layers"] and [
            Layer(
                name=row["name"],
                op_type=row["op_type"],
                compute_unit="CPU" if row["provider"] == _CPU else target,
                ms=row["ms"] if target == "CPU" else None,  # elsewhere the profiler times only a launch
            )
            for row in subject["layers"]
        ]
        return Reading(layers=layers, generation=generation)

    def summarize(self, info: RuntimeInfo) -> str:
        return f"{info.version}, on ONNX Runtime {info.details['onnxruntime']}"
