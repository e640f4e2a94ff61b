"""A device's outputs, kept from one night to the next, so that an unchanged check runs only a few batches.

If those give the kept outputs bit for bit, the kept ones stand for the rest. Only raw outputs are kept: they
are scored and compared anew every night.
"""

from __future__ import annotations

import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from airflow_edge_provider import __version__
from airflow_edge_provider.agent.blobs import CHUNK_NAME
from airflow_edge_provider.engine.step import Plan
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import StoreError
from airflow_edge_provider.jobs import Item, JobResult, Outcome
from airflow_edge_provider.records import Blob, Invocation, Reused, Value
from airflow_edge_provider.steps.measure.invoke import ITEM, InvokeNotes, InvokeStep, rejection_of
from airflow_edge_provider.steps.measure.subjects import Subject

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed
    from airflow_edge_provider.data.dataset import Dataset

log = logging.getLogger(__name__)

PROBE_BATCHES = 8
MIN_BATCHES = 4 * PROBE_BATCHES  # with fewer, there is little to save
MAX_AGE = timedelta(days=7)  # a fault that touches few samples may escape the probes, but not for longer
_ROLE = "device_outputs"


class Kept(Value):
    """The last run of all the data."""

    install: str
    file: Blob
    invocation_id: str
    computed_at: datetime
    reusable: bool  # it passed its check, and did not differ from the run before it
    contradicted: bool = False  # by a probe


class Probe(Value):
    """The few batches that a job runs in place of all."""

    kept: Kept
    batches: list[int]
    samples: int


class Keeping(Value):
    """The notes of a check whose outputs may be kept."""

    key: str
    probe: Probe | None = None


def plan(
    work: Workspace, step: InvokeStep, whole: Plan, scope: Sequence[str], *, reuse: bool
) -> tuple[Plan, Keeping | None]:
    """The check's plan ``whole``, or a probe in its place. With ``None``, nothing is kept or reused.

    Outputs are shared only within one ``scope``.
    """
    noted = InvokeNotes.model_validate(whole.notes)
    subject = Subject.from_note(work, noted.subject)
    if noted.total < MIN_BATCHES or not _is_repeatable(subject):
        return whole, None
    data = step.dataset(work, subject.artifact)
    if data.sha256 != noted.data or len(data.batches(noted.size)) < MIN_BATCHES:
        return whole, None
    # The item names the model and every input by its content, and holds all of the runtime's settings.
    (item,) = whole.items
    key = cache_key(_ROLE, __version__, item.to_dict(), scope, subject.device.to_dict())
    kept = _recall(work, key) if reuse else None
    probing = _plan_probe(work, whole, subject, data, noted.size, kept) if kept else None
    chosen, probe = probing or (whole, None)
    (item,) = chosen.items
    item = Item(
        name=ITEM, runner="measure.run:invoke_noting_install", args={**item.args, "runner": item.runner}
    )
    return chosen.model_copy(update={"items": [item]}), Keeping(key=key, probe=probe)


def _is_repeatable(subject: Subject) -> bool:
    """An accelerator's driver and a library of custom operators can change in ways that no key shows."""
    unknown_code = subject.setup.args.get("accelerated") or subject.libraries
    is_random = subject.artifact.details.get("random_operators")
    return subject.runtime.takes_chunks(subject.device) and not (unknown_code or is_random)


def _recall(work: Workspace, key: str) -> Kept | None:
    try:
        return Kept.model_validate(work.recall(key))
    except ValueError:  # there is none, or it is damaged
        return None


def _plan_probe(
    work: Workspace, whole: Plan, subject: Subject, data: Dataset, size: int, kept: Kept
) -> tuple[Plan, Probe] | None:
    from airflow_edge_provider.steps.measure.chunked import in_chunks

    is_recent = timedelta(0) <= datetime.now(UTC) - kept.computed_at < MAX_AGE
    if not (kept.reusable and is_recent and work.has(kept.file)):
        return None
    batches = data.batch_samples(size)
    numbers = sorted(random.SystemRandom().sample(range(len(batches)), PROBE_BATCHES))
    few = data.subset(sample for number in numbers for sample in batches[number])
    if list(map(len, few.batch_samples(size))) != [len(batches[number]) for number in numbers]:
        return None  # a short batch would be filled from the next
    index, chunks = in_chunks(work, subject, few, size)
    args = {"index": index.ref, "batches": len(numbers), "reduction": None, "reduce_from_bytes": None}
    item = Item(name=ITEM, runner="chunked:invoke", args={**subject.arguments(), **args})
    files = [blob for blob in whole.files if blob.parts[0].name != CHUNK_NAME]
    probing = whole.model_copy(update={"items": [item], "files": [*files, index, *chunks]})
    return probing, Probe(kept=kept, batches=numbers, samples=len(few))


def needs_whole_run(work: Workspace, keeping: Keeping, result: JobResult) -> bool:
    """Whether a probe ran, and did not confirm the kept outputs. One that failed is a failed check."""
    if not (probe := keeping.probe):
        return False
    kept, outcome = probe.kept, result.outcomes[ITEM]
    if outcome.problem:
        work.remember(keeping.key, kept.to_dict() | {"reusable": False})
        return False
    if outcome.value["install"] != kept.install:
        log.info("the runtime was installed anew, so all samples are run")
        return True
    if _confirms(work, probe, outcome):
        return False
    log.warning("the device does not repeat the outputs of %s, so all samples are run", kept.invocation_id)
    work.remember(keeping.key, kept.to_dict() | {"reusable": False, "contradicted": True})
    return True


def _confirms(work: Workspace, probe: Probe, outcome: Outcome) -> bool:
    from airflow_edge_provider.agent.batches import Batches

    try:
        kept = Batches(work.path(probe.kept.file))
    except StoreError:
        return False
    tonight = (feed for name in outcome.value["parts"] for feed in Batches(outcome.folder / name))
    return list(map(_bits, tonight)) == [_bits(kept[number]) for number in probe.batches]


def _bits(feed: Feed) -> list[object]:
    return [(name, array.dtype.str, array.shape, array.tobytes()) for name, array in feed.items()]


def completed(work: Workspace, keeping: Keeping | None, result: JobResult) -> JobResult:
    """The result as if all batches had run. Only after ``needs_whole_run`` said no."""
    if not (keeping and keeping.probe):
        return result
    result.require(ITEM)
    path = work.path(keeping.probe.kept.file)
    return replace(result, outcomes={**result.outcomes, ITEM: Outcome(path.parent, {"parts": [path.name]})})


def recorded(
    work: Workspace, keeping: Keeping | None, invocation: Invocation, result: JobResult
) -> Invocation:
    """The check's record, saying what it reused; or else with the outputs that later nights may reuse."""
    from airflow_edge_provider.agent.batches import Batches, write_batches

    if not keeping:
        return invocation
    if probe := keeping.probe:
        origin = probe.kept.model_dump(include={"invocation_id", "computed_at"})
        return invocation.model_copy(update={"reused": Reused(**origin, samples_run=probe.samples)})
    outcome = result.require(ITEM)
    install = outcome.value["install"]
    if outcome.value.get("reduced") or outcome.value.get("warnings"):
        work.remember(keeping.key, {})
        return invocation
    path = work.folder() / f"{_ROLE}.npz"
    parts = outcome.value.get("parts", ["outputs.npz"])
    write_batches(path, (feed for name in parts for feed in Batches(outcome.folder / name)))
    file, before = work.add_file(path, path.name), _recall(work, keeping.key)
    differs = before and before.install == install and (before.contradicted or before.file != file)
    kept = Kept(
        install=install,
        file=file,
        invocation_id=invocation.id,
        computed_at=invocation.created_at,
        reusable=not (differs or rejection_of(invocation)),
    )
    work.remember(keeping.key, kept.to_dict())
    return work.keep(invocation.model_copy(update={"files": invocation.files | {_ROLE: file}}))
