"""A model that is timed alone needs no new layer pass while its latency stays what it was at the last one."""

from __future__ import annotations

from contextlib import suppress

from airflow_edge_provider import __version__
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.jobs import JobResult
from airflow_edge_provider.records import Profile, Value
from airflow_edge_provider.steps.measure.subjects import Subject
from airflow_edge_provider.steps.measure.timed import ITEM
from airflow_edge_provider.timing import drift


class LayerPass(Value):
    profile_id: str
    median_ms: float

    @property
    def usual_ms(self) -> tuple[float, float]:
        margin_ms = max(self.median_ms * drift.MIN_BAND, drift.MIN_MOVE_MS)
        return self.median_ms - margin_ms, self.median_ms + margin_ms


class LayerNotes(Value):
    key: str
    last: LayerPass | None = None


def look_up(work: Workspace, subject: Subject, device_name: str) -> LayerNotes | None:
    """``None`` on an accelerator, where only the layers show what it took of the model."""
    if subject.setup.args.get("accelerated"):
        return None
    key = cache_key("layer pass", __version__, subject.arguments(), device_name, subject.device.to_dict())
    with suppress(ValueError):  # there is none, or it is damaged
        return LayerNotes(key=key, last=work.recall(key))
    return LayerNotes(key=key)


def recorded(work: Workspace, notes: LayerNotes | None, profile: Profile, result: JobResult) -> Profile:
    """The profile, naming the one that has its layers if it has none. Its own are noted for later nights."""
    if notes and notes.last and result.require(ITEM).value["subjects"][-1].get("layers_skipped"):
        return work.keep(profile.model_copy(update={"layers_profile_id": notes.last.profile_id}))
    if notes and profile.slowest_layers:
        work.remember(
            notes.key, LayerPass(profile_id=profile.id, median_ms=profile.latency_ms.median).to_dict()
        )
    return profile
