"""A cell passes because it holds evidence, never because nothing raised a finding."""

from __future__ import annotations

from airflow_edge_provider.records import Evidence, Finding
from airflow_edge_provider.records.findings import finding

COMPARED = Evidence(kind="compared")
RECORDED = Evidence(kind="recorded")
SAME_FILE = Evidence(kind="same_file")
NO_BASELINE = Evidence(kind="no_baseline")
NO_DATA = Evidence(kind="no_data")

_PASSING = {
    "speed": (COMPARED, RECORDED, SAME_FILE, NO_BASELINE),
    "accuracy": (COMPARED, RECORDED, SAME_FILE, NO_BASELINE, NO_DATA),
}


def missing(reason: str) -> Evidence:
    return Evidence(kind="missing", reason=reason)


def judge(speed: Evidence | None, accuracy: Evidence | None) -> list[Finding]:
    """An error for each of the two that is not of a kind that passes."""
    found = []
    for subject, evidence in (("speed", speed), ("accuracy", accuracy)):
        if evidence not in _PASSING[subject]:
            reason = (evidence and evidence.reason) or "its task gave no evidence; run the task again"
            found.append(finding("not_compared", f"its {subject} was not compared: {reason}", subject))
    return found
