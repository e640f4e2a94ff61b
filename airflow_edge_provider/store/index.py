"""Immutable JSON documents of one kind, filed by day, with an index that readers keep up to date.

Writers only add a document, so they need no lock. A reader takes a month's index, reads the documents
that it lacks, and saves it again if there were many. In an object store, where listing is slow, a day long
past is marked closed and not listed again. Two readers may overwrite each other's index: it is then less
complete, never wrong. Deleting ``index/`` loses nothing.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, NamedTuple, TypeVar

from airflow_edge_provider.errors import DamagedError, StoreError
from airflow_edge_provider.records import ID_PATTERN
from airflow_edge_provider.store.backend import Backend

log = logging.getLogger(__name__)

Document = Mapping[str, Any]  # the JSON of a record, or of a change of tags
S = TypeVar("S")  # what the index keeps of a document

_INDEX_VERSION = 5  # raise it when rows change; an index of another version is rebuilt
_OPEN_FOR = timedelta(days=2)  # a document may be written a while after it got its id
_SAVE_AFTER = 20


def age_key(record_id: str) -> str:
    """Sorts ids of any kind by time."""
    return record_id.partition("-")[2]


class _Index(NamedTuple, Generic[S]):
    closed: str  # the last day, yyyymmdd, that can get no more documents
    rows: dict[str, S]
    unread: list[str]  # damaged documents, which may yet be restored


class RecordIndex(Generic[S]):
    def __init__(
        self,
        backend: Backend,
        project_key: str,
        kind: str,
        summarize: Callable[[Document], S],
        name: str | None = None,
    ) -> None:
        """``name`` is for a second index of the same documents."""
        self._backend = backend
        self._root = f"{project_key}/records/{kind}"
        self._index_root = f"{project_key}/index/{name or kind}"
        self._summarize = summarize

    def key(self, document_id: str) -> str:
        match = ID_PATTERN.fullmatch(document_id)
        assert match, document_id
        return f"{self._root}/{match['day'][:6]}/{match['day'][6:]}/{document_id}.json"

    def put(self, document: Document) -> None:
        self._backend.write(self.key(document["id"]), json.dumps(document).encode())

    def get(self, document_id: str) -> Document | None:
        content = self._backend.read(self.key(document_id))
        if content is None:
            return None
        try:
            document = json.loads(content)
        except ValueError as error:
            raise self.damaged(document_id, str(error)) from error
        if not isinstance(document, dict) or document.get("id") != document_id:
            raise self.damaged(document_id, "it does not hold that record")
        return document

    def damaged(self, document_id: str, reason: str) -> DamagedError:
        uri = self._backend.uri(self.key(document_id))
        return DamagedError(f"{uri} is damaged: {reason}", "restore it from a backup, or delete it")

    def rows(self) -> Iterator[S]:
        """A summary of every document, newest first. Months are read as they are reached."""
        for month in reversed(self._backend.names(self._root)):
            rows = self._month(month)
            yield from (rows[key] for key in sorted(rows, key=age_key, reverse=True))

    def refresh_index(self) -> None:
        """Do now what the next reader would have to. Only the last two months can have open days."""
        for month in self._backend.names(self._root)[-2:]:
            self._month(month, save_after=1)

    def forget_month(self, month: str) -> None:
        """Drop the index of a month, yyyymm, whose documents were deleted."""
        self._backend.delete(f"{self._index_root}/{month}.json")

    def _month(self, month: str, save_after: int = _SAVE_AFTER) -> dict[str, S]:
        index = self._load_index(month)
        closed = "" if self._backend.lists_cheaply else index.closed
        days = [] if closed >= f"{month}31" else self._backend.names(f"{self._root}/{month}")
        days = [day for day in days if month + day > closed]
        listed = {
            name.removesuffix(".json")
            for day in days
            for name in self._backend.names(f"{self._root}/{month}/{day}")
        }
        rows = {key: row for key, row in index.rows.items() if closed or key in listed}
        new = [key for key in listed.union(index.unread) - rows.keys() if ID_PATTERN.fullmatch(key)]
        with ThreadPoolExecutor(8) as pool:
            found = {key: row for key, row in zip(new, pool.map(self._row, new), strict=True) if row}
        rows |= found
        last_closed = f"{datetime.now(UTC) - _OPEN_FOR:%Y%m%d}"
        closes = index.closed < f"{month}31" < last_closed or any(
            index.closed < month + day <= last_closed for day in days
        )
        if closes or len(found) >= save_after:
            saved = _Index(last_closed, rows, [key for key in new if key not in found])
            content = json.dumps({"version": _INDEX_VERSION, **saved._asdict()})
            with suppress(StoreError):  # a reader may have no right to write
                self._backend.write(f"{self._index_root}/{month}.json", content.encode())
        return rows

    def _load_index(self, month: str) -> _Index[S]:
        with suppress(ValueError, TypeError, KeyError):
            index = json.loads(self._backend.read(f"{self._index_root}/{month}.json") or b"")
            if index["version"] == _INDEX_VERSION:
                return _Index(index["closed"], index["rows"], index["unread"])
        return _Index("", {}, [])

    def _row(self, document_id: str) -> S | None:
        try:
            document = self.get(document_id)
            return self._summarize(document) if document else None
        except (DamagedError, ValueError, KeyError, TypeError):
            log.warning("skipping the damaged record %s", self._backend.uri(self.key(document_id)))
            return None
