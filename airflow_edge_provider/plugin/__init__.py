"""The pages in Airflow's UI.

Every Airflow process loads this module, tasks too. So the pages load only when the first is asked for.
"""

from __future__ import annotations

import asyncio
import base64
import importlib
import logging
from typing import Any

from airflow.plugins_manager import AirflowPlugin

from airflow_edge_provider.operators.links import NAV_ROUTE, URL_PREFIX, pages_path

log = logging.getLogger(__name__)

_CLOSED = (
    "These pages do not work with this version of Airflow; the API server's log says why. "
    "Upgrade airflow-edge-provider. Until then, `edgebench report` writes a night as a file."
)


class LazyPages:
    """An ASGI app that stands for the real one."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            app = (await asyncio.to_thread(importlib.import_module, f"{__name__}.internals")).app
        except ImportError:
            from starlette.responses import PlainTextResponse

            log.exception("the Edgebench pages cannot be loaded")
            app = PlainTextResponse(_CLOSED, status_code=503)
        await app(scope, receive, send)


def _icon(colour: str, fill: str) -> str:
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" fill="none" stroke="{colour}" '
        'stroke-width="2" stroke-linecap="round" stroke-linejoin="round">'
        f'<rect x="4" y="4" width="16" height="16" rx="2" fill="{fill}"/>'
        '<path d="M9 1v3m6-3v3M9 20v3m6-3v3M1 9h3m-3 6h3m16-6h3m-3 6h3M8 14l3-4 2 4 3-4"/></svg>'
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _view(destination: str, url_route: str, query: str = "") -> dict[str, str]:
    return {
        "name": "Edgebench",
        "destination": destination,
        "url_route": url_route,
        "href": f"{pages_path()}/{query}",
        "icon": _icon("#2b3b57", "#fff"),  # filled, since the chosen entry has a dark ground
        "icon_dark_mode": _icon("#d5dbe7", "none"),
    }


class EdgebenchPlugin(AirflowPlugin):
    name = "edgebench"
    fastapi_apps = [{"name": "Edgebench", "app": LazyPages(), "url_prefix": URL_PREFIX}]
    external_views = [
        _view("nav", NAV_ROUTE),
        _view("dag", f"{NAV_ROUTE}-dag", "?dag_id={DAG_ID}"),
        _view("dag_run", f"{NAV_ROUTE}-run", "?dag_id={DAG_ID}&run_id={RUN_ID}"),
    ]
