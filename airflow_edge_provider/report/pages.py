"""HTML from views. The pages in Airflow and the report file share every template."""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import jinja2
from markupsafe import Markup

from airflow_edge_provider.accuracy import gate
from airflow_edge_provider.records import KINDS, Cell, Night, words
from airflow_edge_provider.report import attention, charts, formats, summary
from airflow_edge_provider.report.links import Links, file_name
from airflow_edge_provider.report.night_view import night_alone
from airflow_edge_provider.report.reader import Reader
from airflow_edge_provider.report.record_views import cell_views
from airflow_edge_provider.settings import store_flag
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.history import run_time

Format = Literal["html", "md", "csv", "json", "junit"]

# The report file is stored every night, and has to stay small enough to mail.
DETAILED_CELLS = 40
_REPORT_DAYS = 45
_UNITS = {"c": "°C", "mb": "MB", "mhz": "MHz", "ms": "ms", "percent": "%", "s": "s", "w": "W"}


@cache
def _asset(name: str) -> Markup:
    return Markup((files(__package__) / "templates" / name).read_text(encoding="utf-8"))


@cache
def content_policy() -> str:
    """No script but ours, and nothing from the network, even if some text were ever left unescaped."""
    digest = base64.b64encode(hashlib.sha256(_asset("page.js").encode()).digest()).decode()
    return (
        f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; img-src data:; "
        "base-uri 'none'; form-action 'self'"
    )


def _ago(moment: datetime) -> str:
    minutes = int((datetime.now(UTC) - moment).total_seconds() // 60)
    if minutes < 120:
        return f"{minutes} min ago" if minutes > 0 else "just now"
    return f"{minutes // 60} hours ago" if minutes < 48 * 60 else f"{minutes // 1440} days ago"


def _column_ms(value: float | None, largest: float, signed: bool = False) -> str:
    """With the decimals of its column's largest figure, so that a small one looks small."""
    if value is None:
        return "–"
    decimals = max(0, 2 - math.floor(math.log10(largest)))
    rounded = round(value, decimals) or 0.0
    return f"{'+' if signed and rounded > 0 else ''}{rounded:.{decimals}f} ms"


def _label(key: str) -> str:
    name, _, unit = key.rpartition("_")
    return (f"{name} ({_UNITS[unit]})" if name and unit in _UNITS else key).replace("_", " ")


def _pairs(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Nested facts as labelled lines, without the empty ones."""
    for key, value in values.items():
        label = prefix + _label(str(key))
        if isinstance(value, Mapping):
            yield from _pairs(value, f"{label}: ")
        elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            yield label, f"{len(value)} in the record's JSON"
        elif value is not None and value not in ("", []):
            shown = (  # a limit or a cosine just under 1 never reads as 1
                words.beside(item, 1, digits=5) if isinstance(item, float) else str(item)
                for item in (value if isinstance(value, list) else [value])
            )
            yield label, ", ".join(shown)


def _matrix(cells: Sequence[Cell]) -> dict[str, dict[str, list[Cell]]]:
    """By model, then by device, in the night's order."""
    devices = dict.fromkeys(cell.device for cell in cells)
    rows: dict[str, dict[str, list[Cell]]] = {}
    for cell in cells:
        rows.setdefault(cell.model, {device: [] for device in devices})[cell.device].append(cell)
    return rows


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {
        "asset": _asset,
        "attention": attention,
        "charts": charts,
        "content_policy": content_policy,
        "file_name": file_name,
        "gate": gate,
        "run_time": run_time,
        "summary": summary,
        "kinds": list(KINDS),
        "matrix": _matrix,
        "words": words,
    }
    environment.filters |= {
        "ago": _ago,
        "column_ms": _column_ms,
        "ms": lambda value: words.ms(value) or "–",
        "pairs": lambda values: list(_pairs(values)),
        "utc": words.utc,
    }
    return environment


def render_page(name: str, links: Links, fleet: str | None = None, **values: Any) -> str:
    """``fleet`` is the id of a record, whose fleet the link to the latest night stays with."""
    return _environment().get_template(f"{name}.html").render(links=links, fleet=fleet, **values)


def render_report(store: Store, night: Night, *, samples: bool = False) -> str:
    """The night as one HTML file that needs no other.

    Whoever may read the night gets the file, so it holds nothing of any other DAG. It also travels beyond
    Airflow's login, so it holds the user's pictures, text and file names only with ``samples``.
    """
    reader = Reader(store, lambda dag_id: dag_id == night.dag_id)
    cells = sorted(night.cells, key=attention.urgency)
    # Fifty cells of one offline device have nothing to show, and must not crowd out a warning.
    detailed = sorted(cells, key=lambda cell: not (cell.profile_id or cell.failure_id))[:DETAILED_CELLS]
    details = cell_views(reader, night, detailed, days=_REPORT_DAYS, later=False)
    return render_page(
        "report",
        Links(night.id, detailed),
        view=night_alone(reader, night, later=False),
        details=details if samples else [detail.without_samples() for detail in details],
        samples_left_out=not samples and any(detail.has_samples for detail in details),
    )


def render_as(store: Store, night: Night, format: Format, *, samples: bool = False) -> str:
    """Only HTML can hold samples."""
    if format == "html":
        return render_report(store, night, samples=samples)
    accepted = Reader(store, lambda dag_id: dag_id == night.dag_id).accepted(night) if format == "md" else {}
    return formats.render(night, format, store_flag(store), accepted)
