"""The local device, with a clock that does not vary, and with faults on request."""

import json
from dataclasses import replace

import onnx

from airflow_edge_provider.devices.local import LocalDevice
from airflow_edge_provider.jobs import Problem

SLOW_OPERATOR = "Sin"


class SteadyDevice(LocalDevice):
    """Every job really runs. A run is then said to take 1 ms, or 75 ms for a model with ``SLOW_OPERATOR``.

    Items fail whose name holds ``broken``, or which need the file with the hash ``refused``.
    ``spread`` is how far the model's processes differ from each other.
    """

    def __init__(self, broken=None, refused=None, spread=0.001):
        super().__init__()
        self._broken, self._refused, self._spread = broken, refused, spread
        self._items, self._run_ms = {}, {}

    async def start(self, job, files):
        for item in job.items:
            self._items[item.name] = item
            for subject in item.args.get("subjects", []):
                operators = {node.op_type for node in onnx.load(files(subject["model"])).graph.node}
                self._run_ms[subject["model"]] = 75 if SLOW_OPERATOR in operators else 1
        await super().start(job, files)

    async def fetch(self, job_id, folder):
        result = await super().fetch(job_id, folder)
        for name, outcome in result.outcomes.items():
            arguments = self._items[name].args
            if (self._broken and self._broken in name) or (self._refused or "none") + "/" in json.dumps(
                arguments
            ):
                result.outcomes[name] = replace(outcome, problem=Problem(kind="crashed", cause="it crashed"))
            elif "subjects" in arguments and not outcome.problem:
                for given, measured in zip(arguments["subjects"], outcome.value["subjects"], strict=True):
                    spread = self._spread if given is arguments["subjects"][-1] else 0
                    times = [self._run_ms[given["model"]] * (1 + spread) ** step for step in (-1, 0, 1) * 2]
                    measured["processes"] = [{"blocks": [[ms] * 3] * 4} for ms in times]
        return result
