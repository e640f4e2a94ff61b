"""What running steps and jobs use, so that ``gc`` spares it however old it is."""

from __future__ import annotations

import json
import time
from contextlib import suppress

from airflow_edge_provider.errors import StoreError
from airflow_edge_provider.jobs import Job
from airflow_edge_provider.records import ID_PATTERN, Record, Value
from airflow_edge_provider.store.backend import Backend

# gc spares whatever is younger than this: a running step has written its files but not yet its record.
GRACE_S = 86400


class Hold(Value):
    until: float  # seconds since the epoch
    records: list[str]
    blobs: list[str] = []


class Holds:
    def __init__(self, backend: Backend, project_key: str) -> None:
        self._backend = backend
        self._root = f"{project_key}/holds"

    def add_record(self, record: Record) -> None:
        """For a step that works from this record. A recent one is safe without a hold."""
        if time.time() - record.created_at.timestamp() > GRACE_S / 2 and ID_PATTERN.fullmatch(record.id):
            with suppress(StoreError):  # a step that needs to write will say so
                self._write(record.id, Hold(until=time.time() + GRACE_S, records=[record.id]))

    def add_job(self, job: Job, *mentions: object) -> None:
        """The job's files, and every record whose id is in ``mentions``, until a day past its deadlines."""
        records = {match.group() for match in ID_PATTERN.finditer(json.dumps(mentions))}
        blobs = [blob.sha256 for blob in job.files]
        if records or blobs:
            until = time.time() + job.lock_timeout_s + job.timeout_s + GRACE_S
            self._write(job.id, Hold(until=until, records=sorted(records), blobs=blobs))

    def remove(self, job_id: str) -> None:
        with suppress(StoreError):  # it expires anyway
            self._backend.delete(f"{self._root}/{job_id}.json")

    def _write(self, name: str, hold: Hold) -> None:
        self._backend.write(f"{self._root}/{name}.json", hold.model_dump_json().encode())
