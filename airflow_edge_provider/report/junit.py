"""A night as JUnit XML, which CI servers show as test results: one test case for each cell."""

from __future__ import annotations

import re
from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from airflow_edge_provider.records import Cell, Night
from airflow_edge_provider.report.attention import findings_of
from airflow_edge_provider.report.summary import CELL_HEADER, cell_row
from airflow_edge_provider.store.history import run_time

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def render(night: Night) -> str:
    root = Element("testsuites")
    suite = SubElement(
        root, "testsuite", name=night.project, timestamp=f"{run_time(night):%Y-%m-%dT%H:%M:%S}"
    )
    properties = SubElement(suite, "properties")
    for name, value in {"night": night.id, "commit": night.commit}.items():
        if value:
            SubElement(properties, "property", name=name, value=value)
    suite.extend(map(_case, night.cells))
    if night.status == "failed" and not any(
        cell.has_error for cell in night.cells
    ):  # CI must not show it as green
        case = SubElement(suite, "testcase", classname=night.project, name="the night as a whole")
        SubElement(case, "failure", type="night", message=night.summary)
    tags = Counter(element.tag for element in suite.iter())
    counts = {"tests": tags["testcase"], "failures": tags["failure"], "errors": tags["error"]}
    root.attrib |= {name: str(count) for name, count in counts.items()}
    suite.attrib |= root.attrib | {"skipped": str(tags["skipped"])}
    indent(root)
    return _NOT_IN_XML.sub("\ufffd", tostring(root, encoding="unicode", xml_declaration=True)) + "\n"


def _case(cell: Cell) -> Element:
    """``error`` is for a cell that could not run, and ``skipped`` for one whose absence only warns."""
    case = Element("testcase", classname=cell.model, name=cell.label)
    lines = [f"{found.severity}, {found.kind}: {found.detail}" for found in findings_of(cell)]
    if errors := [found for found in cell.findings if found.severity == "error"]:
        tag = "failure" if cell.status in ("ok", "rejected") else "error"
        SubElement(case, tag, type=errors[0].kind, message=errors[0].detail).text = "\n".join(lines)
    elif cell.status != "ok":
        SubElement(case, "skipped", message="; ".join(lines) or cell.status)
    figures = [f"{title}: {text}" for title, text in zip(CELL_HEADER, cell_row(cell), strict=True) if text]
    SubElement(case, "system-out").text = "\n".join([*figures, *lines])
    return case
