"""Checking a language model on text: ``invoke`` on a device, and the reference on the worker."""

from __future__ import annotations

import json
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from airflow_edge_provider.agent.drivers.genai.driver import SCORES
from airflow_edge_provider.agent.drivers.genai.model import ModelArgs
from airflow_edge_provider.agent.drivers.genai.scoring import Scores
from airflow_edge_provider.agent.task import Worker
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.step import DeviceView, Plan
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import StoreError, agent_errors, require
from airflow_edge_provider.jobs import Item, JobResult
from airflow_edge_provider.records import Accuracy, Artifact, Blob, Code, Invocation, is_quantized, message
from airflow_edge_provider.records.damage import Damage, as_files
from airflow_edge_provider.runtimes.genai.gate import UNCHANGED, answers, judge, limits_for
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.genai.texts import PARTLY_READ, validation_texts
from airflow_edge_provider.steps.measure.invoke import InvokeNotes
from airflow_edge_provider.steps.measure.subjects import Subject

if TYPE_CHECKING:
    from airflow_edge_provider.steps.measure.invoke import InvokeStep

log = logging.getLogger(__name__)

_ITEM = "invoke"


def runtime_versions() -> list[str]:
    return [require(module, "genai").__version__ for module in ("onnxruntime_genai", "onnxruntime")]


def scores_on_worker(work: Workspace, artifact: Artifact, texts: Blob) -> Scores:
    """In a process of its own, which takes the model's memory with it."""
    key = cache_key("genai scores", 2, artifact.sha256, texts.sha256, runtime_versions())
    if known := work.recall(key):
        return known
    log.info("scoring the text with %s (%s) on the worker", artifact.model, artifact.precision)
    args = ModelArgs(
        model=str(work.path(artifact.files["model"])),
        inputs=str(work.path(texts)),
        threads=None,
        context_length=artifact.details["context_length"],
    )
    path = work.folder() / SCORES
    with worker_lock(), agent_errors(), Worker(path.parent) as worker:
        worker.call("drivers.genai.driver:write_scores", args, str(path))
    scores = json.loads(path.read_bytes())
    work.remember(key, scores)
    return scores


def answers_file(work: Workspace, damage: Damage) -> dict[str, Blob]:
    return {role: work.add_text(text, f"{role}.json") for role, text in as_files(damage).items()}


def plan(step: InvokeStep, work: Workspace, device: DeviceView, artifact: Artifact, python: object) -> Plan:
    reference = None
    if step.reference:
        reference = resolve(work, step.reference, [artifact.format], for_comparison=True)
        runtime_versions()  # a worker that cannot run the reference is refused before the device works
    # A night leaves out the passages that calibrated the model.
    texts = validation_texts(work, step.inputs, step.text_column, getattr(step, "held_out", ()))
    data = {"inputs": texts.file, "data_warnings": [] if texts.whole else [PARTLY_READ]}
    subject = Subject.prepare(work, artifact, step, device, None).model_copy(update=data).in_python(python)
    return Plan(
        items=[Item(name=_ITEM, runner="drivers.genai.driver:invoke", args=dict(subject.arguments()))],
        files=subject.files,
        notes=InvokeNotes(
            subject=subject.note(),
            reference=reference.id if reference else None,
            size=1,
            data=texts.file.sha256,
            total=texts.characters,
        ),
    )


def compare(baseline: JobResult, candidate: JobResult, verified: bool) -> tuple[Accuracy, Damage]:
    """Two runs on the device against each other, by the limits for a model that should be the same."""
    before, after = (_read_scores(result) for result in (baseline, candidate))
    return judge(after, before, UNCHANGED, None, verified), answers(after, before)


def changed_answers(work: Workspace, baseline: Invocation, model: Invocation) -> Damage | None:
    """``None`` where the store no longer has the baseline's answers, or they are to other prompts."""
    with suppress(StoreError):
        before, after = (
            json.loads(work.path(run.files["outputs"]).read_bytes()) for run in (baseline, model)
        )
        found = answers(after, before)
        return found if found.samples else None
    return None


def _read_scores(result: JobResult) -> Scores:
    return json.loads((result.require(_ITEM).folder / SCORES).read_bytes())


def record(step: InvokeStep, work: Workspace, notes: InvokeNotes, result: JobResult) -> Invocation:
    subject = Subject.from_note(work, notes.subject)
    artifact, texts, path = subject.artifact, subject.inputs, result.require(_ITEM).folder / SCORES
    assert texts
    fields = subject.record_fields(
        [] if step.inputs else [message(Code.UNVERIFIED, "unverified: it read only our sample text")]
    )
    reference = work.get(notes.reference, Artifact) if notes.reference else None
    if reference:
        fields["parents"].append(reference.id)
        if is_quantized(reference.precision):
            fields["warnings"].append(
                f"its reference is {reference.precision} too, so what it lost against FP32 is not measured"
            )
    min_agreement = step.min_agreement if "min_agreement" in step.model_fields_set else None
    scores = _read_scores(result)
    if scores["start"]:
        fields["settings"]["scoring"] = "bos"
    expected = scores_on_worker(work, reference, texts) if reference else None
    accuracy = judge(
        scores,
        expected,
        limits_for(artifact.precision, min_agreement, step.max_perplexity_rise),
        artifact.details["vocab_size"],
        verified=bool(step.inputs),
    )
    files = {
        "outputs": work.add_file(path, path.name),
        "inputs": texts,
        "log": work.add_file(result.log, "job.log"),
    }
    return work.add(
        Invocation,
        **fields,
        accuracy=accuracy,
        uri=work.uri(files["outputs"]),
        output_specs=[],
        files=files | (answers_file(work, answers(scores, expected)) if expected else {}),
    )
