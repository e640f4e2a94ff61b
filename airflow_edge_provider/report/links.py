"""Where a page's links lead: to other pages of the server, or to places inside one file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, urlencode

from airflow_edge_provider.records import CellKey, Record


class Links:
    """In one file, which has a section for some cells and nothing else to link to."""

    served = False

    def __init__(self, night_id: str = "", cells: Sequence[CellKey] = ()) -> None:
        self._anchors = {(night_id, cell.key): f"#cell-{index}" for index, cell in enumerate(cells)}

    def cell(self, night_id: str, cell: CellKey) -> str | None:
        return self._anchors.get((night_id, cell.key))

    def record(self, record_id: str) -> str | None:
        return None

    def file(self, record: Record, role: str, part: int = 0) -> str | None:
        return None


class ServerLinks(Links):
    """``dag_id`` keeps a DAG's tab on that DAG."""

    served = True

    def __init__(self, root: str, dag_id: str | None = None) -> None:
        self.root = root
        self.dag_id = dag_id

    def to(self, path: str, **query: Any) -> str:
        given = {key: value for key, value in {"dag_id": self.dag_id, **query}.items() if value is not None}
        return f"{self.root}{path}?{urlencode(given, doseq=True)}".removesuffix("?")

    def cell(self, night_id: str, cell: CellKey) -> str:
        return self.to(
            f"/records/{night_id}/cell", model=cell.model, device=cell.device, variant=cell.variant
        )

    def record(self, record_id: str) -> str:
        return self.to(f"/records/{quote(record_id, safe='')}")

    def file(self, record: Record, role: str, part: int = 0) -> str:
        return self.to(f"/records/{record.id}/file", role=role, part=part or None)
