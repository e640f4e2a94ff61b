"""The commit of the git repository that holds a model's file or code."""

from __future__ import annotations

import inspect
import subprocess
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.urls import is_url, local_path

_GIT_TIMEOUT_S = 10


def commit_of(source: str | Callable[..., object]) -> str | None:
    """What is checked out there, with ``-dirty`` if tracked files have changed since.

    ``None`` where git does not track the source, since that commit would say nothing about it.
    """
    with suppress(OSError, ValueError, TypeError, subprocess.SubprocessError):
        if path := _path_of(source):
            _git(path.parent, "ls-files", "--error-unmatch", "--", path.name)
            changes = _git(path.parent, "status", "--porcelain", "--untracked-files=no")
            return _git(path.parent, "rev-parse", "HEAD") + ("-dirty" if changes else "")
    return None


def _path_of(source: str | Callable[..., object]) -> Path | None:
    if callable(source):
        return Path(inspect.getfile(getattr(source, "func", source)))  # through functools.partial
    if not is_function(source):
        return None if is_url(source) else local_path(source)
    # Only the top package is looked for, because finding a module inside it would import it.
    spec = find_spec(source.partition(":")[0].partition(".")[0])
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(place) if place else None


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *arguments]
    done = subprocess.run(command, capture_output=True, check=True, timeout=_GIT_TIMEOUT_S)
    return done.stdout.decode(errors="replace").strip()
