"""A night's figures as gauges of Airflow's metrics."""

from __future__ import annotations

import re
from collections.abc import Mapping

from airflow.sdk import conf
from airflow.sdk.observability import stats

from airflow_edge_provider.records import Night
from airflow_edge_provider.records.figures import FIGURES

_TAGGED_BACKENDS = ("otel_on", "statsd_datadog_enabled", "statsd_influxdb_enabled")


def send_gauges(night: Night) -> None:
    from airflow_edge_provider.report.formats import cell_figures, night_figures

    # Plain StatsD drops tags, and every cell would then overwrite the same gauge.
    tagged = any(conf.getboolean("metrics", option, fallback=False) for option in _TAGGED_BACKENDS)

    def send(scope: str, figures: Mapping[str, float], **names: str) -> None:
        tags = {key: re.sub(r"[^A-Za-z0-9_-]", "_", name)[:48] for key, name in names.items()}
        prefix = ".".join(["edgebench", scope, *([] if tagged else tags.values())])
        for name, value in figures.items():
            stats.gauge(f"{prefix}.{name}", value, tags=tags if tagged else None)

    send("night", night_figures(night), project=night.project)
    for cell in night.cells:
        figures = {
            name: value
            for name, value in cell_figures(cell).items()
            if name in FIGURES and FIGURES[name].gauge
        }
        figures["ok"] = int(cell.status == "ok")  # a gauge keeps its last value while a device is offline
        send(
            "cell", figures, project=night.project, model=cell.model, device=cell.device, variant=cell.variant
        )
