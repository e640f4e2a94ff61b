"""Pages from records."""

from __future__ import annotations

from html import escape

from airflow_edge_provider.records import Night
from airflow_edge_provider.report import formats
from airflow_edge_provider.store import Store


def render_report(store: Store, night: Night) -> str:
    """The night as one HTML file that needs no other."""
    text = escape(formats.render(night, "md"))
    return f'<!doctype html><meta charset="utf-8"><title>{escape(night.project)}</title><pre>{text}</pre>'
