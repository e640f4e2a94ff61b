"""The agent's source code, which travels to every device."""

from __future__ import annotations

from importlib.resources import files
from pathlib import Path

from airflow_edge_provider.runtimes.catalog import RUNTIMES


def agent_sources() -> dict[str, str]:
    """Each module's text, by its path in the package. A runtime's driver may lie in another package."""
    packages = {"": "airflow_edge_provider.agent"}
    packages |= {f"drivers/{entry.name}/": entry.driver for entry in RUNTIMES.values()}
    folders = {prefix: Path(str(files(package))) for prefix, package in packages.items()}
    return {
        prefix + path.relative_to(folder).as_posix(): path.read_text("utf-8")
        for prefix, folder in folders.items()
        for path in sorted(folder.rglob("*.py"))
    }
