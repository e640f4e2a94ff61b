"""Judge a night as a whole: false alarms across its cells, the best variants, severities, the summary."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

from airflow_edge_provider.records import Cell, Finding, Severity, is_quantized
from airflow_edge_provider.records.findings import finding


def _with(cell: Cell, findings: Sequence[Finding], **fields: object) -> Cell:
    return cell.model_copy(update={"findings": list(findings), **fields})


def contenders(cells: Iterable[Cell]) -> list[Cell]:
    """Fastest first. The source counts even without data, since it cannot be less accurate."""

    def counts(cell: Cell) -> bool:
        is_source = cell.variant == "fp32" and not is_quantized(cell.precision or "")
        return cell.status == "ok" and (cell.verified or is_source) and cell.median_ms is not None

    return sorted(filter(counts, cells), key=lambda cell: cell.median_ms or 0)


def mark_best(cells: Sequence[Cell]) -> list[Cell]:
    """For each model and device, the fastest variant that passed on real data, and that ``get`` would write.

    None is best where the source itself is faster and had no data.
    """
    ran = (cell for cell in cells if cell.status not in ("offline", "missing"))
    failed = {cell.sha256 for cell in ran if cell.sha256 and (cell.has_error or cell.status == "rejected")}
    groups: dict[tuple[str, str], list[Cell]] = {}
    for cell in contenders(cells):
        if not cell.has_error and cell.sha256 not in failed:
            groups.setdefault((cell.model, cell.device), []).append(cell)
    marked = {}
    for best, *slower in groups.values():
        notes = []
        if best.variant == "fp32" and slower:
            names = " and ".join(cell.variant for cell in slower)
            notes = [finding("note", f"fp32 is faster here than {names}")]
        verified = best.verified and all(found.kind != "unverified" for found in best.findings)
        marked[best.key] = _with(best, [*best.findings, *notes], best=verified)
    return [marked.get(cell.key, cell) for cell in cells]


def _regraded(cells: Sequence[Cell], severity: Callable[[Cell, Finding], Severity]) -> list[Cell]:
    return [
        _with(cell, [found.model_copy(update={"severity": severity(cell, found)}) for found in cell.findings])
        for cell in cells
    ]


def downgrade_expected(cells: Sequence[Cell], passed_before: Collection[tuple[str, str, str]]) -> list[Cell]:
    """Only warn of an optional device that is offline, and of a variant that has never passed.

    The variant's model must have another result on that device, and the night must have some result.
    """
    measured = {(cell.model, cell.device) for cell in cells if cell.status == "ok"}

    def severity(cell: Cell, found: Finding) -> Severity:
        absent = cell.optional and found.kind == "offline" and bool(measured)
        spare = cell.key not in passed_before and (cell.model, cell.device) in measured
        return "warning" if absent or (found.kind == "rejected" and spare) else found.severity

    return _regraded(cells, severity)


def with_severities(cells: Sequence[Cell], severities: Mapping[Any, Severity]) -> list[Cell]:
    return _regraded(cells, lambda cell, found: severities.get(found.kind, found.severity))


def status_of(cells: Sequence[Cell], own: Sequence[Finding] = ()) -> Literal["passed", "failed"]:
    """``own`` are the night's findings that belong to no cell."""
    errors = any(cell.has_error for cell in cells) or any(found.severity == "error" for found in own)
    return "passed" if any(cell.status == "ok" for cell in cells) and not errors else "failed"
