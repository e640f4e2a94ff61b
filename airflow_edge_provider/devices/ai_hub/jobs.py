"""One job of ours is several on AI Hub. Their names say all that another process needs to go on."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Literal, NamedTuple, TypedDict, cast

from airflow_edge_provider.agent.measure.rounds import PROCESSES
from airflow_edge_provider.agent.protocol import MeasureArgs
from airflow_edge_provider.devices.ai_hub.client import HubClient
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.jobs import Item, Job
from airflow_edge_provider.records import Value
from airflow_edge_provider.runtimes.litert.ai_hub import HubSubject

Kind = Literal["quantize", "compile", "profile", "inference"]
COMPILE_RUNNER = "ai_hub:compile"
_MAX_PROFILES = 60
_RUNS = 100  # in one job, which is AI Hub's own default
_CLOCK_SKEW_S = 3600
_NAME = (
    r"edgebench {job_id} (?P<number>\d+)/(?P<total>\d+) (?P<limit_s>\d+)s "
    r"(?P<kind>\w+) (?P<item>.+)#(?P<subject>\d+)"
)


class CompileArgs(TypedDict):
    model: str  # files are named by ``Blob.ref``
    calibration: str | None  # with it, the model is quantized first
    options: str
    quantize_options: str


class Request(NamedTuple):
    kind: Kind
    model: str | None  # None is the result of the request before
    data: str | None
    options: str
    subject: int = 0


class HubJob(Value):
    """A job in AI Hub's list, with the parts of its name."""

    id: str
    url: str
    state: str
    created_at: float
    number: int
    total: int  # of the jobs that belong with it
    limit_s: int
    kind: Kind
    item: str
    subject: int

    @property
    def is_over(self) -> bool:
        """AI Hub can neither stop a job nor keep a deadline, so past ours we only stop waiting."""
        return self.state in ("SUCCESS", "FAILED") or time.time() > self.created_at + self.limit_s


def requests_of(job: Job) -> dict[str, Request]:
    """By the name of the job that each becomes, in the order of submission."""
    requests = [(item.name, request) for item in job.items for request in _requests(item)]
    limit_s = job.lock_timeout_s + job.timeout_s
    return {
        f"edgebench {job.id} {number}/{len(requests)} {limit_s:.0f}s {one.kind} {item}#{one.subject}": one
        for number, (item, one) in enumerate(requests, 1)
    }


def _requests(item: Item) -> Iterator[Request]:
    if item.runner == COMPILE_RUNNER:
        build = cast(CompileArgs, item.args)
        if build["calibration"]:
            yield Request("quantize", build["model"], build["calibration"], build["quantize_options"])
        yield Request("compile", None if build["calibration"] else build["model"], None, build["options"])
    elif item.runner == "drivers.litert.driver:invoke":
        subject = cast(HubSubject, item.args)
        yield Request("inference", subject["model"], subject["inputs"], subject["ai_hub_options"])
    elif item.runner == "measure.run:run":
        yield from _profiles(cast(MeasureArgs, item.args))
    else:
        raise InputError(
            f"AI Hub cannot run {item.runner}", "it compiles, profiles and invokes TFLite models"
        )


def _profiles(args: MeasureArgs) -> Iterator[Request]:
    if args["duration_s"]:
        raise InputError("AI Hub cannot run a model for a set time", "leave duration_s out")
    processes = args["processes"] or PROCESSES
    if (count := processes * len(args["subjects"])) > _MAX_PROFILES:
        cause = f"on AI Hub each process is a job, so this would take {count}; the limit is {_MAX_PROFILES}"
        raise InputError(cause, "ask for fewer processes")
    iterations = max(args["runs"] or _RUNS, math.ceil(args["min_runs"] / processes))
    runs = f" --max_profiler_iterations {iterations}"
    for _ in range(processes):  # in turns, so that neither model meets only the warm handsets
        for index, subject in enumerate(cast(list[HubSubject], args["subjects"])):
            yield Request(
                "profile", subject["model"], subject["inputs"], subject["ai_hub_options"] + runs, index
            )


def find(client: HubClient, job_id: str) -> dict[str, HubJob]:
    """By name, in the order of submission. AI Hub has no search, so this reads back to the id's own time."""
    since = datetime.strptime(job_id.rpartition("-")[0], "job-%Y%m%d-%H%M%S%f").replace(tzinfo=UTC)
    pattern = re.compile(_NAME.format(job_id=re.escape(job_id)))
    found: dict[str, HubJob] = {}
    offset = 0
    while page := client.call("jobs", offset):
        for listed in page:
            if match := pattern.fullmatch(listed["name"]):
                found[listed["name"]] = HubJob.model_validate(listed | match.groupdict())
        if is_whole(found) or page[-1]["created_at"] < since.timestamp() - _CLOCK_SKEW_S:
            break
        offset += len(page)
    return dict(sorted(found.items(), key=lambda pair: pair[1].number))


def is_whole(found: dict[str, HubJob]) -> bool:
    """False where a start was cut short, or never came."""
    return any(job.total == len(found) for job in found.values())
