"""The figures of a cell: each one's name, unit, direction and format, and the budget that limits it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

from airflow_edge_provider.records import Cell, Profile, words

_SINGLE_RUNS = "it needs the time of each run, which this device's tool does not give"
_SENSOR = "it needs a sensor that the login may read: RAPL, hwmon, tegrastats or nvidia-smi"

Unit = Literal[
    "ms",
    "MB",
    "bytes",
    "mJ",
    "samples/s",
    "tokens/s",
    "frames",
    "share",
    "cosine",
    "ratio",
    "factor",
    "score",
]
_FORMATS: dict[Unit, Callable[[Any], str | None]] = {
    "ms": words.ms,
    "MB": words.memory,
    "bytes": words.megabytes,
    "mJ": words.energy,
    "samples/s": words.throughput,
    "tokens/s": "{:.1f} tokens/s".format,
    "frames": "{:,}".format,
    "share": "{:.1%}".format,
    "cosine": "{:.4f}".format,
    "ratio": words.change,
    "factor": "{:.3g}".format,
    "score": "{:.4g}".format,
}


@dataclass(frozen=True)
class Figure:
    name: str  # its key in a cell; or, for one that only a profile has, its path there
    unit: Unit
    better: Literal["lower", "higher"]
    budget: str | None = None  # its key in a budget. One in bytes is limited in MB.
    gauge: bool = False  # whether it is sent to Airflow's metrics
    needs: str = ""  # why it may not have been measured

    @property
    def in_cell(self) -> bool:
        return self.name in Cell.model_fields

    def of(self, cell: Cell, profile: Profile | None = None) -> float | None:
        try:
            return attrgetter(self.name)(cell if self.in_cell else profile)
        except AttributeError:  # the profile lacks that part
            return None

    def lower_is_better(self, metric: str | None) -> bool:
        return lower_is_better(metric) if self.unit == "score" else self.better == "lower"

    def shown(self, cell: Cell) -> str | None:
        return None if (value := self.of(cell)) is None else _FORMATS[self.unit](value)


def lower_is_better(metric: str | None) -> bool:
    """Of a score."""
    return metric in ("perplexity", "wer")


def is_perplexity(metric: str | None) -> bool:
    """It is a mean over tokens, and changes by factors."""
    return metric == "perplexity"


FIGURES = {
    figure.name: figure
    for figure in (
        Figure("median_ms", "ms", "lower", "latency_ms", gauge=True),
        Figure("baseline_ms", "ms", "lower"),
        Figure("ratio", "ratio", "lower", gauge=True),
        Figure("samples_per_s", "samples/s", "higher"),
        Figure(
            "real_time_factor",
            "factor",
            "lower",
            "real_time_factor",
            needs="it needs audio as its data, or a preprocess for audio",
        ),
        Figure("peak_memory_mb", "MB", "lower", "memory_mb", gauge=True),
        Figure("size_bytes", "bytes", "lower", "size_mb", gauge=True),
        Figure("score", "score", "higher", "accuracy", gauge=True),
        Figure("baseline_score", "score", "higher"),
        Figure("agreement", "share", "higher", "agreement", gauge=True),
        Figure("top1_agreement", "share", "higher", "top1_agreement", gauge=True),
        Figure("baseline_agreement", "share", "higher"),
        Figure("cosine", "cosine", "higher", "cosine", gauge=True),
        Figure("latency_ms.p90", "ms", "lower", "p90_ms", needs=_SINGLE_RUNS),
        Figure("latency_ms.p99", "ms", "lower", "p99_ms", needs=_SINGLE_RUNS),
        Figure("load_ms", "ms", "lower", "load_ms"),
        Figure("model_memory_mb", "MB", "lower", "model_memory_mb"),
        Figure("energy_mj", "mJ", "lower", "energy_mj", needs=_SENSOR),
        Figure(
            "sustained.deadline_misses",
            "frames",
            "lower",
            "deadline_misses",
            needs="it needs duration_s and rate_hz",
        ),
        Figure("generation.time_to_first_token_ms", "ms", "lower", "time_to_first_token_ms"),
        Figure("generation.prefill_tokens_per_s", "tokens/s", "higher", "prefill_tokens_per_s"),
        Figure("generation.decode_tokens_per_s", "tokens/s", "higher", "decode_tokens_per_s"),
    )
}


def shown(cell: Cell, name: str) -> str | None:
    return FIGURES[name].shown(cell)
