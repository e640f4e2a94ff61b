"""The far side of ``task.Worker``: one JSON request a line in, one reply a line out."""

from __future__ import annotations

import json
import os
import sys
import traceback

from .task import WorkError, lookup, problem_of


def main() -> None:
    # Runtimes print, so replies get a descriptor of their own and standard output joins the log.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        function, arguments = json.loads(line)
        try:
            reply = {"value": lookup(function)(*arguments)}
        except Exception as error:  # noqa: BLE001 - the caller raises it again
            if not isinstance(error, WorkError):
                traceback.print_exc()
            reply = {"problem": problem_of(error)}
        sys.stdout.flush()
        replies.write(json.dumps(reply) + "\n")
        replies.flush()
