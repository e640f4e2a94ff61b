"""The process behind ``task.Worker``: it runs this package's functions on request."""

from __future__ import annotations

import traceback
from typing import Sequence

from .interpreter import serve
from .task import WorkError, lookup, problem_of


def main() -> None:
    serve(_answer)


def _answer(function: str, arguments: Sequence[object]) -> dict[str, object]:
    try:
        return {"value": lookup(function)(*arguments)}
    except Exception as error:  # noqa: BLE001 - the caller raises it again
        if not isinstance(error, WorkError):
            traceback.print_exc()
        return {"problem": problem_of(error)}
