"""Expected failures. Each has a cause and a remedy, and says how the fronts should end."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import ClassVar, Literal

from airflow_edge_provider.urls import redact

FailureStatus = Literal["rejected", "failed", "offline"]


class EdgebenchError(Exception):
    """A failure that is shown as its cause and remedy, never as a traceback.

    URLs in the cause lose their secrets, whoever quoted them. A remedy is our own text, and may hold a link.
    """

    status: ClassVar[FailureStatus] = "failed"
    exit_code: ClassVar[int] = 1
    retry: ClassVar[bool] = True

    def __init__(self, cause: str, remedy: str = "") -> None:
        self.cause: str = redact(cause)
        self.remedy = remedy
        super().__init__(self.cause, remedy)

    def __str__(self) -> str:
        return f"{self.cause}\nRemedy: {self.remedy}" if self.remedy else self.cause


class InputError(EdgebenchError):
    """Something the user gave is wrong; trying again cannot help."""

    exit_code = 2
    retry = False


class DeviceOfflineError(EdgebenchError):
    """The device cannot be reached, or lost the job."""

    status = "offline"


class JobError(EdgebenchError):
    """The work started and failed."""


class RejectedError(EdgebenchError):
    """The work finished, and its result failed an accuracy check."""

    status = "rejected"
    retry = False

    def __init__(self, cause: str, remedy: str = "", files: Mapping[str, str] | None = None) -> None:
        """``files`` are JSON texts by role, which the failure's record keeps."""
        super().__init__(cause, remedy)
        self.files = files or {}


class GateError(EdgebenchError):
    """A night or a comparison did not pass."""

    retry = False


class StoreError(EdgebenchError):
    """The store cannot be read or written."""


class DamagedError(StoreError):
    """A file of the store was read, and does not hold what it should."""


class TemporaryFolderError(StoreError):
    """This machine's temporary folder is full. As with the store, a retry can still collect the job."""

    @classmethod
    def full(cls) -> TemporaryFolderError:
        import tempfile

        return cls(
            f"the temporary folder {tempfile.gettempdir()} has run out of space",
            "free space there, or set TMPDIR to a folder on a larger disk",
        )


def from_agent(kind: str, cause: str, remedy: str, where: str) -> EdgebenchError:
    """Our error for a problem that the agent's code reported."""
    error = {"input": InputError, "offline": DeviceOfflineError}.get(kind, JobError)
    return error(f"on {where}: {cause}" if where else cause, remedy)


@contextmanager
def agent_errors(where: str = "the worker", remedy: str = "", kind: str = "") -> Iterator[None]:
    """Turn the ``WorkError`` of agent code that runs in this process into one of our errors.

    ``remedy`` and ``kind`` replace its own.
    """
    from airflow_edge_provider.agent.task import WorkError

    try:
        yield
    except WorkError as error:
        problem = error.problem
        if problem["kind"] == "disk":  # here that code writes only temporary files
            raise TemporaryFolderError.full() from error
        kind, remedy = kind or problem["kind"], remedy or problem["remedy"]
        raise from_agent(kind, problem["cause"], remedy, where) from error


def check_utf8(what: str, *texts: str | None) -> None:
    """Python lets bytes that are not UTF-8 through from a command line, and JSON cannot hold them."""
    for text in filter(None, texts):
        if text != as_utf8(text):
            raise InputError(f"{what} {as_utf8(text)!r} is not UTF-8 text", "convert it to UTF-8")


def as_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()


def nearest(word: str, choices: Iterable[str], *, list_all: bool = False) -> str:
    """A remedy for a misspelt name: the closest valid one, or else all of them. ``list_all`` gives both."""
    names = sorted(choices)
    close = difflib.get_close_matches(word, names, n=1, cutoff=0.5)
    if not close:
        return f"use one of: {', '.join(names)}"
    return f"did you mean {close[0]!r}?" + (f" The choices are {', '.join(names)}" if list_all else "")


def install_command(extra: str) -> str:
    return f'pip install "airflow-edge-provider[{extra}]"'


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of our extras, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{module} cannot be imported: {error}", install_command(extra)) from error
