"""Entry point of the agent's own child processes: ``supervise JOB_FOLDER`` or ``worker``."""

import importlib
import os
import sys

if __name__ == "__main__":
    parent, package = os.path.split(os.path.dirname(os.path.abspath(__file__)))
    # The script's folder must not shadow other modules, and the package needs a name for its imports.
    sys.path[:] = [parent, *(entry for entry in sys.path if entry != os.path.join(parent, package))]
    module = {"supervise": "job.supervisor", "worker": "worker"}[sys.argv[1]]
    importlib.import_module(f"{package}.{module}").main(*sys.argv[2:])
