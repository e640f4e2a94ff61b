"""Qualcomm AI Hub on loopback, for the real qai-hub client, in the protobuf messages of its own package.

It checks the token, the uploads' protocol, the options and the inputs, and runs models in LiteRT. The
times are made up: 100 microseconds a layer. The routes come from the client's source. The options come
from public uses of the service, since the client passes them on unread.
"""

import argparse
import email
import functools
import hashlib
import importlib.util
import io
import json
import os
import re
import shlex
import threading
import time
import traceback
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import h5py
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from airflow_edge_provider.devices.ai_hub.client import ENVIRONMENT
from tests.standins.ai_hub.compiler import Failed, compile_tflite, ranges_of

TOKEN = "hub0secret0token0123456789"
S24 = "Samsung Galaxy S24 (Family)"
_TFLITE = ["framework:tflite", "os:android"]
DEVICES = [
    (S24, "15", [*_TFLITE, "chipset:sm8650"]),
    (S24, "14", [*_TFLITE, "chipset:sm8650"]),
    ("Google Pixel 8", "14", [*_TFLITE, "chipset:google-tensor-g3"]),
    ("Snapdragon X Elite CRD", "11", ["framework:onnx", "os:windows"]),
]
_PAGE = 25  # less than the client asks for
_PART_BYTES = 2048


@functools.cache
def messages():
    (path,) = Path(ENVIRONMENT.python()).parents[1].glob("lib/*/site-packages/qai_hub/public_api_pb2.py")
    spec = importlib.util.spec_from_file_location("public_api_pb2", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Refused(Exception):
    """Its arguments are an HTTP status and a reason."""


def fail_after_creating(create):
    """For ``AiHub.faults``."""
    create()
    raise Refused(500, "Internal error.")


class _Parser(argparse.ArgumentParser):
    def error(self, message):
        raise Refused(400, message)


def _options(kind, text):
    parser = _Parser(allow_abbrev=False)
    if kind == "quantize":
        parser.add_argument("--range_scheme", choices=["auto", "min_max", "mse_minimizer"])
    elif kind == "compile":
        parser.add_argument("--target_runtime", choices=["tflite"], required=True)
        parser.add_argument("--output_names", type=lambda names: names.split(","))
        parser.add_argument("--quantize_weight_type", choices=["float16"])
        parser.add_argument("--quantize_io", action="store_true")
        parser.add_argument("--truncate_64bit_io", action="store_true")
        parser.add_argument("--truncate_64bit_tensors", action="store_true")
    else:
        parser.add_argument("--compute_unit", choices=["all", "npu", "gpu", "cpu"], default="all")
        parser.add_argument("--max_profiler_iterations", type=int, default=100)
        parser.add_argument("--tflite_options", type=lambda text: dict(p.split("=") for p in text.split(";")))
    return parser.parse_args(shlex.split(text))


@dataclass
class File:
    message: object  # a Model or a Dataset
    content: bytes | None = None  # once its upload is confirmed, or its job has made it
    parts: dict = field(default_factory=dict)
    ranges: dict | None = None  # of a quantized model


@dataclass
class Job:
    id: str
    kind: str  # compile, quantize or inference
    message: object
    options: argparse.Namespace
    listings: int = 0
    result: object = None


class AiHub:
    def __init__(self, folder):
        self.pb, self.folder = messages(), folder
        self.jobs, self.files, self.broken = [], {}, []
        self.posts = 0  # requests to create a job
        self.faults = []  # for those requests, in turn: None, or function(create) that answers instead
        self.refusals = {}  # by route, such as "GET devices": its next requests' statuses; None serves one
        self.free = threading.Event()  # while it is clear, jobs wait
        self.free.set()
        self.listings_to_finish = 0
        self.listings_to_appear = 0
        self.failure = None  # the reason why every job on a device fails
        self.cpu_only = set()  # operators that no accelerator takes
        self.tools_version = "2.40.0"
        self.edit_model = lambda content: content
        self.edit_profile = lambda detail: None
        self._lock = threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    @property
    def kinds(self):
        """What each of our jobs is for, by its name. To AI Hub, a profile is an inference job."""
        return [job.message.name.split()[4] for job in self.jobs if job.message.name.startswith("edgebench")]

    def connection(self, token=TOKEN):
        return json.dumps({"conn_type": "generic", "host": self.url, "password": token})

    def add_other_jobs(self, count, age_s=0):
        """A colleague's, in the same account."""
        for _ in range(count):
            message = self.pb.CompileJob(name="their model", job_state=self.pb.JOB_STATE_DONE)
            message.creation_time.seconds = int(time.time() - age_s)
            self.jobs.append(Job(f"j{len(self.jobs)}", "compile", message, None))

    def handle(self, method, url, headers, body):
        path, query = urlsplit(url).path, parse_qs(urlsplit(url).query)
        if path.startswith("/s3/"):
            assert "Authorization" not in headers and query["signature"] == ["signed"]
            return self._storage(method, self.files[path.split("/")[2]], query, headers, body)
        if headers["Authorization"] != f"token {TOKEN}":
            raise Refused(401, "Invalid token.")
        assert headers["Content-Type"] == "application/x-protobuf" and headers["Client-Version"]
        route = re.fullmatch(r"/api/v1/(\w+)/(?:(\w+)/)?(?:([\w/]+)/)?", path)
        things, name, action = route.groups()
        with self._lock:
            if (statuses := self.refusals.get(f"{method} {things}")) and (status := statuses.pop(0)):
                raise Refused(status, "Not now.")
            answer = getattr(self, f"_{method}_{things}".lower())
            return answer(name, action, query, body)

    def _get_devices(self, name, action, query, body):
        found = [
            self.pb.Device(name=name, os=version, attributes=attributes)
            for name, version, attributes in DEVICES
            if query.get("name", [name]) == [name] and query.get("os", [version]) == [version]
            if set(query.get("attributes", [])) <= set(attributes)
        ]
        return self.pb.DeviceList(devices=found[:1] if query["select"] == ["True"] else found)

    def _get_frameworks(self, name, action, query, body):
        versions = {self.tools_version: "default", "2.99.0": "latest"}
        found = [{"name": "QAIRT", "full_version": full, "api_tags": [tag]} for full, tag in versions.items()]
        return self.pb.FrameworkList(frameworks=found)

    def _add_file(self, message, content=None):
        is_model = isinstance(message, self.pb.Model)
        name = f"{'m' if is_model else 'd'}{len(self.files)}"
        setattr(message, "model_id" if is_model else "dataset_id", name)
        self.files[name] = File(message, content)
        return self.pb.CreateUpdateResponse(id=name)

    def _signed(self, name):
        return f"{self.url}/s3/{name}?signature=signed"

    def _storage(self, method, file, query, headers, body):
        if method == "GET":
            return file.content
        if method == "POST":
            form = email.message_from_bytes(
                f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + body
            )
            parts = {
                part.get_param("name", header="content-disposition"): part for part in form.get_payload()
            }
            assert list(parts) == ["policy", "file"]
            body = parts["file"].get_payload(decode=True)
        file.parts[int(query.get("part", [0])[0])] = body
        return b""

    def _post_models(self, name, action, query, body):
        if not name:
            return self._add_file(self.pb.Model.FromString(body))
        assert action == "multipart_upload"
        file, etags = self.files[name], self.pb.FileMultipartUploadComplete.FromString(body).etags
        parts = [part for _, part in sorted(file.parts.items())]
        assert [tag.strip('"') for tag in etags] == [hashlib.md5(part).hexdigest() for part in parts]
        file.content = b"".join(parts)
        return self.pb.CreateUpdateResponse(id=name)

    def _get_models(self, name, action, query, body):
        if action == "multipart_upload":
            count = -(-int(query["file_size"][0]) // _PART_BYTES)
            urls = [f"{self._signed(name)}&part={part}" for part in range(count)]
            return self.pb.FileUploadResponse(multipart_url={"urls": urls, "max_part_size": _PART_BYTES})
        if action == "download":
            assert self.files[name].content, "the job that makes it has not succeeded"
            return self.pb.FileDownloadResponse(url={"url": self._signed(name), "filename": f"{name}.tflite"})
        assert action is None
        return self.files[name].message

    def _post_datasets(self, name, action, query, body):
        return self._add_file(self.pb.Dataset.FromString(body))

    def _patch_datasets(self, name, action, query, body):
        assert self.pb.Dataset.FromString(body).file_upload_complete
        self.files[name].content = self.files[name].parts[0]
        return self.pb.CreateUpdateResponse(id=name)

    def _get_datasets(self, name, action, query, body):
        if action == "upload_url":
            form = {"url": self._signed(name), "file_field_name": "file", "fields": {"policy": "signed"}}
            return self.pb.FileUploadResponse(url=form)
        if action == "download_data":
            return self.pb.FileDownloadResponse(url={"url": self._signed(name), "filename": f"{name}.h5"})
        assert action is None
        return self.files[name].message

    def _post_jobs(self, name, action, query, body):
        self.posts += 1
        create = functools.partial(self._create, self.pb.Job.FromString(body), query)
        fault = self.faults.pop(0) if self.faults else None
        return fault(create) if fault else create()

    def _create(self, request, query):
        pb, which = self.pb, request.WhichOneof("job")
        message, kind = getattr(request, which), which.removesuffix("_job")
        model, makes = self.files[message.model.model_id], kind != "inference"
        if model.message.model_type != (pb.MODEL_TYPE_ONNX if makes else pb.MODEL_TYPE_TFLITE):
            raise Refused(400, f"A {kind} job cannot take this type of model.")
        assert model.content or model.message.producer_id, "its upload was not confirmed"
        if kind != "quantize":
            (device,) = message.devices.devices if makes else [message.device]
            assert (device.name, device.os) in [listed[:2] for listed in DEVICES]
        job = Job(f"j{len(self.jobs)}", kind, message, _options(kind, message.options))
        setattr(message, f"{which}_id", job.id)
        message.job_state = pb.JOB_STATE_CREATED
        message.creation_time.GetCurrentTime()
        if makes:
            assert query["seed_target_model"] == ["true"]
            made = pb.MODEL_TYPE_ONNX if kind == "quantize" else pb.MODEL_TYPE_TFLITE
            self._add_file(target := pb.Model(model_type=made, producer_id=job.id))
            message.target_model.CopyFrom(target)
        self.jobs.append(job)
        return pb.CreateUpdateResponse(id=job.id)

    def _get_job_summaries(self, name, action, query, body):
        offset, page = int(query.get("offset", [0])[0]), self.pb.JobSummaryList()
        for job in self.jobs if not offset else ():
            job.listings += 1
            is_due = self.free.is_set() and job.listings > self.listings_to_finish
            if is_due and job.message.job_state == self.pb.JOB_STATE_CREATED:
                self._run(job)
        listed = [job for job in reversed(self.jobs) if job.listings > self.listings_to_appear]
        for job in listed[offset:][: min(_PAGE, int(query["limit"][0]))]:
            summary = getattr(page.job_summaries.add(), f"{job.kind}_job_summary")
            summary.job_id, summary.name, summary.job_state = job.id, job.message.name, job.message.job_state
            summary.creation_time.CopyFrom(job.message.creation_time)
        return page

    def _get_jobs(self, name, action, query, body):
        pb, job = self.pb, self.jobs[int(name[1:])]
        if action == "result":
            assert job.message.job_state == pb.JOB_STATE_DONE
            return pb.JobResult(inference_job_result=job.result)
        if action == f"device_runs/latest/artifact_list/{pb.JOB_ARTIFACT_TYPE_HUB_LOG}":
            log = self._add_file(pb.Dataset(), f"the log of {name}".encode()).id
            return pb.NamedArtifactDownloadURLList(
                artifacts=[{"url": self._signed(log), "filename": "hub.log"}]
            )
        assert action is None
        return pb.Job(**{f"{job.kind}_job": job.message}, available_artifacts=[pb.JOB_ARTIFACT_TYPE_HUB_LOG])

    def feeds(self, dataset):
        """Each batch of an uploaded dataset."""
        with h5py.File(io.BytesIO(self.files[dataset.dataset_id].content)) as file:
            groups = sorted(file["data"].values(), key=lambda group: group.attrs["order"])
            return [
                {group.attrs["name"]: group[f"batch_{batch}"][()] for group in groups}
                for batch in range(groups[0].attrs["batch_count"])
            ]

    def _run(self, job):
        message, model = job.message, self.files[job.message.model.model_id]
        try:
            if model.content is None:
                raise Failed("The job that makes its model failed.")
            if job.kind == "quantize":
                target = self.files[message.target_model.model_id]
                target.ranges = ranges_of(model.content, self.feeds(message.calibration_dataset))
                target.content = model.content
            elif job.kind == "compile":
                content = compile_tflite(
                    model.content, job.options, model.ranges, self.folder / "made.tflite"
                )
                self.files[message.target_model.model_id].content = self.edit_model(content)
            elif self.failure:
                raise Failed(self.failure)
            else:
                job.result = self._on_device(job, model.content)
            message.job_state = self.pb.JOB_STATE_DONE
        except Failed as error:
            message.job_state, message.failure_reason = self.pb.JOB_STATE_FAILED, str(error)

    def _on_device(self, job, content):
        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        model = Interpreter(model_content=content, experimental_op_resolver_type=plain)
        model.allocate_tensors()
        inputs, outputs = model.get_input_details(), []
        wanted = [(tensor["name"], tuple(tensor["shape"]), tensor["dtype"]) for tensor in inputs]
        for feed in self.feeds(job.message.dataset):
            if (given := [(name, array.shape, array.dtype) for name, array in feed.items()]) != wanted:
                raise Failed(f"The inputs are {given}, but the model takes {wanted}.")
            for tensor in inputs:
                model.set_tensor(tensor["index"], feed[tensor["name"]])
            model.invoke()
            outputs.append([_dequantized(model, tensor) for tensor in model.get_output_details()])
        with h5py.File(stream := io.BytesIO(), "w") as file:
            for order, arrays in enumerate(zip(*outputs, strict=True)):
                group = file.create_group(f"data/{order}")
                group.attrs.update(name=f"output_{order}", order=order, batch_count=len(arrays))
                group.update({f"batch_{batch}": array for batch, array in enumerate(arrays)})
        made = self._add_file(self.pb.Dataset(), stream.getvalue())
        detail = self._profile(job, model._get_ops_details()) if job.message.is_profiling_on else None
        return self.pb.InferenceJobResult(output_dataset_id=made.id, detail=detail)

    def _profile(self, job, operators):
        detail = self.pb.ProfileDetail(major_version=1, minor_version=2)
        target = job.options.compute_unit.replace("all", "npu").upper()
        for number, kind in enumerate(one["op_name"] for one in operators if one["op_name"] != "DEQUANTIZE"):
            unit = f"COMPUTE_UNIT_{'CPU' if kind in self.cpu_only else target}"
            name = f"{kind.lower()}{number}"
            detail.layer_details.add(name=name, layer_type_name=kind, compute_unit=unit, execution_time=100)
        usual = 100 * len(detail.layer_details)
        times = [3 * usual, usual - 50, *[usual] * job.options.max_profiler_iterations]
        detail.all_execution_times.extend(times[: job.options.max_profiler_iterations])
        detail.execution_time = min(detail.all_execution_times)
        detail.cold_load_time, detail.warm_load_time = 250_000, 90_000
        detail.after_execution_peak_memory = 48 << 20
        self.edit_profile(detail)
        return detail


def _dequantized(model, tensor):
    array, (scale, zero_point) = model.get_tensor(tensor["index"]), tensor["quantization"]
    return (array.astype(np.float32) - zero_point) * np.float32(scale) if scale else array


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, body = self.server.hub, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, answer = 200, hub.handle(self.command, self.path, self.headers, body)
        except Refused as refusal:
            status, answer = refusal.args[0], json.dumps({"detail": refusal.args[1]}).encode()
        except Exception:  # noqa: BLE001 - the fixture fails the test with it
            hub.broken.append(traceback.format_exc())
            status, answer = 400, b"see the stand-in"
        is_message = not isinstance(answer, bytes)
        content = answer.SerializeToString() if is_message else answer
        try:
            self.send_response(status)
            self.send_header("Content-Type", "application/x-protobuf" if is_message else "text/plain")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", f'"{hashlib.md5(body).hexdigest()}"')
            self.end_headers()
            self.wfile.write(content)
        except ConnectionError:  # a test has killed the client
            pass

    do_POST = do_PUT = do_PATCH = do_GET


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """The client's configuration file names the stand-in. A connection must too: use ``hub.connection()``."""
    hub = AiHub(tmp_path_factory.mktemp("hub"))
    settings = hub.folder / "client.ini"
    settings.write_text(f"[api]\napi_token = {TOKEN}\napi_url = {hub.url}\nweb_url = {hub.url}\n")
    monkeypatch.setenv("QAIHUB_CLIENT_INI", str(settings))
    monkeypatch.setenv("no_proxy", f"127.0.0.1,{os.environ.get('no_proxy', '')}")
    monkeypatch.setattr("airflow_edge_provider.devices.ai_hub.device.PAUSE_S", 0.01)
    yield hub
    hub.close()
    assert not hub.broken, hub.broken[0]
