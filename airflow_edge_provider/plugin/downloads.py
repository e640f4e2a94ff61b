"""A stored file as a response. It is the user's or a device's own, so it never runs as part of the site."""

from __future__ import annotations

import zipfile
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import Literal

from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from airflow_edge_provider.records import Record
from airflow_edge_provider.report.links import file_name
from airflow_edge_provider.report.reader import NotFoundError
from airflow_edge_provider.scratch import scratch_folder
from airflow_edge_provider.store import Store

# With no-cache, a browser's Back button would still show a page after its user has signed out.
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
FILE_HEADERS = HEADERS | {"Content-Security-Policy": "sandbox; default-src 'none'"}


def download(
    store: Store,
    record: Record,
    role: str,
    *,
    part: int,
    archive: Literal["zip", "auto"] | None,
    variant: str | None,
) -> FileResponse:
    """One part of a file, or with ``archive`` all of them, under the names that they refer to each other by.

    ``auto`` makes an archive only of a file that has several parts.
    """
    blob = record.files.get(role)
    if blob is None or part >= len(blob.parts) or not store.files.has(blob):
        raise NotFoundError(f"the store has no such file of {record.id}", "the record's page lists its files")
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(scratch_folder())
        main = store.files.localize(blob, folder / "parts")
        paths = [main, *(main.parent / companion.name for companion in blob.parts[1:])]
        path, name = paths[part], blob.parts[part].name if part else file_name(record, role, variant)
        if archive == "zip" or (archive and blob.parts[1:]):
            path, name = folder / "all.zip", file_name(record, role, variant, archive=True)
            with zipfile.ZipFile(path, "w", strict_timestamps=False) as packed:
                for source, member in zip(paths, blob.parts, strict=True):
                    packed.write(source, member.name)
        if role != "model":  # every profile has a samples.json
            name = f"{record.id}-{PurePosixPath(name).name}"
        is_log = name.endswith(".log")
        return FileResponse(
            path,
            filename=PurePosixPath(name).name,
            media_type="text/plain" if is_log else "application/octet-stream",
            content_disposition_type="inline" if is_log else "attachment",
            headers=FILE_HEADERS,
            background=BackgroundTask(cleanup.pop_all().close),
        )
