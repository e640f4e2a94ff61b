"""``latest``: the project's newest model, unless a later command failed to make one.

That failure is noted in the user's own folder, since bad input must leave the store as it was.
"""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from airflow_edge_provider.errors import InputError, as_utf8
from airflow_edge_provider.records import Artifact, Value, words
from airflow_edge_provider.store import Store
from airflow_edge_provider.urls import without_secrets

log = logging.getLogger(__name__)

LATEST = "latest"


class _FailedAttempt(Value):
    at: datetime
    model: str  # as the command was given it


def latest_model(store: Store, formats: Sequence[str]) -> Artifact:
    artifact = store.latest_artifact(formats)
    name = f"{artifact.model} ({artifact.precision}, {artifact.id})"
    if (failed := _failed_attempt(store)) and failed.at > artifact.created_at:
        raise InputError(
            f"latest would be {name}, but a later command failed to make a model from {failed.model}, "
            f"at {words.utc(failed.at)}",
            "correct that command and run it again, or give this model's id",
        )
    log.warning("latest is %s", name)  # a terminal keeps warnings, and overwrites progress
    return artifact


@contextmanager
def making_model(store: Store, model: str) -> Iterator[None]:
    """Around a command whose result becomes ``latest``. A build from ``latest`` may be tried again."""
    file, earlier = _file(store), _failed_attempt(store)
    if earlier and earlier.model == model == LATEST:
        earlier = None
        _forget(file)
    try:
        yield
    except BaseException:
        if not (earlier and model == LATEST):  # else it was refused for that earlier one
            failed = _FailedAttempt(at=datetime.now(UTC), model=as_utf8(without_secrets(model)))
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(failed.model_dump_json(), encoding="utf-8")
        raise
    _forget(file)


def _failed_attempt(store: Store) -> _FailedAttempt | None:
    with suppress(OSError, ValueError):
        return _FailedAttempt.model_validate_json(_file(store).read_bytes())
    return None


def _forget(file: Path) -> None:
    with suppress(OSError):
        file.unlink()


def _file(store: Store) -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "edgebench"
    key = hashlib.sha256(ascii((without_secrets(store.location), store.project)).encode()).hexdigest()
    return folder / f"failed-{key[:16]}.json"
