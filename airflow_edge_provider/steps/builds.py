"""What an artifact's record says of its build: its options, its source, and how to build it again."""

from __future__ import annotations

import pkgutil
from collections.abc import Collection

from pydantic import BaseModel

from airflow_edge_provider.engine.step import Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.records import Artifact, Build, is_quantized
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.urls import without_secrets


def record_build(
    step: str, options: BaseModel, omit: Collection[str] = (), *, defaults: bool = True, **replaced: object
) -> Build:
    """The value of ``Artifact.build``. Rebuilds read it, so renaming an option needs a migration."""
    given = options.model_dump(mode="json", exclude={"model", *omit}, exclude_defaults=not defaults)
    return {"step": step, "options": given | replaced}


def source_of(work: Workspace, artifact: Artifact) -> Artifact:
    """The exported or imported model at the start of the artifact's chain."""
    while artifact.parents and (
        artifact.build.get("step") in catalog.builds() or "ready" in artifact.details
    ):
        artifact = work.get(artifact.parents[0], Artifact)
    return artifact


def rebuild_step(artifact: Artifact, options: dict[str, object]) -> Step | None:
    """The step that made the artifact. Of ``options``, it takes tool versions and URLs' secrets."""
    build = catalog.builds().get(artifact.build.get("step", ""))
    if build is None or not artifact.parents:
        return None
    kind: type[Step] = pkgutil.resolve_name(build.step)
    pinned = {
        key: options[key] for key in options.keys() & kind.model_fields.keys() if key.endswith("_version")
    }
    recorded = artifact.build["options"]
    # A record keeps a URL without its secret; tonight's options have it.
    signed = {
        key: value
        for key, value in options.items()
        if isinstance(value, str) and recorded.get(key) == without_secrets(value)
    }
    chosen = {"model": artifact.parents[0], **recorded, **signed, **pinned}
    if build.rebuild_step:
        return pkgutil.resolve_name(build.rebuild_step).of(stored=artifact.files, **chosen)
    return kind.of(**chosen)


def is_unchecked_quantized(artifact: Artifact) -> bool:
    """Other precisions lose so little that they may serve as baselines without data."""
    return is_quantized(artifact.precision) and bool(artifact.build) and not artifact.verified
