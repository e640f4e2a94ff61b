"""The agent's source code, which travels to every device."""

from __future__ import annotations

from pathlib import Path

from airflow_edge_provider import agent


def agent_sources() -> dict[str, str]:
    """Each module's text, by its path in the package."""
    root = Path(agent.__file__).parent
    return {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in sorted(root.rglob("*.py"))}
