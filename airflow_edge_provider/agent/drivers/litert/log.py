"""Reads what benchmark_model prints. Times are turned into milliseconds."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import TypedDict

from ...protocol import Summary

_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_PREFIX = re.compile(r"^(?:INFO|VERBOSE|WARN|WARNING|ERROR): ?")
_REGULAR_RUNS = "Operator-wise Profiling Info for Regular Benchmark Runs"
_FAILURES = re.compile(
    r"^ERROR|failed|could not|cannot |not found|Segmentation|Aborted|Illegal|Killed|not executable",
    re.IGNORECASE,
)


class OperatorTime(TypedDict):
    op_type: str
    name: str
    node: int | None
    ms: float
    calls: int


class Replacement(TypedDict):
    """A delegate took ``nodes`` of the graph's ``of``."""

    delegate: str
    nodes: int
    of: int | None


@dataclass
class Report:
    """One start of the program. What it did not print is ``None`` or empty."""

    summary: Summary | None = None  # of the timed runs
    load_ms: float | None = None
    first_ms: float | None = None
    memory_mb: float | None = None  # growth of the process's peak
    # Delegate -> its kernels in the graph, 0 where it took nothing.
    kernels: dict[str, int] = field(default_factory=dict)
    complete: bool = False  # a delegate took everything
    replaced: list[Replacement] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # "OPERATOR: reason"
    rolled_back: bool = False  # a delegate was applied, failed, and was taken out again
    unknown_flags: list[str] = field(default_factory=list)
    rows: list[OperatorTime] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def parse(text: str) -> Report:
    raw = text.splitlines()
    lines = [_PREFIX.sub("", line).strip() for line in raw]
    text = "\n".join(lines)
    report = Report(rows=parse_table(text), refusals=_refusals(lines))
    timings = re.search(rf"Inference timings in us: Init: ({_NUMBER}), First inference: ({_NUMBER}),", text)
    # The first such line is the warm-up. Without the closing line, the second may be cut short.
    statistics = [line for line in lines if line.startswith("count=")]
    if timings and len(statistics) >= 2:
        report.summary = _summary(statistics[1])
        report.load_ms, report.first_ms = float(timings[1]) / 1e3, float(timings[2]) / 1e3
    if memory := re.search(rf"footprint[^\n]*\(MB\): init=\S+ overall=({_NUMBER})", text):
        report.memory_mb = float(memory[1])
    for name, kernels in re.findall(
        r"Explicitly applied (.+?) delegate, and the model graph will be "
        r"(?:completely executed|partially executed by the delegate w/ (\d+))",
        text,
    ):
        report.kernels[name] = int(kernels or 1)
        report.complete |= not kernels
    for name in re.findall(r"Though (.+?) delegate is explicitly applied", text):
        report.kernels[name] = 0
    for nodes, total, name in re.findall(
        r"Replacing (\d+) (?:out of (\d+) )?node\(s\) with delegate \((.*?)\)", text
    ):
        report.replaced.append({"delegate": name, "nodes": int(nodes), "of": int(total) if total else None})
    report.rolled_back = "Restored original execution plan" in text
    for flags in re.findall(r"Unconsumed cmdline flags:(.*)", text):
        report.unknown_flags += re.findall(r"--(\w+)", flags)
    errors = (line for line, whole in zip(lines, raw) if _FAILURES.search(whole) and "cpuinfo" not in line)
    report.errors = list(dict.fromkeys(errors))
    return report


def _summary(line: str) -> Summary | None:
    values = {key: float(value) for key, value in re.findall(rf"(\w+)=({_NUMBER})", line)}
    # One run, or runs that all took the same time, are printed as "count=N curr=T".
    same = None if "avg" in values else values.get("curr")
    mean, least, median = (values.get(key, same) for key in ("avg", "min", "median"))
    if mean is None or least is None or not values.get("count"):
        return None
    return {
        "count": int(values["count"]),
        "median": None if median is None else median / 1e3,
        "mean": mean / 1e3,
        "min": least / 1e3,
    }


def _refusals(lines: list[str]) -> list[str]:
    reasons, inside = [], False
    for line in lines:
        if "operations are not supported by" in line:
            inside = True
        elif inside and re.match(r"[A-Z][A-Z0-9_]+( \S+)?:", line):
            reasons.append(line)
        elif refused := re.match(r"Operator (\w+) \(v\d+\) refused by NNAPI delegate: (.*)", line):
            reasons.append(f"{refused[1]}: {refused[2]}")
        else:
            inside = False
    return list(dict.fromkeys(reasons))


def parse_table(text: str) -> list[OperatorTime]:
    """The rows of the timed runs' "Run Order" table, whether tabs or spaces align it."""
    if "Profiling Info for Benchmark Initialization" in text and _REGULAR_RUNS not in text:
        return []
    lines = text.rpartition(_REGULAR_RUNS)[2].partition("= Run Order =")[2].splitlines()[1:]
    columns = re.findall(r"\[(.*?)\]", lines[0]) if lines else []
    if "avg ms" not in columns or "times called" not in columns:
        return []
    # A GPU kernel's type can end in a number, so each column must match its own kind of figure.
    kinds = {"times called": r"\d+", **{column: r"\S+%" for column in columns if "%" in column}}
    figures = "".join(rf"\s+({kinds.get(column, f'-?{_NUMBER}')})" for column in columns[1:-1])
    pattern = re.compile(rf"\s*(.+?){figures}(?:\s+(.*))?")
    rows: list[OperatorTime] = []
    for line in lines[1:]:
        if not (match := pattern.fullmatch(line)):
            return [] if "%" in line else rows  # part of a table would pass for the whole
        cells = dict(zip(columns, match.groups("")))
        name, _, node = cells[columns[-1]].rpartition(":")
        if not node.isdecimal():
            name, node = cells[columns[-1]], ""
        rows.append(
            {
                "op_type": cells[columns[0]],
                "name": name[1:-1] if name[:1] + name[-1:] == "[]" else name,
                "node": int(node) if node else None,
                "ms": float(cells["avg ms"]),
                "calls": int(cells["times called"]),
            }
        )
    return rows
