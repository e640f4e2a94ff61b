"""Charts as inline SVG, drawn by pygal. They carry no style or script: the page's CSS dresses them.

Every series differs by its line or its mark, and not by colour alone.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

import pygal
from markupsafe import Markup
from pygal.style import Style

from airflow_edge_provider.records import Sustained, Sweep, words
from airflow_edge_provider.report.links import Links
from airflow_edge_provider.report.measurement import Distribution
from airflow_edge_provider.report.record_views import CellView
from airflow_edge_provider.store.history import Point

_MOST_RULES = 24  # a model that changes every night keeps its marks, without a rule under each
_MANY_NIGHTS = 60
_DATE_LABELS = 4
_GAP = (None, None)


def _draw(series: Mapping[str, list[Any]], about: str, **options: Any) -> Markup:
    """Each series gets its key as its CSS class."""
    chart = pygal.XY(
        width=620,
        height=250,
        margin=10,
        margin_right=40,
        css=[],
        js=[],
        style=Style(label_font_size=15, major_label_font_size=15, value_font_size=0),
        show_legend=False,
        disable_xml_declaration=True,
        print_labels=True,
        truncate_label=-1,
        min_scale=3,
        max_scale=6,
        **options,
    )
    drawn = {name: values for name, values in series.items() if values}
    for name, values in drawn.items():
        dots = any(isinstance(value, dict) for value in values)
        size = 3.5 if len(values) < _MANY_NIGHTS else 1.5
        chart.add(name, values, show_dots=dots, dots_size=size, allow_interruptions=True)
    classes = {f"serie-{index}": name for index, name in enumerate(drawn)}

    def undress(root: Any) -> Any:
        for parent in list(root.iter()):
            for child in list(parent):
                tag = str(child.tag).rpartition("}")[2]
                if (
                    tag in ("defs", "desc")
                    or not isinstance(child.tag, str)
                    or (tag == "title" and parent is root)
                ):
                    parent.remove(child)
            for name in {"d", "x", "y", "cx", "cy"} & set(parent.keys()):
                parent.set(name, re.sub(r"(?<=\.\d)\d+", "", parent.get(name)))  # halves the size
            if named := classes.keys() & (parent.get("class") or "").split():
                parent.set("class", classes[named.pop()])
        root.attrib.pop("id")
        root.attrib.update({"class": "chart", "role": "img", "aria-label": about})
        return root

    chart.add_xml_filter(undress)
    return Markup(chart.render(is_unicode=True))


def _ms(value: float) -> str:
    return f"{value:.4g} ms" if value < 1000 else f"{value:.0f} ms"


def model_changes(points: Sequence[Point]) -> set[str]:
    """The nights whose model is another than the night before. A rebuild of one source is no change."""
    known = [(point.night_id, sha) for point in points if (sha := point.source_sha256 or point.sha256)]
    return {night_id for (_, before), (night_id, now) in pairwise(known) if now != before}


def _date_labels(times: Sequence[float]) -> list[dict[str, object]]:
    form = "%d %b" if times[-1] - times[0] > 3 * 86400 else "%d %b %H:%M"
    chosen = [times[-1]]
    for moment in reversed(times):
        if chosen[-1] - moment >= (times[-1] - times[0]) / _DATE_LABELS > 0:
            chosen.append(moment)
    return [
        {"value": moment, "label": datetime.fromtimestamp(moment, UTC).strftime(form)}
        for moment in chosen[::-1]
    ]


def history(view: CellView, links: Links) -> Markup | None:
    """Latency over the nights, oldest first. Each dot leads to the cell on that night."""
    points = [*view.history, *filter(None, [view.check])]
    medians = [ms for point in points for ms in (point.median_ms, point.baseline_ms) if ms]
    if not medians:
        return None
    chart = _History(view, links, *_latency_range(points, medians))
    moments = [*(point.run_at for point in points), *view.promoted_at, *view.undone_at]
    times = sorted(moment.timestamp() for moment in moments)
    side = (times[-1] - times[0]) * 0.02 or 3600
    # Later series are drawn over earlier ones.
    series = chart.rules() | chart.latencies() | chart.verdicts() | chart.events()
    nights = words.count(len(view.history), "night")
    return _draw(
        series,
        f"Latency over {nights}, from {words.ms(min(medians))} to {words.ms(max(medians))}",
        range=(chart.bottom, chart.top),
        xrange=(times[0] - side, times[-1] + side),
        x_labels=_date_labels(times),
        value_formatter=_ms,
    )


def _latency_range(points: Sequence[Point], medians: list[float]) -> tuple[float, float]:
    """One night's wide interval is cut off, rather than flatten a year; and noise never fills the height."""
    ends = [ms for point in points for ms in point.median_ci95 or ()]
    low = max(min(medians + ends), min(medians) * 0.6, 0)
    high = min(max(medians + ends), max(medians) * 1.4)
    room = max((high - low) * 0.12, high * 0.04)
    return max(low - room, 0), high + 2 * room


_Series = dict[str, list[Any]]


@dataclass
class _History:
    """The series of a cell's chart, by their CSS classes."""

    view: CellView
    links: Links
    bottom: float
    top: float

    @property
    def points(self) -> list[Point]:
        return self.view.history

    def rules(self) -> _Series:
        moments = {what: [point.run_at for point in nights] for what, nights in self._changes().items()}
        return {
            f"rule {what}": [end for at in found for end in self._upright(at, self.bottom, self.top)]
            if len(found) <= _MOST_RULES
            else []
            for what, found in {
                **moments,
                "promoted": self.view.promoted_at,
                "undone": self.view.undone_at,
            }.items()
        }

    def latencies(self) -> _Series:
        spans = ((point.run_at, *point.median_ci95) for point in self.points if point.median_ci95)
        return {
            "interval": [end for span in spans for end in self._upright(*span)],
            "baseline": list(map(self._baseline, self.points)),
            "median": [
                self._dot(point, point.median_ms, str(words.ms(point.median_ms))) if point.median_ms else _GAP
                for point in self.points
            ],
        }

    def verdicts(self) -> _Series:
        check = self.view.check
        timed = [(point, point.median_ms) for point in self.points if point.median_ms]
        return {
            "mark tonight": [
                self._dot(point, ms, f"this night, {words.ms(ms)}", "◯")
                for point, ms in timed
                if point.night_id == self.view.night_id
            ],
            "mark check": [
                _mark(check.run_at, check.median_ms, f"this check, {words.ms(check.median_ms)}", "◇")
            ]
            if check and check.median_ms
            else [],
            "mark slower": [
                self._dot(point, ms, f"slower, {words.ms(ms)}", "▲")
                for point, ms in timed
                if point.verdict == "slower"
            ],
        }

    def events(self) -> _Series:
        row = (self.top - self.bottom) * 0.06  # the height of a row of marks
        series: _Series = {
            f"mark {what}": [
                self._dot(point, self.top - number * row, f"the {what} changed", symbol) for point in nights
            ]
            for number, ((what, nights), symbol) in enumerate(
                zip(self._changes().items(), "◆■●", strict=True)
            )
        }
        series["mark promoted"] = [
            _mark(at, self.bottom + row, "a new baseline was promoted", "⚑") for at in self.view.promoted_at
        ]
        series["mark undone"] = [
            _mark(at, self.bottom + 2.5 * row, "a promotion was taken back", "⚐")
            for at in self.view.undone_at
        ]
        absent = (point for point in self.points if not point.median_ms)
        series["mark absent"] = [
            self._dot(point, self.bottom + row / 3, point.status, "✕") for point in absent
        ]
        return series

    def _changes(self) -> dict[str, list[Point]]:
        changed = model_changes(self.points)
        return {
            "model": [point for point in self.points if point.night_id in changed],
            "device": [
                point for point in self.points if {"device_changed", "runtime_changed"} & {*point.findings}
            ],
            "settings": [point for point in self.points if "settings_changed" in point.findings],
        }

    def _dot(self, point: Point, height: float, about: str, label: str = "") -> dict[str, object]:
        address = self.links.cell(point.night_id, self.view.cell)
        return _mark(point.run_at, height, about, label) | ({"xlink": {"href": address}} if address else {})

    def _baseline(self, point: Point) -> Any:
        """A dot too, since one night alone makes no line. It lies under the median's where they agree."""
        if not point.baseline_ms:
            return _GAP
        if len(self.points) >= _MANY_NIGHTS:
            return point.run_at.timestamp(), point.baseline_ms
        return self._dot(point, point.baseline_ms, f"baseline, {words.ms(point.baseline_ms)}")

    def _upright(self, moment: datetime, start: float, end: float) -> list[Any]:
        return [(moment.timestamp(), max(start, self.bottom)), (moment.timestamp(), min(end, self.top)), _GAP]


def _mark(moment: datetime, height: float, about: str, label: str = "") -> dict[str, object]:
    labelled = {"label": label} if label else {}
    return {"value": (moment.timestamp(), height), "tooltip": f"{words.utc(moment)}: {about}", **labelled}


def distribution(runs: Distribution) -> Markup:
    edges = runs.edges_ms

    def outline(shares: Sequence[float] | None) -> list[tuple[float, float]]:
        steps = [
            (edge, share) for index, share in enumerate(shares or []) for edge in edges[index : index + 2]
        ]
        return steps and [(edges[0], 0), *steps, (edges[-1], 0)]

    return _draw(
        {"runs": outline(runs.shares), "baseline": outline(runs.baseline_shares)},
        f"Share of runs by latency, from {words.ms(edges[0])} to {words.ms(edges[-1])}",
        x_value_formatter=_ms,
        value_formatter=lambda share: f"{share:.0%}",
    )


def over_time(run: Sustained, name: str, title: str, unit: str) -> Markup | None:
    """One figure of a sustained run's windows."""
    values = [(window, value) for window in run.windows if (value := getattr(window, name)) is not None]
    if not values:
        return None
    low, high = min(value for _, value in values), max(value for _, value in values)
    room = max((high - low) * 0.15, abs(high) * 0.05) or 1  # so that noise never fills the height
    bottom = 0 if name == "deadline_misses" else max(low - room, min(low, 0))
    line = [{"value": (window.end_s, value), "tooltip": f"{value:.4g} {unit}"} for window, value in values]
    return _draw(
        {"median": line},
        f"{title} over {run.duration_s:g} s, from {low:.4g} to {high:.4g} {unit}",
        range=(bottom, high + room),
        xrange=(0, run.windows[-1].end_s),
        x_value_formatter=lambda seconds: f"{seconds:g} s",
        value_formatter=lambda value: f"{value:.4g} {unit}",
    )


def sweep(record: Sweep, throughput: bool = False) -> Markup:
    """The points by their numbers in the table, on an axis that starts at zero."""
    dots: list[Any] = []
    intervals: list[Any] = []
    heights = []
    for index, point in enumerate(record.points):
        if point.latency_ms is None or (throughput and not point.samples_per_s):
            continue
        median = point.latency_ms.median
        scale = point.samples_per_s / median if throughput and point.samples_per_s else 1
        heights.append(median * scale)
        dots += [{"value": (index + 1, heights[-1]), "tooltip": words.point(record, index)}, _GAP]
        # An interval is symmetric in its ratios, so the throughput's is the latency's, scaled.
        intervals += [*((index + 1, ms * scale) for ms in point.latency_ms.ci95 or ()), _GAP]
    # An interval from two processes can be so wide that it would flatten the points, and is then cut off.
    highest = max([*heights, *(end[1] for end in intervals if end is not _GAP)])
    top, count = min(highest * 1.05, max(heights) * 2), len(record.points)
    failed = [index + 1 for index, point in enumerate(record.points) if point.error]
    return _draw(
        {
            "interval": [end if end is _GAP else (end[0], min(end[1], top)) for end in intervals],
            "median": dots,
            "mark absent": [{"value": (number, top / 30), "label": "✕"} for number in failed],
        },
        f"{'Throughput' if throughput else 'Latency'} of {count} points",
        range=(0, top),
        xrange=(0.5, count + 0.5),
        x_labels=[
            {"value": number, "label": f"#{number}"} for number in range(1, count + 1, count // 13 + 1)
        ],
        value_formatter=(lambda rate: f"{rate:,.6g}") if throughput else _ms,
    )
