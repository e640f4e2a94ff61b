"""How a step's options are written into the record of what it built."""

from __future__ import annotations

from collections.abc import Collection

from pydantic import BaseModel

from airflow_edge_provider.records import Build


def record_build(
    step: str, options: BaseModel, omit: Collection[str] = (), *, defaults: bool = True, **replaced: object
) -> Build:
    """The value of ``Artifact.build``. Rebuilds read it, so renaming an option needs a migration."""
    given = options.model_dump(mode="json", exclude={"model", *omit}, exclude_defaults=not defaults)
    return {"step": step, "options": given | replaced}
