"""What a step wants of a data set, and what images and text share: sampling, classes and preparing once."""

from __future__ import annotations

import hashlib
import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.data.axes import Hints
from airflow_edge_provider.data.casting import cast
from airflow_edge_provider.data.classes import class_counts, read_classes
from airflow_edge_provider.data.functions import is_function, load_function
from airflow_edge_provider.data.options import NO_LABELS, DataOptions, Use
from airflow_edge_provider.data.prepared import INDEX, Prepared, read_prepared, write_prepared
from airflow_edge_provider.data.samples import Geometry
from airflow_edge_provider.data.sources import Group, check_count, plain_array
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.records import Blob, Shapes, TensorSpec
from airflow_edge_provider.urls import without_secrets

log = logging.getLogger(__name__)

CALIBRATION_SAMPLES = 512
_PREPARED_VERSION = 1  # raise it when the same files and options would give other arrays


@dataclass(frozen=True)
class Request:
    work: Workspace
    source: str
    inputs: Sequence[TensorSpec]
    shapes: Shapes
    hints: Hints
    options: DataOptions
    use: Use

    @property
    def name(self) -> str:
        return without_secrets(self.source)

    @property
    def specs(self) -> list[TensorSpec]:
        """The inputs that must be fed."""
        optional = {spec.name for spec in self.hints.optional}
        return [spec for spec in self.inputs if spec.name not in optional] or list(self.inputs)

    @property
    def is_judged(self) -> bool:
        """Whether accuracy is judged on this data, so that the names of the classes are wanted."""
        instead = self.use == "calibration" and not getattr(self.options, "validation", None)
        return self.use == "validation" or instead

    @property
    def is_checked(self) -> bool:
        """Whether its labels are wanted too."""
        return self.is_judged and self.options.labels != NO_LABELS

    @property
    def key(self) -> str:
        """Equal for two requests of one step that would get the same samples."""
        wishes = self.use, self.is_judged, self.class_counts, bool(getattr(self.options, "metric", None))
        return repr((self.source, self.specs, self.shapes, self.hints, self.options.data_options(), wishes))

    @cached_property
    def classes(self) -> list[str] | None:
        given = self.options.classes
        if isinstance(given, str):
            return read_classes(self.work.localize(given), without_secrets(given))
        return given or None

    @cached_property
    def class_counts(self) -> set[int | None]:
        """Empty for a model that is no classifier."""
        classifies = getattr(self.options, "model_task", None) in (None, "classification")
        return class_counts(self.hints.outputs) if classifies else set()

    def without_labels(self, error: InputError) -> list[str]:
        """Labels that cannot be read refuse validation data. Other data serves without them."""
        if self.use == "validation":
            raise InputError(error.cause, f"{error.remedy}; or set labels to {NO_LABELS}") from None
        return [f"the labels were not used: {error.cause}; {error.remedy}"]

    def sample(self, keys: Sequence[str], classes: Sequence[str], few: int | None = None) -> list[int]:
        """The samples to use: all to validate, or else the same number of each class.

        Each is ranked by the hash of its key, so that one more file changes little.
        """
        most = CALIBRATION_SAMPLES if self.use == "calibration" else few if self.use == "inputs" else None
        if most is None or len(keys) <= most:
            check_count(len(keys), self.name)
            return list(range(len(keys)))
        seen, turns = Counter[str](), list[tuple[int, int, int]]()
        for index in sorted(
            range(len(keys)), key=lambda at: hashlib.sha256(ascii(keys[at]).encode()).digest()
        ):
            turns.append((seen[classes[index]], len(turns), index))
            seen[classes[index]] += 1
        log.info("Using %d of the %d samples of %s", most, len(keys), self.name)
        return sorted(index for _, _, index in sorted(turns)[:most])

    def prepared(
        self, samples: Iterable[Prepared], count: int, key: Sequence[object] | None
    ) -> tuple[list[Group], list[Geometry | None], str]:
        """The samples on disk, and their hash. Tasks share them through the store, under ``key``."""
        work = self.work

        def write() -> Blob:
            folder = work.folder()
            log.info("Preprocessing %d samples of %s", count, self.name)
            write_prepared(folder, samples, count, self.name)
            return work.add_file(folder / INDEX, INDEX, [path.name for path in folder.glob("*.bin")])

        def recall(name: str) -> Blob | None:
            blob = Blob.model_validate(saved) if (saved := work.store.recall(name)) else None
            return blob if blob and work.has(blob) else None

        def shared(name: str) -> Blob:
            if blob := recall(name):
                return blob
            with worker_lock():  # cells start together, and only the first should do the work
                blob = recall(name) or write()
                work.store.files.put(
                    blob, [work.part_path([blob], f"{blob.sha256}/{p.name}") for p in blob.parts]
                )
                work.store.remember(name, blob.to_dict())
                return blob

        if key is None:
            blob = write()
        else:
            name = cache_key("prepared", _PREPARED_VERSION, *key)
            # A command writes to the store only once its input is known to be good.
            blob = work.once(name, partial(shared, name) if work.labels.run_id else write)
        return *read_prepared(work.path(blob), self.name), blob.sha256

    @cached_property
    def function(self) -> Callable[[Any], Any] | None:
        given = self.options.preprocess
        return load_function(given) if isinstance(given, str) and is_function(given) else None

    def function_key(self) -> list[object]:
        """No key covers all that code depends on, so its results are shared only within one run."""
        labels, code = self.work.labels, None
        with suppress(TypeError, OSError):
            code = self.work.hash(
                Path(inspect.getfile(inspect.getmodule(self.function) or type(self.function)))
            )
        inputs = [(spec.name, spec.dtype, len(spec.shape or ())) for spec in self.specs]
        return [self.options.preprocess, code, labels.dag_id, labels.run_id, inputs]

    def call(self, value: object, name: str) -> Feed:
        """The user's function on one image or sentence."""
        assert self.function
        where = f"what {self.options.preprocess} gives for {name}"
        try:
            result = self.function(value)
            named = result if isinstance(result, Mapping) else {self.specs[0].name: result}
            arrays = {str(key): plain_array(array, where) for key, array in named.items()}
        except EdgebenchError:
            raise
        except Exception as error:
            cause = f"{self.options.preprocess} raised {type(error).__name__} on {name}: {error}"
            raise InputError(cause, "correct the function") from error
        feed = {}
        for spec in self.specs:
            alias = self.hints.aliases.get(spec.name, spec.name)
            if (array := arrays.get(spec.name, arrays.get(alias))) is None:
                raise InputError(
                    f"input {spec.name!r} is missing from {where} (found: {', '.join(arrays)})",
                    "return a dict of arrays, keyed by input name",
                )
            has_batch = array.ndim == len(spec.shape or ()) and array.shape[:1] == (1,)
            feed[spec.name] = cast(array[0] if has_batch else array, spec, where)
        return feed
