"""The record of a night, and of its cells."""

from __future__ import annotations

from datetime import datetime
from typing import Literal, get_args

from pydantic import computed_field

from airflow_edge_provider.records.base import (
    CellStatus,
    Finding,
    Record,
    Severity,
    Shapes,
    Value,
    Verdict,
)
from airflow_edge_provider.records.runs import Generation

UNKNOWN = "?"  # the variant, and maybe the device, of a task outside a fleet that gave no result


class CellKey(Value):
    model: str
    device: str
    variant: str

    @property
    def key(self) -> tuple[str, str, str]:
        return self.model, self.device, self.variant

    @property
    def label(self) -> str:
        variant = "" if self.variant == UNKNOWN else f" {self.variant}"
        device = "" if self.device == UNKNOWN else f" on {self.device}"
        return f"{self.model}{variant}{device}"


class Loss(Value):
    """What a cell has lost over promotions that no finding stood against."""

    log_ratio: float = 0.0  # of its latency
    log_ratio_error: float = 0.0  # the standard error
    accuracy: dict[str, float] = {}  # the fall in score, agreement and cosine


class Evidence(Value):
    """What a cell knows of its speed, or of its accuracy, against its baseline."""

    kind: Literal[
        "compared",  # with the baseline, tonight
        "recorded",  # with what the baseline recorded, since it cannot run
        "same_file",  # as the baseline, under the same settings
        "no_baseline",  # it has none yet
        "no_data",  # none was given to check its accuracy on
        "missing",
    ]
    reason: str | None = None  # why it is missing


class Pin(Value):
    """An artifact as a cell's baseline, with the records of the night that measured it."""

    artifact_id: str | None
    invocation_id: str | None = None
    profile_id: str | None = None
    loss: Loss = Loss()  # what it and the baselines before it lost without a finding


class Cell(CellKey):
    status: CellStatus
    median_ms: float | None = None
    verdict: Verdict | None = None
    findings: list[Finding] = []
    median_ci95: tuple[float, float] | None = None
    ratio: float | None = None
    ratio_ci95: tuple[float, float] | None = None
    p_slower: float | None = None
    p_slower_tail: float | None = None
    optional: bool = False
    baseline_ms: float | None = None  # the baseline's own median tonight
    peak_memory_mb: float | None = None
    size_bytes: int | None = None
    top1_agreement: float | None = None
    model_task: str | None = None
    agreement: float | None = None  # the task's own, with its source
    cosine: float | None = None
    metric: str | None = None  # what the scores are
    score: float | None = None
    verified: bool = True
    best: bool = False  # the fastest variant of this model on this device that passed
    sha256: str | None = None
    source_sha256: str | None = None  # of the ONNX model that it was built from
    baseline_sha256: str | None = None
    commit: str | None = None
    artifact_id: str | None = None
    baseline_id: str | None = None
    profile_id: str | None = None
    baseline_profile_id: str | None = None
    invocation_id: str | None = None
    failure_id: str | None = None
    samples_per_s: float | None = None
    real_time_factor: float | None = None
    shapes: Shapes = {}
    threads: int | None = None
    generation: Generation | None = None
    baseline_score: float | None = None  # on the same data, tonight
    baseline_agreement: float | None = None  # the share of answers that equal the baseline's
    loss: Loss | None = None  # with tonight's change
    pinned: bool = False  # tonight's artifact became the cell's first baseline
    promote_id: str | None = None  # what accepts the whole change: the source, where that changed too
    precision: str | None = None  # of the file, whatever its variant is called
    speed_evidence: Evidence | None = None
    accuracy_evidence: Evidence | None = None
    control_id: str | None = None  # the invocation whose score the baseline must repeat on this data
    # A file that was promoted unmeasured, and that tonight compared with the baseline that it replaced.
    confirmed_promotion: Pin | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def outcome(self) -> str:
        """One word: the status of a cell without a result, else its gravest finding, else ``ok``."""
        if self.status != "ok":
            return self.status
        found = [item for item in self.findings if (item.kind, item.severity) != ("note", "info")]
        if found:
            return min(found, key=lambda item: get_args(Severity).index(item.severity)).kind
        if not self.verified:
            return "unverified"
        return self.verdict if self.verdict and self.verdict != "same" else "ok"

    @property
    def has_error(self) -> bool:
        return any(found.severity == "error" for found in self.findings)

    @property
    def passed_on_real_data(self) -> bool:
        """Verified, with a figure to show for it."""
        figures = (self.top1_agreement, self.agreement, self.cosine, self.score)
        return self.status == "ok" and self.verified and any(figure is not None for figure in figures)


class Night(Record):
    """``files["report"]`` holds the HTML page."""

    kind: Literal["night"] = "night"
    status: Literal["passed", "failed"]
    report_uri: str
    cells: list[Cell]
    run_after: datetime | None = None  # when its Airflow run was due, which orders the nights
    summary: str = ""  # plain text, for a notifier
    findings: list[Finding] = []  # those that belong to no cell
