"""The qai-hub client as a server. It runs as a script in the client's environment, without our package.

Its argument is the path of ``agent/interpreter.py``. The token arrives through the pipe.
"""

from __future__ import annotations

import os
import re
import runpy
import sys
import tempfile
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from unittest import mock

import qai_hub
from qai_hub import public_rest_api

_PAGE = 100


class Bridge:
    client: Any = None

    def connect(self, token: str | None, url: str | None) -> None:
        urls = {"api_url": url, "web_url": url} if url else {}
        client = qai_hub.Client(qai_hub.ClientConfig(token, **urls) if token else None)
        client.set_verbose(False)  # this also reads the configuration file
        self.client = client

    def devices(self) -> list[dict[str, Any]]:
        found = self.client.get_devices(attributes="framework:tflite")
        return [{"name": one.name, "os_version": one.os, "attributes": one.attributes} for one in found]

    def default_tools(self) -> list[str]:
        tools = self.client.get_frameworks()
        return sorted(f"{tool.name} {tool.full_version}" for tool in tools if "default" in tool.api_tags)

    def jobs(self, offset: int) -> list[dict[str, Any]]:
        """A page of the account's jobs, newest first."""
        page = self.client.get_job_summaries(offset, _PAGE, project=self.client.config.default_project)
        return [
            {"id": job.job_id, "name": job.name, "url": job.url, "state": job.status.code}
            | {"created_at": job.date.timestamp()}
            for job in page
        ]

    def upload_model(self, path: str, name: str) -> str:
        with tempfile.TemporaryDirectory() as folder:  # the client tells a model's format by its suffix
            os.symlink(path, link := os.path.join(folder, name))
            return self.client.upload_model(link).model_id

    def upload_data(self, arrays: dict[str, list[Any]]) -> str:
        return self.client.upload_dataset(arrays).dataset_id

    def result_model(self, job_id: str) -> str:
        """A job's model has its id before it is made, so the next job can queue behind it."""
        model = self.client.get_job(job_id).get_target_model()
        if model is None:
            raise RuntimeError(f"the job {job_id} gave no model")
        return model.model_id

    def submit(
        self, name: str, kind: str, device: list[str], model_id: str, data_id: str | None, options: str
    ) -> str:
        client, hosted = self.client, qai_hub.Device(*device)
        model, data = client.get_model(model_id), data_id and client.get_dataset(data_id)
        given = {"name": name, "options": options}
        # The client would send the request again after an HTTP 500, and each copy is a job.
        with mock.patch.object(public_rest_api, "retry_call_with_backoff", lambda send: send()):
            if kind == "quantize":
                return client.submit_quantize_job(model, data, **given).job_id
            if kind == "compile":
                return client.submit_compile_job(model, hosted, retry=False, **given).job_id
            # Only a profile tells where the layers ran, so a job that is run for its outputs has one too.
            return client.submit_inference_job(model, hosted, data, retry=False, profile=True, **given).job_id

    # The downloads wait without end for a job that has not finished.
    def download_profile(self, job_id: str) -> dict[str, Any]:
        return self.client.get_job(job_id).download_profile()

    def download_outputs(self, job_id: str) -> dict[str, list[Any]] | None:
        return self.client.get_job(job_id).download_output_data()

    def download_model(self, job_id: str, folder: str) -> str | None:
        return self.client.get_job(job_id).download_target_model(folder)

    def failure(self, job_id: str, log_folder: str) -> str:
        job = self.client.get_job(job_id)
        with suppress(Exception):  # the reason stands without the logs
            job.download_job_logs(log_folder)
        return job.get_status().message

    def answer(self, method: str, arguments: list[Any]) -> dict[str, Any]:
        try:
            return {"value": getattr(self, method)(*arguments)}
        except Exception as error:  # noqa: BLE001 - the other side raises it again
            if self.client is None:  # a parser's complaint may quote the token's line
                return {"error": "Configuration", "message": type(error).__name__}
            # The client draws boxes around its messages.
            text = str(error).replace(self.client.config.api_token or "\0", "***")
            is_outdated = getattr(error.__context__, "status_code", None) == HTTPStatus.UPGRADE_REQUIRED
            kind = "Outdated" if is_outdated else type(error).__name__
            return {"error": kind, "message": re.sub(r"[\s|─┌┐└┘]+", " ", text).strip()}


if __name__ == "__main__":
    runpy.run_path(sys.argv[1])["serve"](Bridge().answer)
