"""Replace the model in an output folder, whole or not at all.

The new files are first written to a hidden folder inside it, and their manifest last. Only then do they
move into place. If that is cut short, the next ``get`` finishes it.
"""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any, NamedTuple

from airflow_edge_provider.agent.blobs import file_hash
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, StoreError
from airflow_edge_provider.night.get.manifest import Manifest
from airflow_edge_provider.records import Artifact
from airflow_edge_provider.store.backend import Backend
from airflow_edge_provider.urls import redact

MANIFEST = "manifest.json"
_STAGING = ".edgebench-get"


class _Listing(NamedTuple):
    """What a manifest says, in keys that every release has written."""

    hashes: dict[str, str]  # by file name
    model: tuple[str, str]  # the project, and the model's name
    inputs: object
    in_a_night: bool  # under this name

    @classmethod
    def of(cls, manifest: dict[str, Any]) -> _Listing:
        cells = [cell for entry in manifest["devices"] for cell in entry["cells"]]
        return cls(
            hashes={part["name"]: part["sha256"] for part in manifest["files"]},
            model=(manifest["project"], manifest["model"]),
            inputs=manifest["input_specs"],
            in_a_night=any(cell.startswith(f"{manifest['model']}/") for cell in cells),
        )

    def is_version_of(self, other: _Listing) -> bool:
        """Outside a night a model is named for its file, and v2.onnx may well follow v1.onnx."""
        if self.model == other.model or self.hashes == other.hashes:
            return True
        return not (self.in_a_night or other.in_a_night) and self.inputs == other.inputs


def write_model(work: Workspace, artifact: Artifact, manifest: Manifest, folder: Backend) -> None:
    """Only the files of an earlier ``get`` of the same model are replaced."""
    document = redact(manifest.to_dict())  # the first release recorded URLs whole
    new = _Listing.of(document)
    if MANIFEST in new.hashes:
        raise InputError(f"{artifact.model} has a {MANIFEST} of its own", f"copy it from {artifact.uri}")
    _move_into_place(work, folder)
    earlier = _read_listing(folder, MANIFEST)
    if earlier and not new.is_version_of(earlier):
        project, model = earlier.model
        raise InputError(
            f"{folder.uri(MANIFEST)} is of another model: {model!r} of the project {project!r}",
            "give each model a folder of its own, or delete that one's files first",
        )
    changed = {}
    for name, sha256 in new.hashes.items():
        present = _hash(work, folder, name)
        if present not in (None, sha256, earlier and earlier.hashes.get(name)):
            raise _in_the_way(folder, name)
        if present != sha256:
            changed[name] = sha256
    home = work.path(artifact.files["model"]).parent
    folder.delete_folder(_STAGING)
    try:
        for name, sha256 in changed.items():
            folder.upload(f"{_STAGING}/{name}", home / name, sha256)
        folder.write(f"{_STAGING}/{MANIFEST}", f"{json.dumps(document, indent=2)}\n".encode())
    except BaseException:
        with suppress(StoreError):
            folder.delete_folder(_STAGING)
        raise
    _move_into_place(work, folder)


def _move_into_place(work: Workspace, folder: Backend) -> None:
    """Nothing happens unless the staged files are complete. It may be repeated at any point."""
    staged = _read_listing(folder, f"{_STAGING}/{MANIFEST}")
    if staged is None:
        return
    earlier = _read_listing(folder, MANIFEST)
    for name in staged.hashes:
        if folder.walk(f"{_STAGING}/{name}"):
            folder.move(f"{_STAGING}/{name}", name)
    for name, sha256 in earlier.hashes.items() if earlier else ():
        if name not in staged.hashes and _hash(work, folder, name) == sha256:
            folder.delete(name)
    folder.move(f"{_STAGING}/{MANIFEST}", MANIFEST)
    folder.delete_folder(_STAGING)


def _hash(work: Workspace, folder: Backend, name: str) -> str | None:
    with folder.reporting("read"):
        return file_hash(folder.localize(name, work.folder() / "file")) if folder.walk(name) else None


def _read_listing(folder: Backend, key: str) -> _Listing | None:
    content = folder.read(key)
    if content is None:
        return None
    with suppress(ValueError, KeyError, TypeError):
        listing = _Listing.of(json.loads(content))
        if not any(".." in name.split("/") for name in listing.hashes):
            return listing
    raise _in_the_way(folder, key)


def _in_the_way(folder: Backend, name: str) -> InputError:
    return InputError(
        f"{folder.uri(name)} exists, and get did not write it", "move it, or choose another output"
    )
