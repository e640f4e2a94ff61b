"""Profiles without timing noise: the real step and ONNX Runtime's real layers, with made-up times."""

import tempfile
from pathlib import Path

import onnxruntime

from airflow_edge_provider.agent.drivers.onnxruntime import driver as onnxruntime_driver
from airflow_edge_provider.engine.workspace import Labels, Workspace
from airflow_edge_provider.jobs import JobResult, Outcome
from airflow_edge_provider.records import DeviceInfo, RuntimeInfo


class Described:
    """A device that is only described."""

    name, remote = "board", False

    def __init__(self, *providers, version=onnxruntime.__version__):
        details = {"providers": [f"{name}ExecutionProvider" for name in (*providers, "CPU")]}
        runtimes = {"onnxruntime": RuntimeInfo(version=version, details=details)}
        self.info = DeviceInfo(name=self.name, hardware={"cores": 4}, runtimes=runtimes)

    def describe(self, *runtimes):
        return self.info


def traced(model, inputs):
    """Every convolution and matrix product takes 1 ms, and any other layer 0.01 ms."""
    subject = {"model": str(model), "inputs": str(inputs), "threads": 1}
    session = onnxruntime_driver.new_session(subject, str(Path(inputs).with_name("trace")))
    session.run(None, onnxruntime_driver.prepare(subject))
    rows = onnxruntime_driver.read_trace(session)
    heavy = ("Conv", "Gemm", "MatMul")
    return [row | {"ms": 1.0 if any(op in row["op_type"] for op in heavy) else 0.01} for row in rows]


def measure(step, store, device=None, *, edit=lambda value: None, labels=None):
    """The step's record, where a run takes as long as its layers. ``edit`` changes the agent's result."""
    device = device or Described()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        work = Workspace(store, scratch, labels or Labels())
        plan = step.plan(work, device)
        (item,) = plan.items
        subjects = []
        for subject in item.args["subjects"]:
            rows = traced(*(work.part_path(plan.files, subject[key]) for key in ("model", "inputs")))
            total = sum(row["ms"] for row in rows)
            processes = [{"blocks": [[total * (1 + number / 1e4)] * 3] * 4} for number in range(6)]
            subjects.append({"processes": processes, "layers": rows})
        state = {"before": {}, "after": {}}
        value = {
            "subjects": subjects,
            "interleaved": True,
            "alpha": 0.05,
            "state": state,
            "telemetry": {},
            "warnings": [],
        }
        edit(value)
        (scratch / "job.log").write_text("done\n")
        result = JobResult(device.name, {item.name: Outcome(scratch, value)}, scratch / "job.log")
        record = step.read(work, device, plan.notes, result)
        work.commit()
        return record
