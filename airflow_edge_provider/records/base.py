"""What all records share."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    computed_field,
    model_validator,
)

from airflow_edge_provider.urls import redact

SCHEMA_VERSION = 1

Verdict = Literal["slower", "faster", "same", "inconclusive"]
CellStatus = Literal["ok", "rejected", "failed", "offline", "missing"]
Severity = Literal["error", "warning", "info"]
Shapes = dict[str, list[int]]
# For a field whose type is a TypedDict. Its keys are checked by mypy, and pydantic keeps the mapping
# as it was written: the same order, the same numbers, and the keys that a runtime adds.
AS_WRITTEN = GetPydanticSchema(lambda _, handler: handler(dict[str, Any]))

ID_PATTERN = re.compile(r"(?P<kind>[a-z]+)-(?P<day>\d{8})-(?P<time>\d{12})-[0-9a-f]{6}")


def new_id(kind: str, at: datetime | None = None) -> str:
    """An id that names its kind and sorts by time, to the microsecond."""
    return f"{kind}-{(at or datetime.now(UTC)).astimezone(UTC):%Y%m%d-%H%M%S%f}-{secrets.token_hex(3)}"


def is_quantized(precision: str) -> bool:
    """INT8, or weights of fewer bits, such as ``int4``."""
    return precision.startswith("int")


class Value(BaseModel):
    """An immutable part of a record."""

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="null")

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON, which is all that XCom takes: no NaN, no infinity, no dates."""
        return json.loads(self.model_dump_json())


class FilePart(Value):
    name: str
    sha256: str
    size_bytes: int


class Blob(Value):
    """A file, or a file and its companions (external weights), known by content.

    The first part is the main file. With one part, ``sha256`` is that file's own hash.
    """

    sha256: str
    parts: list[FilePart]

    @classmethod
    def of_file(cls, name: str, sha256: str, size_bytes: int) -> Blob:
        return cls(sha256=sha256, parts=[FilePart(name=name, sha256=sha256, size_bytes=size_bytes)])

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self.parts)

    @property
    def ref(self) -> str:
        """How a job's arguments name the main file; the agent's ``Task.file`` resolves it."""
        return f"{self.sha256}/{self.parts[0].name}"


class TensorSpec(Value):
    """A model input or output. A dimension that is a name or ``None`` is dynamic."""

    name: str
    dtype: str  # numpy's name, "string", or for outputs that are not tensors "sequence" or "map"
    shape: list[int | str | None] | None  # None where even the rank is unknown


class Code(StrEnum):
    """What a reason or a warning is about. Code reads this, and never the sentence."""

    # Why a check did not pass
    AGREEMENT = "agreement"
    VALUES = "values"  # cosine, relative error or an export's tolerance
    SCORE = "score"
    INCOMPARABLE = "incomparable"  # outputs are missing, or have other shapes or types
    NOT_FINITE = "not_finite"  # NaN or infinity that the reference does not have
    NO_FINITE_VALUE = "no_finite_value"  # even in the reference
    NOTHING_COMPARED = "nothing_compared"
    # Warnings
    NEAR_CHANCE = "near_chance"
    UNKNOWN_TASK = "unknown_task"  # outputs are close, but it is not known what they mean
    LABELS = "labels"  # how they were read, or why they were not used
    UNPROVEN = "unproven"  # what a passed check did not cover
    UNVERIFIED = "unverified"
    NO_GAIN = "no_gain"  # a quantized file is neither faster than FP32 nor smaller than FP16
    RANDOM_OPERATORS = "random_operators"
    FINDING = "finding"  # one of a night's own findings, which its summary has too
    NOTE = "note"  # only for people to read


class Message(Value):
    """A reason or a warning. Plain text stands for one with the code ``note``."""

    code: str  # a Code
    text: Annotated[str, AfterValidator(redact)]
    about: str | None = None  # the output or the class

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"code": Code.NOTE.value, "text": value} if isinstance(value, str) else value

    def __str__(self) -> str:
        return self.text


def message(code: Code, text: str, about: str | None = None) -> Message:
    return Message(code=code.value, text=text, about=about)


class Meaning(Value):
    """What a check settled about a source model's outputs. Its builds and its later checks use it."""

    model_task: str
    decode: str | None = None
    head: dict[str, Any] | None = None
    reference_head: dict[str, Any] | None = None  # its source's, where a ready file has its own
    inferred: str | None = None  # the evidence; None where the user gave it
    with_labels: bool = False  # whether labels were there to confirm it

    @property
    def of_reference(self) -> Meaning:
        return self.model_copy(update={"head": self.reference_head or self.head, "reference_head": None})


class Accuracy(Value):
    """Outputs against a reference. The top-level figures are those of the worst output."""

    max_diff: float | None
    mean_diff: float | None
    cosine: float | None
    relative_error: float | None = None
    top1_agreement: float | None = None
    model_task: str | None = None  # what the outputs were read as
    decode: str | None = None  # a detector's layout
    head: dict[str, Any] | None = None  # where its outputs hold the boxes, as ``decode`` takes it
    reference_head: dict[str, Any] | None = None  # where the reference has another
    inferred: str | None = None  # from what the task and the layout were inferred; None where they were given
    agreement: float | None = None  # the task's own, which min_agreement gates
    task_error: float | None = None  # a smooth, squared measure of the same, to rank layers by
    metric: str | None = None  # what the scores are: top1, map, miou, r2, perplexity or the user's function
    reference_score: float | None = None  # real accuracy, from labels or the user's metric
    score: float | None = None
    reference_box_score: float | None = None  # the mAP of boxes, beside a score of keypoints or masks
    box_score: float | None = None
    values_limited: bool = True  # false where the task's own figure decides, and the cosine is only shown
    passed: bool
    # False on random data, where the reference meets the labels only by chance, and for an unknown task.
    verified: bool
    samples: int = 0
    unsure: bool = False  # the task is a guess
    coded_reasons: list[Message] = []  # why it did not pass
    coded_warnings: list[Message] = []  # how the labels were read, and what the check could not judge
    outputs: dict[str, dict[str, float | None]] = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reasons(self) -> list[str]:
        return list(map(str, self.coded_reasons))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warnings(self) -> list[str]:
        return list(map(str, self.coded_warnings))

    @property
    def codes(self) -> set[str]:
        return {found.code for found in (*self.coded_reasons, *self.coded_warnings)}

    @property
    def differs(self) -> bool:
        """A check also fails where it had nothing to compare, which is no difference."""
        return not self.passed and Code.NOTHING_COMPARED not in self.codes

    @property
    def near_chance(self) -> bool:
        return Code.NEAR_CHANCE in self.codes

    @property
    def doubt(self) -> str | None:
        """Why a check on real data may verify nothing."""
        codes = Code.NEAR_CHANCE, Code.UNKNOWN_TASK
        return next((warning.text for warning in self.coded_warnings if warning.code in codes), None)

    @property
    def on_real_data(self) -> bool:
        return self.verified or self.doubt is not None

    @property
    def meaning(self) -> Meaning | None:
        """``None`` where this check settled nothing."""
        if not self.model_task or self.unsure or not self.on_real_data or self.near_chance:
            return None
        known = self.model_dump(include={"model_task", "decode", "head", "reference_head", "inferred"})
        return Meaning(**known, with_labels=self.score is not None)


class RuntimeInfo(Value):
    """One runtime on a device. Without a version, ``problem`` says why it cannot be used."""

    version: str | None = None
    problem: str | None = None
    details: dict[str, Any] = {}


class DeviceInfo(Value):
    name: str
    hardware: dict[str, Any] = {}  # machine, cpu, cores, memory_mb, board
    os: str = ""
    python: str | None = None
    runtimes: dict[str, RuntimeInfo] = {}


class Record(Value):
    schema_version: int = SCHEMA_VERSION
    kind: str
    id: str
    project: str
    name: str | None = None
    tags: dict[str, str] = {}
    created_at: datetime
    parents: list[str] = []
    coded_warnings: list[Message] = Field([], validation_alias=AliasChoices("coded_warnings", "warnings"))
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    commit: str | None = None  # of the model that it is about
    check: bool = False  # made to judge a change, so that it is kept apart from the project's history
    device: DeviceInfo | None = None
    device_name: str | None = None  # in the fleet file; ``device.name`` is its connection or address
    files: dict[str, Blob] = {}  # by role; every stored file that the record needs is named here

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warnings(self) -> list[str]:
        return list(map(str, self.coded_warnings))

    @property
    def where(self) -> str | None:
        """Its device, by the name that its user knows."""
        return (self.device_name or self.device.name) if self.device else None

    def with_warnings(self, warnings: Iterable[Message | str]) -> Self:
        """In place of its own, and each once."""
        coded = dict.fromkeys(map(Message.model_validate, warnings))
        return self.model_copy(update={"coded_warnings": list(coded)})

    def warned(self, *warnings: Message | str) -> Self:
        return self.with_warnings([*self.coded_warnings, *warnings])


class Finding(Value):
    kind: str
    severity: Severity
    detail: str
    about: str | None = None  # the class or the limit, where a cell can have several findings of one kind
    # For a regression: the commits of the last night without it, and of the first with it.
    last_good: str | None = None
    first_bad: str | None = None

    @property
    def key(self) -> str:
        """Equal for the same finding on two nights, whatever its figures."""
        return f"{self.kind} {self.about}" if self.about else self.kind
