"""Immutable JSON documents of one kind, filed by day, with an index that readers keep up to date.

Writers only add a document, so they need no lock. A reader takes a month's index, reads the documents
that it lacks, and saves it again if there were many. A day long past is marked closed and never listed
again. Two readers may overwrite each other's index: it is then less complete, never wrong. Deleting
``index/`` loses nothing.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow_edge_provider.errors import StoreError
from airflow_edge_provider.records import ID_PATTERN
from airflow_edge_provider.store.backend import Backend

log = logging.getLogger(__name__)

Row = dict[str, Any]

_INDEX_VERSION = 1  # raise it when rows change; older indexes are then rebuilt
_OPEN_FOR = timedelta(days=2)  # a document may be written a while after it got its id
_SAVE_AFTER = 20


class Shelf:
    def __init__(
        self, backend: Backend, project_key: str, kind: str, summarize: Callable[[Row], Row]
    ) -> None:
        self._backend = backend
        self._root = f"{project_key}/records/{kind}"
        self._index_root = f"{project_key}/index/{kind}"
        self._summarize = summarize

    def key(self, document_id: str) -> str:
        match = ID_PATTERN.fullmatch(document_id)
        assert match, document_id
        return f"{self._root}/{match['day'][:6]}/{match['day'][6:]}/{document_id}.json"

    def put(self, document: Row) -> None:
        self._backend.write(self.key(document["id"]), json.dumps(document).encode())

    def get(self, document_id: str) -> Row | None:
        content = self._backend.read(self.key(document_id))
        try:
            return None if content is None else json.loads(content)
        except ValueError as error:
            uri = self._backend.uri(self.key(document_id))
            raise StoreError(
                f"{uri} is damaged: {error}", "restore it from a backup, or delete it"
            ) from error

    def rows(self) -> Iterator[Row]:
        """A summary of every document, newest first. Months are read as they are reached."""
        for month in reversed(self._backend.names(self._root)):
            rows = self._month(month)
            yield from (rows[key] for key in sorted(rows, reverse=True))

    def refresh_index(self) -> None:
        """Do now what the next reader would have to. Only the last two months can have open days."""
        for month in self._backend.names(self._root)[-2:]:
            self._month(month, save_after=1)

    def forget_month(self, month: str) -> None:
        """Drop the index of a month, yyyymm, whose documents were deleted."""
        self._backend.delete(f"{self._index_root}/{month}.json")

    def _month(self, month: str, save_after: int = _SAVE_AFTER) -> dict[str, Row]:
        index = self._load_index(month)
        rows: dict[str, Row] = index["rows"]
        last_closed = f"{datetime.now(UTC) - _OPEN_FOR:%Y%m%d}"
        if index["closed"] >= f"{month}31":
            return rows
        days = [day for day in self._backend.names(f"{self._root}/{month}") if month + day > index["closed"]]
        listed = [name for day in days for name in self._backend.names(f"{self._root}/{month}/{day}")]
        ids = [name.removesuffix(".json") for name in listed]
        new = [each for each in ids if each not in rows and ID_PATTERN.fullmatch(each)]
        with ThreadPoolExecutor(8) as pool:
            rows |= {row["id"]: row for row in pool.map(self._row, new) if row}
        closes = last_closed > f"{month}31" or any(month + day <= last_closed for day in days)
        if closes or len(new) >= save_after:
            content = json.dumps({"version": _INDEX_VERSION, "closed": last_closed, "rows": rows})
            with suppress(StoreError):  # a reader may have no right to write
                self._backend.write(f"{self._index_root}/{month}.json", content.encode())
        return rows

    def _load_index(self, month: str) -> Row:
        with suppress(ValueError, TypeError, KeyError):
            index = json.loads(self._backend.read(f"{self._index_root}/{month}.json") or b"")
            if index["version"] == _INDEX_VERSION:
                return index
        return {"closed": "", "rows": {}}

    def _row(self, document_id: str) -> Row | None:
        content = self._backend.read(self.key(document_id))
        try:
            return self._summarize(json.loads(content)) if content is not None else None
        except (ValueError, KeyError, TypeError):
            log.warning("skipping the damaged record %s", self._backend.uri(self.key(document_id)))
            return None
