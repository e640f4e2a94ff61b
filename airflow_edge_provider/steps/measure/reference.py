"""A reference model's outputs, computed on the worker and kept in the store.

They are known by the model and the very arrays that it is fed, so variants, devices and nights share them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from airflow_edge_provider.data.axes import hints_for
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.records import Artifact, Blob
from airflow_edge_provider.runtimes.onnxruntime.session import run_batches, worker_version

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed, Outputs
    from airflow_edge_provider.data.dataset import Dataset


class Reference:
    def __init__(
        self, work: Workspace, model: Artifact, data: Dataset, size: int, libraries: Sequence[Blob]
    ) -> None:
        self._work, self._model, self._data, self._size, self._libraries = work, model, data, size, libraries

    def first_batch(self) -> Outputs:
        """Without running the others."""
        if self._stored:
            return next(self.outputs())
        with worker_lock():
            return next(self._data.trim(self._run(), self._size))

    def outputs(self) -> Iterator[Outputs]:
        from airflow_edge_provider.agent.batches import Batches

        return self._data.trim(Batches(self._work.path(self.file())), self._size)

    def file(self) -> Blob:
        """A record must name it, or it does not reach the store."""
        return self._stored or self._work.once(self._key, self._compute)

    @cached_property
    def _stored(self) -> Blob | None:
        entry = self._work.recall(self._key) or {}
        blob = Blob.model_validate(entry["file"]) if "file" in entry else None
        return blob if blob and self._work.has(blob) else None

    @cached_property
    def _key(self) -> str:
        digest = hashlib.sha256()
        for number, feed in enumerate(self._feeds()):
            for name, array in feed.items():
                digest.update(repr((number, name, array.dtype.str, array.shape)).encode())
                digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
        libraries = [blob.sha256 for blob in self._libraries]
        version = worker_version("onnxruntime")
        return cache_key("reference", self._model.sha256, digest.hexdigest(), libraries, version)

    def _compute(self) -> Blob:
        from airflow_edge_provider.agent.batches import write_batches

        path = self._work.folder() / "reference.npz"
        with worker_lock():
            write_batches(path, self._run())
        blob = self._work.add_file(path, path.name)
        self._work.remember(self._key, {"file": blob.to_dict()})
        return blob

    def _run(self) -> Iterator[Feed]:
        libraries = [self._work.path(blob) for blob in self._libraries]
        return run_batches(self._work.path(self._model.files["model"]), self._feeds(), libraries)

    def _feeds(self) -> Iterator[Feed]:
        """The same values in the reference's own types, such as float32 for float16."""
        from airflow_edge_provider.data.layout import cast

        specs = [*self._model.input_specs, *hints_for(self._model, override_defaults=True).optional]
        for feed in self._data.batches(self._size):
            yield {
                spec.name: cast(feed[spec.name], spec, self._data.name) for spec in specs if spec.name in feed
            }
