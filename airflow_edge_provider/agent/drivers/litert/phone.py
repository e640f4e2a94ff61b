"""Runs a job's items on a phone. This is the test that the Device Farm host executes.

Usage: ``python3 -m edgebench_agent.drivers.litert.phone PAYLOAD RESULTS``. Item ``n`` leaves its files and,
as soon as it ends, ``outcome.json`` in ``RESULTS/n``, so a run that is cut off keeps what it finished.
"""

from __future__ import annotations

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ...measure import pairing
from ...task import WorkError, problem_of
from . import benchmark
from .adb import FOLDER, Adb
from .log import Report

PROCESSES = 3
PAIRED_BUDGET_S = 30
# Of the time that an item may take, the share after which a comparison starts no further process.
_TIMING_SHARE = 0.6
# The share that may go to waiting for a hot phone, which is billed like any other time.
_SETTLE_SHARE = 0.25
_SETTLE_POLL_S = 2


class Bench:
    def __init__(self, adb: Adb, payload: Path, scratch: Path) -> None:
        self.adb = adb
        self._payload = payload
        self._scratch = scratch
        self._pushed: dict[str, str] = {}

    def install(self, libraries: list[str]) -> None:
        self.adb.run(["mkdir", "-p", FOLDER], inside=False)
        self.adb.push(self._payload / "benchmark_model", "benchmark_model")
        self.adb.run(["chmod", "755", "benchmark_model"])
        for name in libraries:
            self.adb.push(self._payload / "libraries" / name, name)

    def measure(self, args: dict[str, Any], out: Path, share_s: float) -> dict[str, Any]:
        subjects = args["subjects"]
        flags = [self._stage(subject, 0, f"s{index}") for index, subject in enumerate(subjects)]
        before = self._settle(min(args["settle_s"], share_s * _SETTLE_SHARE))
        started = time.monotonic()
        budget_s = min(args["budget_s"] or PAIRED_BUDGET_S, share_s * _TIMING_SHARE)
        rounds: list[list[dict[str, Any]]] = []
        order = random.sample(range(len(subjects)), len(subjects))
        while not _enough(rounds, args, time.monotonic() - started > budget_s):
            order.reverse()  # a phone warms up, so neither model is always the first
            reports = {
                i: self._run(subjects[i], flags[i] + benchmark.timing_flags(args["runs"])) for i in order
            }
            rounds.append([benchmark.as_process(reports[i]) for i in sorted(order)])
        after = self._state()
        status = max(state.get("thermal_status") or 0 for state in (before, after))
        warnings = [f"the phone was throttling (thermal status {status} of 6)"] if status else []
        if not (before and after):
            warnings.append("the phone's state could not be read, so it may have been throttling")
        # A layer pass that hangs must not take the time of the next items.
        self.adb.deadline = min(self.adb.deadline, time.monotonic() + share_s)
        return {
            "subjects": [
                {
                    "processes": [each[i] for each in rounds],
                    "layers": self._layers(subject, flags[i], out / f"layers{i}.pb")
                    if args["layers"] or subject["accelerated"]
                    else None,
                }
                for i, subject in enumerate(subjects)
            ],
            "interleaved": False,
            "state": {"before": before, "after": after},
            "telemetry": {},
            "warnings": warnings,
        }

    def _state(self) -> dict[str, Any]:
        try:
            return self.adb.state()
        except WorkError as error:
            print(error, flush=True)
            return {}

    def _settle(self, limit_s: float) -> dict[str, Any]:
        """The phone's state, once it has stopped throttling or the time is up."""
        end = time.monotonic() + limit_s
        while (state := self._state()).get("thermal_status") and (left_s := end - time.monotonic()) > 0:
            print(f"waiting for the phone to cool (thermal status {state['thermal_status']})", flush=True)
            time.sleep(min(_SETTLE_POLL_S, left_s))
        return state

    def invoke(self, subject: dict[str, Any], out: Path) -> dict[str, Any]:
        names = [f"outputs{n}.bin" for n in range(benchmark.batch_count(self._file(subject["inputs"])))]
        for batch, name in enumerate(names):
            self.adb.run(["rm", "-f", "outputs.bin"])
            self._run(subject, self._stage(subject, batch, "batch") + benchmark.output_flags("outputs.bin"))
            self.adb.pull("outputs.bin", out / name)
        return {"raw_outputs": names}

    def _layers(self, subject: dict[str, Any], flags: list[str], info: Path) -> dict[str, Any]:
        try:
            self.adb.run(["rm", "-f", info.name])
            report = self._run(subject, flags + benchmark.layer_flags(info.name))
            if self.adb.run(["test", "-s", info.name])[1] == 0:
                self.adb.pull(info.name, info)
        except Exception as error:  # noqa: BLE001 - the timed runs are paid for, and stand without the layers
            return {"problem": str(error)}
        return {"rows": report.rows, "runtime_info": info.name if info.exists() else None}

    def _file(self, ref: str) -> Path:
        return self._payload / "files" / ref

    def _stage(self, subject: dict[str, Any], batch: int, prefix: str) -> list[str]:
        """Put the model and one batch on the phone, and return the flags that name them."""
        model = subject["model"]
        if model not in self._pushed:
            name = f"model{len(self._pushed)}.tflite"
            self.adb.push(self._file(model), name)
            self._pushed[model] = name
        inputs = benchmark.unpack_batch(
            self._file(subject["inputs"]), batch, subject["input_names"], self._scratch
        )
        for path, _ in inputs:
            self.adb.push(path, f"{prefix}-{path.name}")
        return benchmark.model_flags(
            subject, self._pushed[model], [(f"{prefix}-{p.name}", s) for p, s in inputs]
        )

    def _run(self, subject: dict[str, Any], flags: list[str]) -> Report:
        text, code = self.adb.run_limited(["./benchmark_model", *flags])
        print("$ benchmark_model", *flags, f"\n{text}", flush=True)
        return benchmark.checked(subject, text, code)


def _enough(rounds: list[list[dict[str, Any]]], args: dict[str, Any], out_of_time: bool) -> bool:
    if args["processes"] or len(args["subjects"]) == 1:
        return len(rounds) >= (args["processes"] or PROCESSES)
    return bool(rounds) and pairing.enough(rounds, args["threshold"], args["alpha"], out_of_time)


def main(payload: Path, results: Path, scratch: Path) -> int:
    plan = json.loads((payload / "plan.json").read_text())
    end = time.monotonic() + plan["time_limit_s"]
    bench = Bench(Adb(end), payload, scratch)
    phone: dict[str, Any] | None = None
    failed = False
    for number, item in enumerate(plan["items"]):
        print(f"== {item['name']}", flush=True)
        out = results / str(number)
        out.mkdir(parents=True)
        left_s, items_left = end - time.monotonic(), len(plan["items"]) - number
        # A model that hangs must leave time for the ones after it.
        bench.adb.deadline = end - (left_s / 3 if items_left > 1 else 0)
        try:
            if phone is None:
                bench.install(plan["libraries"])
                phone = {**bench.adb.identity(), "benchmark_model_sha256": plan["benchmark_model_sha256"]}
            if item["runner"] == "measure:run":
                value = bench.measure(item["args"], out, left_s / items_left)
            else:
                value = bench.invoke(item["args"], out)
            outcome: dict[str, Any] = {"value": {**value, "phone": phone}}
        except Exception as error:  # noqa: BLE001 - it is this item's outcome, and the next items still run
            print(error, flush=True)
            outcome, failed = {"problem": problem_of(error)}, True
        (out / "outcome.tmp").write_text(json.dumps({**outcome, "name": item["name"]}))
        (out / "outcome.tmp").rename(out / "outcome.json")
    return int(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), Path(folder)))
