"""Made-up nights in a real store: records of the shape that a fleet writes, without running a model."""

import hashlib
import json
import random
from datetime import UTC, datetime, timedelta

from airflow_edge_provider.night import judging
from airflow_edge_provider.night.evidence import NO_BASELINE, NO_DATA
from airflow_edge_provider.night.speed import with_timing
from airflow_edge_provider.night.step import judged
from airflow_edge_provider.records import (
    Accuracy,
    Artifact,
    Blob,
    Cell,
    Contrast,
    DeviceInfo,
    Failure,
    FilePart,
    Invocation,
    Layer,
    Night,
    Profile,
    new_id,
)
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.store.files import key_of
from airflow_edge_provider.timing import findings, latency
from airflow_edge_provider.timing import layers as layer_analysis

MODELS = ("resnet50", "mobilenet_v2", "yolo_nano", "minilm", "whisper_tiny")
DEVICES = ("pi5", "orin", "s24", "worker", "pixel8")
LAYERS = [
    ("stem/conv", "Conv", 3),
    ("block1/conv", "Conv", 5),
    ("block2/conv", "Conv", 4),
    ("head", "Gemm", 1),
]
EXTRA_LAYER = "block2/extra_conv"
SETTINGS = {"threads": 4, "shapes": {"image": [8, 3, 224, 224]}}


def keys(models, devices, variants=("fp32", "int8")):
    def names(stock, count):
        return [stock[at % 5] + (f"_{at // 5 + 1}" if at >= 5 else "") for at in range(count)]

    return [(m, d, v) for m in names(MODELS, models) for d in names(DEVICES, devices) for v in variants]


class Nights:
    """``add(cells, {key: event})``. Events: slower, offline, rejected, failed, unverified, device_changed.

    An event may also be a dict of the cell's fields, whose ``findings`` add to those of its own ``event``.
    ``connection`` gives a device's connection id, with ``{}`` for its name.
    """

    def __init__(self, store, dag_id="fleet", *, text="", tags=None, connection="{}", report="report"):
        self.connection, self.report = connection, report
        self.store, self.dag_id, self.text, self.tags = store, dag_id, text, tags or {}
        self._random = random.Random(0)
        self._blobs, self._artifacts, self._drift = {}, {}, {}
        self._at = None

    def blob(self, name, content):
        if (name, content) not in self._blobs:
            sha256 = hashlib.sha256(content.encode()).hexdigest()
            part = FilePart(name=name, sha256=sha256, size_bytes=len(content.encode()))
            self._blobs[name, content] = blob = Blob(sha256=sha256, parts=[part])
            self.store.backend.write(key_of(blob, part), content.encode())
        return self._blobs[name, content]

    def _put(self, kind, **fields):
        record = self._make(kind, **fields)
        self.store.put(record)
        return record

    def _make(self, kind, **fields):
        self._at += timedelta(milliseconds=1)
        stamp = {"id": new_id(kind.model_fields["kind"].default, self._at), "created_at": self._at}
        stamp |= {
            "project": self.store.project,
            "dag_id": self.dag_id,
            "run_id": self._run,
            "tags": self.tags,
            "task_id": self._task,
        }
        return kind(**stamp, **fields)

    def _artifact(self, model, variant, version):
        if (model, variant, version) not in self._artifacts:
            source = None if variant == "fp32" else self._artifact(model, "fp32", version)
            blob = self.blob("model.onnx", f"{self.dag_id} {model} {variant} {version}")
            self._artifacts[model, variant, version] = self._put(
                Artifact,
                model=model,
                format="onnx",
                precision=variant,
                uri=self.store.files.uri(blob),
                sha256=blob.sha256,
                size_bytes=(3_600_000 if source else 14_000_000) + 200_000 * version,
                input_specs=[],
                output_specs=[],
                files={"model": blob},
                parents=[source.id] if source else [],
                build={"step": "quantize" if source else "export"},
                accuracy=self._accuracy(variant, True),
            )
        return self._artifacts[model, variant, version]

    def _accuracy(self, variant, passed):
        agreement = 1.0 if variant == "fp32" and passed else 0.984 if passed else 0.62
        return Accuracy(
            max_diff=1 - agreement,
            mean_diff=0.0,
            cosine=agreement**0.1,
            top1_agreement=agreement,
            agreement=agreement,
            passed=passed,
            verified=True,
            samples=500,
            coded_reasons=[] if passed else [f"top-1 agreement is 62.0%, under 90%{self.text}"],
        )

    def _measured(self, artifact, device):
        info = DeviceInfo(
            name=self.connection.format(device),
            hardware={"machine": "aarch64", "cpu": f"Cortex-A76{self.text}", "cores": 4},
            os="Debian GNU/Linux 12",
            runtimes={"onnxruntime": {"version": "1.22.0"}},
        )
        shared = artifact.model_dump(include={"model", "format", "precision", "sha256"})
        return {**shared, "device": info, "parents": [artifact.id], "settings": SETTINGS}

    def _profile(self, artifact, device, median_ms, extra, detailed):
        parts = [*LAYERS, *([(EXTRA_LAYER + self.text, "Conv", 3)] if extra else [])]
        whole = sum(share for *_, share in parts)
        layers = [
            Layer(name=n, op_type=op, compute_unit="CPU", ms=median_ms * s / whole) for n, op, s in parts
        ]
        centres = [median_ms * self._random.gauss(1, 0.004) for _ in range(3)]
        runs = 200 if detailed else 1
        processes = [
            {
                "blocks": [
                    [
                        each * (0.96 + 0.04 * self._random.lognormvariate(0, 0.5 * detailed))
                        for _ in range(runs)
                    ]
                ]
            }
            for each in centres
        ]
        files = {"log": self.blob("job.log", f"measured in {self.dag_id}{self.text}")}
        if detailed:
            files["samples"] = self.blob("samples.json", json.dumps({"processes": processes}))
            files["layers"] = self.blob("layers.json", json.dumps([each.to_dict() for each in layers]))
        return layers, self._make(
            Profile,
            **self._measured(artifact, device),
            files=files,
            latency_ms=latency.summarize(processes),
            fps=1000 / median_ms,
            samples_per_s=8000 / median_ms,
            load_ms=84.0,
            peak_memory_mb=96.0,
            slowest_layers=layer_analysis.slowest(layers),
            layers_by_compute_unit=layer_analysis.count_by_unit(layers),
            runs=3 * runs,
            processes=3,
            device_state={"temperature_c": 51.0, "governor": "performance", "after": {"temperature_c": 58.5}},
        )

    def _cell(self, key, event, detailed):
        if isinstance(event, dict):
            cell = self._cell(key, event.get("event"), detailed)
            changes = {name: value for name, value in event.items() if name != "event"}
            return cell.model_copy(update=changes | {"findings": cell.findings + event.get("findings", [])})
        model, device, variant = key
        self._task = f"{model}.{variant}_on_{device}"
        fields = {"model": model, "device": device, "variant": variant}
        if event == "offline":
            found = finding("offline", f"{device} cannot be reached: timed out{self.text}")
            return Cell(**fields, status="offline", findings=[found])
        slower = event == "slower"
        baseline, artifact = self._artifact(model, variant, 0), self._artifact(model, variant, int(slower))
        accuracy = self._accuracy(variant, event != "rejected")
        invocation = self._put(
            Invocation, **self._measured(artifact, device), uri="", output_specs=[], accuracy=accuracy
        )
        fields |= {"artifact_id": artifact.id, "sha256": artifact.sha256, "size_bytes": artifact.size_bytes}
        fields |= {
            "invocation_id": invocation.id,
            "top1_agreement": accuracy.agreement,
            "agreement": accuracy.agreement,
        }
        source = self._artifact(model, "fp32", int(slower))
        fields |= {"source_sha256": source.sha256, "promote_id": source.id}
        if event in ("rejected", "failed"):
            cause = accuracy.reasons[0] if accuracy.reasons else f"the runtime crashed{self.text}"
            files = {"log": self.blob("job.log", cause)}
            failure = self._put(
                Failure, status=event, cause=cause, remedy="see the log", files=files, model=model
            )
            return Cell(**fields, status=event, failure_id=failure.id, findings=[finding(event, cause)])

        found = []
        if event == "device_changed":
            self._drift[key] = 1.15
            found.append(finding(event, "the baseline itself slowed; governor performance -> ondemand"))
        if event == "unverified":
            fields |= {"verified": False, "top1_agreement": None, "agreement": None}
            found.append(finding(event, "its accuracy was never checked on real data"))
        usual_ms = random.Random(f"{model} {device}").uniform(4, 90) * (1 if variant == "fp32" else 0.45)
        usual_ms *= self._drift.get(key, 1) * self._random.gauss(1, 0.008)
        before, base = self._profile(baseline, device, usual_ms, False, detailed)
        after, profile = (
            self._profile(artifact, device, usual_ms * 16 / 13, True, detailed) if slower else (before, base)
        )
        ratio = profile.latency_ms.median / base.latency_ms.median
        contrast = Contrast(
            ratio=ratio,
            ci95=(ratio * 0.99, ratio * 1.01) if slower else (1, 1),
            verdict="slower" if slower else "same",
            threshold=0.02,
            processes=3,
            identical=not slower,
            baseline_id=baseline.id,
            baseline_profile_id=base.id,
            baseline_ms=base.latency_ms.median,
            candidate_ms=profile.latency_ms.median,
            layer_changes=layer_analysis.attribute(before, after, base.latency_ms.median, ratio),
        )
        if slower:
            self.store.put(base.model_copy(update={"is_baseline": True}))
        profile = profile.model_copy(update={"comparison": contrast})
        self.store.put(profile)
        found += findings.of_latency(contrast)
        cell = Cell(
            **fields,
            status="ok",
            speed_evidence=NO_BASELINE,
            accuracy_evidence=NO_DATA,
            findings=found,
            baseline_sha256=baseline.sha256,
        )
        return with_timing(cell, profile)

    def add(self, cells, events=None, *, days_ago=0, detailed=True, run_id=None):
        """``detailed``: whether profiles get their samples and layers as files."""
        self._at = datetime.now(UTC) - timedelta(days=days_ago, minutes=5)
        self._run = run_id or f"scheduled__{self._at.isoformat()}"
        made = judging.mark_best([self._cell(key, (events or {}).get(key), detailed) for key in cells])
        self._task = self.report
        due = self._run.removeprefix("scheduled__") if self._run.startswith("scheduled__2") else None
        night = self._make(Night, status="passed", report_uri="", cells=made, run_after=due)
        night = judged(night, {}, self.store)
        self.store.put(night)
        return night
