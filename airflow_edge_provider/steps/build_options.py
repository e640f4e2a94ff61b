"""How a step's options are written into the record of what it built."""

from __future__ import annotations

from collections.abc import Collection

from pydantic import BaseModel

from airflow_edge_provider.records import Build

# Left out where empty, so that records and cache keys equal those of a release without them.
_LATER_OPTIONS = ("batch_axes", "custom_ops")


def record_build(
    step: str, options: BaseModel, omit: Collection[str] = (), *, defaults: bool = True, **replaced: object
) -> Build:
    """The value of ``Artifact.build``. Cache keys and rebuilds are made from it, so it must not change."""
    unused = [name for name in _LATER_OPTIONS if not getattr(options, name, None)]
    given = options.model_dump(mode="json", exclude={"model", *omit, *unused}, exclude_defaults=not defaults)
    return {"step": step, "options": given | replaced}
