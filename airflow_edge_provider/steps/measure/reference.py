"""A reference model's outputs, computed on the worker and kept in the store.

They are known by the model and the very arrays that it is fed, so variants, devices and nights share them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING

from airflow_edge_provider.data.axes import hints_for
from airflow_edge_provider.data.pairing import pair_tensors
from airflow_edge_provider.data.quantized import real_specs
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import agent_errors
from airflow_edge_provider.records import Artifact, Blob
from airflow_edge_provider.records.details import Partner
from airflow_edge_provider.runtimes.base import runtime_of
from airflow_edge_provider.runtimes.onnxruntime.session import worker_version

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed, Outputs
    from airflow_edge_provider.agent.reduce import Reduction
    from airflow_edge_provider.data.dataset import Dataset

_PART_BATCHES = 2048  # an open file's list of members is held in memory


class Reference:
    def __init__(
        self,
        work: Workspace,
        model: Artifact,
        data: Dataset,
        size: int,
        libraries: Sequence[Blob],
        reduction: Reduction | None = None,
    ) -> None:
        self._work, self._model, self._data, self._size, self._libraries = work, model, data, size, libraries
        self._reduction = reduction

    def described(self) -> Dataset:
        """The data, with what the reference says of its outputs: converters drop names and metadata."""
        own, theirs = self._data.hints, hints_for(self._model)
        said = ("stated_task", "stated_head", "keypoint_shape")
        hints = replace(
            own,
            **{key: getattr(own, key) or getattr(theirs, key) for key in said},
            source_names={name: partner["name"] for name, partner in self._output_pairs.items()},
        )
        return self._data.changed(
            _hints=hints, classes=self._data.classes or list(theirs.class_names) or None
        )

    def first_batch(self) -> Outputs:
        """Without running the others."""
        if self._stored:
            return next(self.outputs())
        with worker_lock():
            return next(self.run())

    def run(self) -> Iterator[Outputs]:
        """Anew, for as many batches as are taken. The caller holds the worker's lock."""
        return self._data.trim(self._run(), self._size)

    def outputs(self) -> Iterator[Outputs]:
        from airflow_edge_provider.agent.batches import Batches

        blob = self.file()
        parts = (Batches(self._work.path(blob).with_name(part.name)) for part in blob.parts)
        return self._data.trim(chain.from_iterable(parts), self._size)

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
        inputs = self._data.hash_batches(self._size)
        libraries = [blob.sha256 for blob in self._libraries]
        version = worker_version(runtime_of(self._model).package)
        pairs = self._input_pairs, self._output_pairs
        return cache_key("reference", self._model.sha256, inputs, libraries, version, pairs, self._reduction)

    def _compute(self) -> Blob:
        from airflow_edge_provider.agent.batches import write_batches
        from airflow_edge_provider.agent.reduce import reduced

        folder, batches = self._work.folder(), len(self._data.batches(self._size))
        names = [
            "reference.npz",
            *(f"from-{at:09}.npz" for at in range(_PART_BATCHES, batches, _PART_BATCHES)),
        ]
        outputs, reduction = self._run(), self._reduction
        if reduction:
            outputs = (reduced(run, reduction, number) for number, run in enumerate(outputs))
        with worker_lock(), agent_errors():
            for name in names:
                part = islice(outputs, _PART_BATCHES)
                write_batches(folder / name, part, [reduction["output"]] if reduction else [])
        blob = self._work.add_file(folder / names[0], names[0], names[1:])
        self._work.remember(self._key, {"file": blob.to_dict()})
        return blob

    @cached_property
    def _input_pairs(self) -> dict[str, Partner]:
        return pair_tensors(self._model.input_specs, self._data.inputs)

    @cached_property
    def _output_pairs(self) -> dict[str, Partner]:
        return pair_tensors(self._data.outputs, self._model.output_specs)

    def _run(self) -> Iterator[Feed]:
        """In the names and the layout of the model that it is the reference for."""
        model, libraries = self._model, [self._work.path(blob) for blob in self._libraries]
        path = self._work.path(model.files["model"])
        for outputs in runtime_of(model).run_on_worker(model, path, self._feeds(), libraries):
            yield _as_paired(outputs, self._output_pairs)

    def _feeds(self) -> Iterator[Feed]:
        """The same values in the reference's own names, layout and types, such as float32 for float16."""
        from airflow_edge_provider.data.layout import cast

        model = self._model
        specs = [
            *real_specs(model.input_specs, model.details),
            *hints_for(model, override_defaults=True).optional,
        ]
        for batch in self._data.batches(self._size):
            feed = _as_paired(batch, self._input_pairs)
            yield {
                spec.name: cast(feed[spec.name], spec, self._data.name) for spec in specs if spec.name in feed
            }


def _as_paired(feed: Feed, pairs: Mapping[str, Partner]) -> Feed:
    """The partners' arrays, in the names and the layout of the tensors that they are paired with."""
    own = {partner["name"]: (name, partner["order"]) for name, partner in pairs.items()}
    paired = {}
    for key, array in feed.items():
        name, order = own.get(key, (key, []))
        paired[name] = array.transpose(order).copy() if order else array
    return paired
