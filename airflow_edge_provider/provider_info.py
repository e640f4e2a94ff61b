"""What Airflow's provider discovery reads. It runs before Airflow is configured, so it imports none of it."""

from __future__ import annotations

from typing import Any

from airflow_edge_provider import __version__


def _option(description: str, default: str | None, example: str | None = None) -> dict[str, Any]:
    return {
        "description": description,
        "version_added": "0.1.0",
        "type": "string",
        "example": example,
        "default": default,
    }


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-edge-provider",
        "name": "Edgebench",
        "description": "Export, quantize, compile, profile and invoke ML models on edge devices.",
        "versions": [__version__],
        "extra-links": ["airflow_edge_provider.operators.links.ResultLink"],
        "config": {
            "edgebench": {
                "description": "Where airflow-edge-provider keeps its records and files.",
                "options": {
                    "store": _option(
                        "A folder or an object-store URL that every worker and the API server share. "
                        "Empty: ~/.local/share/edgebench.",
                        "",
                        "s3://my-bucket/edgebench",
                    ),
                    "store_conn_id": _option(
                        "The Airflow connection with the store's credentials.", "", "aws_default"
                    ),
                    "project": _option("The project of tasks that name none.", "default"),
                },
            }
        },
    }
