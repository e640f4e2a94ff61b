"""What a reader should see first: the state of each cell, and a night's findings by urgency."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from airflow_edge_provider.records import Cell, Finding, Severity, words
from airflow_edge_provider.records.findings import AGAINST_BASELINE, PROMOTED_BASELINE

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
FIRST_ENTRIES = 8  # that a page shows unfolded

_WORST_FIRST = (*SEVERITIES, None)
_OF_THE_DEVICE = ("offline", "device_changed", "runtime_changed")
_NO_REAL_DATA = Finding(
    kind="unverified",
    severity="info",
    detail="no real data checked its answers; give its model validation or inputs",
)


class State(NamedTuple):
    """One word for a cell. ``severity`` is ``None`` where there is nothing to say."""

    kind: str
    severity: Severity | None

    @property
    def label(self) -> str:
        return words.label_of(self.kind)


class Entry(NamedTuple):
    """Cells that one line can speak for: an offline device is one entry, not fifty."""

    subject: str | None  # the model or the device, where they have only that and their state in common
    cells: list[Cell]
    findings: list[Finding]  # of the first


def findings_of(cell: Cell) -> list[Finding]:
    """Its own, and a note where it is unverified and none of them says why."""
    explained = any(found.kind == "unverified" for found in cell.findings)
    if cell.status != "ok" or cell.passed_on_real_data or explained:
        return cell.findings
    return [*cell.findings, _NO_REAL_DATA]


def states_of(cell: Cell) -> list[State]:
    """The cell's outcome, and then each other kind of finding that it has, worst first."""
    severities: dict[str, Severity] = {}
    for finding in sorted(cell.findings, key=lambda finding: SEVERITIES.index(finding.severity)):
        if (finding.kind, finding.severity) != ("note", "info"):
            severities.setdefault(finding.kind, finding.severity)
    unexplained: Severity | None = (
        "error" if cell.status != "ok" else None if cell.outcome == "ok" else "info"
    )
    outcome = State(cell.outcome, next(iter(severities.values()), unexplained))
    return [outcome, *(State(kind, level) for kind, level in severities.items() if kind != cell.outcome)]


def state_of(cell: Cell) -> State:
    return states_of(cell)[0]


def urgency(cell: Cell) -> tuple[int, bool, float]:
    """Sorts the worst first: by severity, then what was measured, then the largest slowdown."""
    severity = state_of(cell).severity
    return _WORST_FIRST.index(severity), cell.status != "ok", -(cell.ratio or 1)


def tally(cells: Sequence[Cell]) -> list[tuple[State, int]]:
    """How many cells have each outcome, worst first. An outcome stands once, with its gravest severity."""
    states = list(map(state_of, sorted(cells, key=urgency)))
    gravest = {state.kind: state for state in reversed(states)}
    return [(gravest[kind], count) for kind, count in Counter(state.kind for state in states).items()]


def headline(cells: Sequence[Cell]) -> str:
    counts = Counter(state_of(cell).severity for cell in cells)
    total, warned = words.count(len(cells), "cell"), counts["warning"]
    if counts["error"]:
        more = f", {warned} more to check" if warned else ""
        return f"{counts['error']} of {total} failed{more}"
    return f"{warned} of {total} to check" if warned else f"{total}, none needs attention"


def entries(
    cells: Sequence[Cell], severities: Collection[Severity] = ("error", "warning"), most: int | None = None
) -> list[Entry]:
    """The cells with findings of these severities, worst first. Those with the same findings share an entry.

    Where that gives over ``most`` entries, those with a likely common cause are joined too, so that one
    model that slowed on twenty devices does not hide everything else.
    """
    alike: dict[object, Entry] = {}
    for cell in sorted(cells, key=urgency):
        found = [finding for finding in findings_of(cell) if finding.severity in severities]
        if found or (not cell.findings and cell.status != "ok" and "error" in severities):
            # Each task words an unreachable device in its own way.
            offline = cell.status == "offline"
            key: object = (state_of(cell), cell.device) if offline else tuple(found) or cell.key
            alike.setdefault(key, Entry(cell.device if offline else None, [], found)).cells.append(cell)
    if most is None or len(alike) <= most:
        return list(alike.values())
    joined: dict[object, Entry] = {}
    for entry in alike.values():
        state = state_of(entry.cells[0])
        names = {cell.device if state.kind in _OF_THE_DEVICE else cell.model for cell in entry.cells}
        subject = names.pop() if len(names) == 1 else None
        key = state, subject or entry.cells[0].key
        joined.setdefault(key, Entry(subject, [], entry.findings)).cells.extend(entry.cells)
    return list(joined.values())


def ship_objection(cell: Cell) -> str | None:
    """Why the cell's file is not one to ship."""
    for found in cell.findings:
        if found.severity == "error" or found.kind == "unverified":
            return f"{words.label_of(found.kind)}: {found.detail}"
    return None if cell.passed_on_real_data else "unverified: it was not checked on real data"


def _promotion_helps(cell: Cell) -> bool:
    """Whether it has a finding that promotion settles, and no error that would outlast it."""
    if not cell.artifact_id or (cell.baseline_id and not cell.baseline_sha256):  # its task names the baseline
        return False
    own = [found for found in cell.findings if not (found.about or "").startswith(PROMOTED_BASELINE)]
    raised = {found.kind for found in own if found.severity != "info"}
    errors = {found.kind for found in cell.findings if found.severity == "error"}
    return bool(raised & {*AGAINST_BASELINE, "not_compared", "nan_outputs"}) and not errors & {
        "budget",
        "unverified",
        "memory_growing",
    }


def _promote_command(cell: Cell) -> str:
    if not cell.verified and any(found.kind == "unverified" for found in cell.findings):
        return f"edgebench promote {cell.artifact_id} --force"
    return f"edgebench promote {cell.promote_id or cell.artifact_id}"


def promote_commands(cells: Sequence[Cell], only: Cell | None = None, *, flags: str = "") -> list[str]:
    """The commands that accept the changes of a night's cells, or the whole change of one of them."""
    changed = filter(_promotion_helps, [only] if only else cells)
    return list(dict.fromkeys(_promote_command(cell) + flags for cell in changed))
