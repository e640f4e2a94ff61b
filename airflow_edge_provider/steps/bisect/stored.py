"""The models that a cell ran over the nights, and how it ran them."""

from __future__ import annotations

from typing import Any

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Artifact, Night, Profile, Version, words
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.history import Key, Point, find_cell, nights, points_of


class StoredCell:
    """``name`` is ``MODEL/DEVICE/VARIANT``."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self.key: Key = find_cell(store, name, 3)[1]
        points = (point for night in nights(store) for _, point in points_of(night, [self.key]))
        self._points = [point for point in points if point.artifact_id and point.sha256]  # newest first
        if not self._points:
            raise InputError(f"{name} has never had a model to run", "see its nights in `edgebench report`")

    @property
    def profile(self) -> Profile | None:
        """Its last one."""
        profile_id = next(filter(None, (point.profile_id for point in self._points)), None)
        return self._store.get(profile_id, Profile) if profile_id else None

    def settings(self) -> dict[str, Any]:
        """The options that its last profile ran with."""
        settings: dict[str, Any] = dict(profile.settings) if (profile := self.profile) else {}
        # A version with other fixed sizes must still run, since that may be the change.
        specs = self._store.get(str(self._points[0].artifact_id), Artifact).input_specs
        dynamic = {
            spec.name for spec in specs if not all(isinstance(size, int) for size in spec.shape or [None])
        }
        shapes = {name: shape for name, shape in settings.get("shapes", {}).items() if name in dynamic}
        keys = settings.keys() & {"runtime", "target", "target_options", "threads", "cores"}
        return {key: settings[key] for key in keys} | {"shapes": shapes}

    def versions(self) -> list[Version]:
        """Oldest first, from the baseline that it was last compared with. If that is its last model, all."""
        judged = next((point for point in self._points if point.baseline_sha256), None)
        hashes = [point.sha256 for point in self._points]
        if judged is None or judged.baseline_sha256 == hashes[0]:
            return list(map(_version, reversed(self._points)))
        since = self._points[
            : hashes.index(judged.baseline_sha256) + 1 if judged.baseline_sha256 in hashes else None
        ]
        versions = list(map(_version, reversed(since)))
        (cell,) = (cell for cell in self._store.get(judged.night_id, Night).cells if cell.key == self.key)
        baseline = self._store.get(str(cell.baseline_id), Artifact)
        if baseline.sha256 == versions[0].sha256:
            return versions
        # No stored night ran it, or it was built again to fit the device.
        first = Version(
            artifact_id=baseline.id, label="the baseline", sha256=baseline.sha256, commit=baseline.commit
        )
        return [first, *(version for version in versions if version.sha256 != judged.baseline_sha256)]


def _version(point: Point) -> Version:
    label = f"the night of {words.utc(point.run_at)}"
    return Version(
        artifact_id=str(point.artifact_id), label=label, sha256=str(point.sha256), commit=point.commit
    )
