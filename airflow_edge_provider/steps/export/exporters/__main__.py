"""Started as a script, with the path of ``agent/interpreter.py``: serves one ``Exporter``."""

import importlib
import importlib.util
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    # The folder's own module names must not hide the user's.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = importlib.util.spec_from_file_location("edgebench_exporters", folder / "__init__.py")
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exporter = importlib.import_module(f"{spec.name}.exporter").Exporter()
    runpy.run_path(sys.argv[1])["serve"](exporter.call)
