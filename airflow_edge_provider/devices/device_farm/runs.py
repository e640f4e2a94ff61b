"""A job's run and uploads. They are found by name, so any process with the job's id can go on."""

from __future__ import annotations

import logging
import re
import secrets
import time
from datetime import UTC, datetime
from typing import NotRequired, TypedDict

from airflow_edge_provider.devices.device_farm import api
from airflow_edge_provider.devices.device_farm.package import job_minutes
from airflow_edge_provider.devices.device_farm.phone import REGION, Phone
from airflow_edge_provider.errors import JobError
from airflow_edge_provider.jobs import Job

log = logging.getLogger(__name__)

QUEUED = ("PENDING", "PENDING_CONCURRENCY", "PENDING_DEVICE", "PROCESSING", "SCHEDULING")
_LOOKS = 6  # for a run whose scheduling got no answer; about half a minute


class Run(TypedDict):
    """The keys of Device Farm's run that we read."""

    arn: str
    name: str
    status: str
    created: datetime
    result: NotRequired[str]
    resultCode: NotRequired[str]
    message: NotRequired[str]
    deviceMinutes: NotRequired[dict[str, float]]


def new_stem(job: Job) -> str:
    """What one run and its uploads are named after. A job that was cancelled may start again."""
    return f"{job.id}.{secrets.token_hex(2)}"


def run_name(job: Job, stem: str) -> str:
    """Device Farm has no deadline for waiting, and its runs carry no other data of ours."""
    end = f", end within {job.expires_s:.0f} s" if job.expires_s else ""
    return f"edgebench {stem} (start within {job.lock_timeout_s:.0f} s{end})"


def overdue(run: Run, waiting: bool) -> str | None:
    """Which of the deadlines in its name the run has missed: ``start`` or ``end``."""
    age_s = (datetime.now(UTC) - run["created"]).total_seconds()
    for what, limit_s in re.findall(r"(start|end) within (\d+) s", run["name"]):
        if age_s > int(limit_s) and (what == "end" or waiting):
            return what
    return None


def console_url(run: Run) -> str:
    project, _, name = run["arn"].rpartition(":run:")[2].partition("/")
    return f"https://{REGION}.console.aws.amazon.com/devicefarm/home?region={REGION}#/mobile/projects/{project}/runs/{name}"


class Runs:
    def __init__(self, farm: api.DeviceFarm, phone: Phone) -> None:
        self.farm = farm
        self._project_arn = phone.project_arn
        self._billing_method = phone.billing_method.upper()
        self._arns: dict[str, str] = {}

    def find(self, job_id: str) -> Run | None:
        """The job's run, unless it was discarded."""
        if job_id in self._arns:
            run = self.farm.call("get_run", arn=self._arns[job_id])["run"]
            if not self._discarded(run):
                return run
            del self._arns[job_id]
        for run in self.farm.each("list_runs", "runs", arn=self._project_arn):
            if run.get("name", "").startswith(f"edgebench {job_id}.") and not self._discarded(run):
                self._arns[job_id] = run["arn"]
                return run
        return None

    def status(self, run: Run) -> str:
        """The run's status; or its job's while that waits for a handset, which a run need not show."""
        if run["status"] not in ("PREPARING", "RUNNING"):
            return run["status"]
        job = next(self.farm.each("list_jobs", "jobs", arn=run["arn"]), {"status": "PENDING"})
        return job["status"] if job.get("status") in QUEUED else run["status"]

    def _discarded(self, run: Run) -> bool:
        """A run stays in the console for good. Stopped and without its uploads, it is given up."""
        stopped = run["status"] == "STOPPING" or run.get("result") == "STOPPED"
        return stopped and not self.uploads(run["name"].split()[1])

    def schedule(self, job: Job, stem: str, device_arn: str, app: str, package: str, spec: str) -> Run:
        try:
            run = self.farm.call(
                "schedule_run",
                projectArn=self._project_arn,
                name=run_name(job, stem),
                appArn=app,
                test={"type": "APPIUM_PYTHON", "testPackageArn": package, "testSpecArn": spec},
                deviceSelectionConfiguration={
                    "filters": [{"attribute": "ARN", "operator": "IN", "values": [device_arn]}],
                    "maxDevices": 1,
                },
                configuration={"billingMethod": self._billing_method},
                executionConfiguration={"jobTimeoutMinutes": job_minutes(job), "videoCapture": False},
            )["run"]
        except api.NoAnswerError as error:
            # The call has no idempotency token, and a run may be listed late. So it is never sent twice.
            log.warning("%s; looking whether the run exists", error.cause)
            for look in range(_LOOKS):
                time.sleep(2 * look * api.PAUSE_S)
                if found := self.find(job.id):
                    return found
            raise api.NoAnswerError(
                f"{error.cause}; no run has appeared since",
                "run it again; the request was not repeated, because each copy could be billed",
            ) from error
        self._arns[job.id] = run["arn"]
        return run

    def stop(self, run: Run) -> None:
        if run["status"] in ("COMPLETED", "STOPPING"):
            return
        log.info("stopping the run %s", console_url(run))
        try:
            self.farm.call("stop_run", arn=run["arn"])
        except JobError:
            if self.farm.call("get_run", arn=run["arn"])["run"]["status"] not in ("COMPLETED", "STOPPING"):
                raise

    def uploads(self, stem: str) -> list[str]:
        """The uploads of one run; or, given a job's id, of all its runs."""
        listed = self.farm.each("list_uploads", "uploads", arn=self._project_arn)
        return [upload["arn"] for upload in listed if upload.get("name", "").startswith(f"{stem}.")]

    def delete_uploads(self, job_id: str) -> None:
        for arn in self.uploads(job_id):
            try:
                self.farm.call("delete_upload", arn=arn)
            except JobError:  # unless another process was first
                if arn in self.uploads(job_id):
                    raise
