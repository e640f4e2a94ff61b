"""Where a page's links lead: to other pages of the server, or to places inside one file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, urlencode

from airflow_edge_provider.records import Artifact, CellKey, Record


def file_name(record: Record, role: str, variant: str | None = None, *, archive: bool = False) -> str:
    """What a download is called. A model's name has its variant, or else its precision, and its hash."""
    name = PurePosixPath(record.files[role].parts[0].name)
    if isinstance(record, Artifact) and role == "model":
        stem = re.sub(r"[^\w.-]+", "_", f"{record.model[:80]}-{(variant or record.precision)[:40]}")
        name = PurePosixPath(f"{stem.lstrip('.-')}-{record.sha256[:8]}{name.suffix}")
    return f"{name.stem}.zip" if archive else name.name


class Links:
    """In one file, which has a section for some cells and nothing else to link to."""

    served = False

    def __init__(self, night_id: str = "", cells: Sequence[CellKey] = ()) -> None:
        self._anchors = {(night_id, cell.key): f"#cell-{index}" for index, cell in enumerate(cells)}

    def cell(self, night_id: str, cell: CellKey) -> str | None:
        return self._anchors.get((night_id, cell.key))

    def record(self, record_id: str) -> str | None:
        return None

    def file(self, record_id: str, role: str, variant: str | None = None) -> str | None:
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

    def file(self, record_id: str, role: str, variant: str | None = None) -> str:
        return self.to(f"/records/{record_id}/file", role=role, archive="auto", variant=variant)
