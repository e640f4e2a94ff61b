"""Read a store's history in a notebook. Everything comes back as plain lists and dicts.

>>> cells = pandas.DataFrame(History(project="vision").cells(model="resnet50"))
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from os import PathLike
from typing import Any

from airflow_edge_provider.errors import InputError, nearest
from airflow_edge_provider.records import Night, Profile, Record
from airflow_edge_provider.report.formats import flat_cell
from airflow_edge_provider.settings import open_store
from airflow_edge_provider.store import history
from airflow_edge_provider.timing.latency import samples_of
from airflow_edge_provider.urls import without_secrets

__all__ = ["History"]


class History:
    """One project's records. Without arguments, the store and project that ``edgebench show`` names.

    :param store: A folder or an object-store URL.
    :param project: The project in the store.
    """

    def __init__(self, store: str | PathLike[str] | None = None, project: str | None = None) -> None:
        self._store = open_store(None if store is None else str(store), project)
        projects = self._store.projects()
        if self._store.project not in projects:
            raise InputError(
                f"{without_secrets(self._store.location)} has no project {self._store.project!r}",
                nearest(self._store.project, projects) if projects else "check the store: it is empty",
            )

    def cells(
        self,
        *,
        model: str | None = None,
        device: str | None = None,
        variant: str | None = None,
        nights: int | None = 90,
    ) -> list[dict[str, Any]]:
        """A row for each cell on each of the last nights, oldest run first. ``nights=None`` reads them all.

        A run that was cleared counts once, with its last report.
        """
        rows, key = [], (model, device, variant)
        for night in reversed(self._store.open_rows(history.nights(self._store), nights)):
            assert isinstance(night, Night)
            when = {"night_id": night.id, "run_at": history.run_time(night), "created_at": night.created_at}
            rows += [
                when | flat_cell(cell)
                for cell in night.cells
                if all(wanted in (None, name) for wanted, name in zip(key, cell.key, strict=True))
            ]
        return rows

    def records(
        self,
        *,
        kind: str | None = None,
        model: str | None = None,
        device: str | None = None,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
        limit: int | None = 100,
    ) -> list[dict[str, Any]]:
        """Records, newest first, as ``edgebench log --json`` prints them."""
        rows = self._store.rows(kind=kind, model=model, device=device, name=name, tags=tags)
        return [record.to_dict() for record in self._store.open_rows(rows, limit)]

    def get(self, record_id: str) -> dict[str, Any]:
        """One record."""
        return self._store.with_current_tags(self._store.get(record_id, Record)).to_dict()

    def samples(self, profile_id: str) -> list[float]:
        """A profile's timed runs, in milliseconds. Empty where its tool reports only a summary."""
        return samples_of((self._file(profile_id, "samples") or {}).get("processes", []))

    def layers(self, profile_id: str) -> list[dict[str, Any]]:
        """All of a profile's layers: ``name``, ``op_type``, ``compute_unit`` and ``ms``."""
        timed_in = self._store.get(profile_id, Profile).layers_profile_id or profile_id
        return self._file(timed_in, "layers") or []

    def _file(self, profile_id: str, role: str) -> Any:
        blob = self._store.get(profile_id, Profile).files.get(role)
        return blob and json.loads(self._store.files.read(blob))
