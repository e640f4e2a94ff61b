"""A phone in the agent's own measuring loop, with an adb that only keeps notes."""

import time

import numpy as np
import pytest

from airflow_edge_provider.agent.batches import write_batches
from airflow_edge_provider.agent.drivers.litert.adb import Adb
from airflow_edge_provider.agent.drivers.litert.benchmark import checked, timing_flags
from airflow_edge_provider.agent.drivers.litert.phone import Phone, PhoneTask
from airflow_edge_provider.agent.protocol import MeasureArgs
from airflow_edge_provider.agent.task import WorkError, run_item
from tests.agent.drivers.litert.test_log import TIMINGS
from tests.support.arm import cpuinfo


class FakeAdb(Adb):
    def __init__(self):
        super().__init__(time.monotonic() + 600)
        self.files, self.pushes, self.fed, self.thermal_status = {}, [], [], 0

    def push(self, path, name):
        self.files[name] = path.read_bytes()
        self.pushes.append(name)

    def run(self, command, inside=True):
        if command[0] == "dumpsys":
            return f"Thermal Status: {self.thermal_status}", 0
        if command[0] != "timeout":
            return "", 1
        (flag,) = (flag for flag in command if flag.startswith("--input_layer_value_files="))
        self.fed.append(self.files[flag.partition(":")[2]][0])
        return TIMINGS, 0


@pytest.fixture
def phone(tmp_path):
    (files := tmp_path / "files").mkdir()
    for name in ("program", "old", "new"):
        (files / name).write_text(name)
    for value in (1, 2):
        write_batches(files / f"all{value}", [{"x": np.full(4, value, np.uint8)}])
    return Phone(FakeAdb(), files / "program", [])


def subject(model, inputs):
    setup = {"input_names": ["x"], "threads": 1, "delegate": None, "options": {}}
    return {"runtime": "litert", "model": model, "inputs": inputs, **setup}


def arguments(*subjects, **changes):
    usual = {"runs": None, "processes": None, "layers": True, "threshold": 0.02, "alpha": 0.05}
    usual |= {"sweep": False, "unlike": False, "min_runs": 0, "energy": False, "duration_s": 0}
    return {"subjects": subjects, **usual, "rate_hz": None, "budget_s": None, "settle_s": 0, **changes}


def measure(phone, folder, args, share_s=60):
    task = PhoneTask(folder.parent, folder / "scratch", folder / "out", None, {}, phone, share_s)
    return run_item(task, {"name": "measure", "runner": "measure.run:run", "args": args})["value"]


def test_a_phone_reads_every_argument_of_its_measurement(phone, tmp_path):
    read = set()

    class Watched(dict):
        def __getitem__(self, key):
            read.add(key)
            return super().__getitem__(key)

    args = arguments(subject("old", "all1"), subject("new", "all1"))
    measure(phone, tmp_path / "item", Watched(args))
    unused = {"rate_hz", "unlike"}  # for a sustained run, and for models that stay loaded side by side
    assert read | unused == args.keys() == MeasureArgs.__required_keys__


def test_each_process_gets_its_own_inputs_and_nothing_is_pushed_twice(phone, tmp_path):
    both = arguments(subject("old", "all1"), subject("new", "all2"), processes=2, layers=False)
    measure(phone, tmp_path / "first", both)
    assert phone.adb.fed in ([1, 2, 2, 1], [2, 1, 1, 2])
    assert len(phone.adb.pushes) == 5  # the program, two models and their inputs
    measure(phone, tmp_path / "second", arguments(subject("old", "all2"), processes=1, layers=False))
    assert (phone.adb.fed[4:], len(phone.adb.pushes)) == ([2], 6)


def test_a_sustained_run_beyond_the_share_is_refused_before_it_costs_minutes(phone, tmp_path):
    task = PhoneTask(tmp_path, tmp_path / "scratch", tmp_path / "out", None, {}, phone, 60)
    item = {"runner": "measure.run:run", "args": arguments(subject("old", "all1"), duration_s=600)}
    assert run_item(task, item)["problem"]["cause"].startswith("duration_s is 600") and not phone.adb.fed


def test_a_short_share_of_the_run_ends_the_wait_and_the_comparison(phone, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    phone.adb.thermal_status = 3
    args = arguments(subject("old", "all1"), subject("new", "all1"), settle_s=30, budget_s=30, layers=False)
    value = measure(phone, tmp_path / "item", args, share_s=0)
    assert len(value["subjects"][0]["processes"]) == 3  # the fewest; with time left, it takes four
    assert value["warnings"] == ["the phone was throttling (thermal status 3 of 6)"]


def test_a_window_of_a_sustained_run_lasts_as_long_as_it_is_asked_to():
    assert timing_flags({"seconds": 45.0})[1:] == ["--min_secs=45", "--max_secs=45"]


def test_an_old_phone_is_hot_by_its_battery_and_a_flat_battery_is_named(phone, tmp_path):
    phone.adb.state = lambda: {"thermal_status": None, "battery_temperature_c": 43.1, "battery_percent": 9}
    value = measure(phone, tmp_path / "item", arguments(subject("old", "all1"), processes=1, layers=False))
    assert value["warnings"] == [
        "the phone was hot (battery at 43 °C)",
        "the phone's battery was at 9%, where phones slow down to save power",
    ]


def test_a_phone_without_thermal_sensors_is_not_taken_for_cool(phone, tmp_path):
    said = {"thermalservice": "Thermal Status: 0\nHAL Ready: false\n", "battery": "  temperature: 440\n"}
    run = phone.adb.run
    phone.adb.run = lambda line, **_: (said[line[1]], 0) if line[0] == "dumpsys" else run(line)
    args = arguments(subject("old", "all1"), processes=1, layers=False)
    assert measure(phone, tmp_path / "hot", args)["warnings"] == ["the phone was hot (battery at 44 °C)"]
    said["battery"] = "Can't find service: battery"
    (warning,) = measure(phone, tmp_path / "unknown", args)["warnings"]
    assert "may have been throttling" in warning


@pytest.mark.parametrize(("allowed", "big"), [("0-7", "2-3"), ("0-2", "2")])
def test_big_cores_are_those_that_are_on_and_that_the_shell_may_use(phone, allowed, big):
    text = f"{cpuinfo([0xD05, 0xD05, 0xD0B, 0xD0B])}Cpus_allowed_list:\t{allowed}\n"
    phone.adb.run = lambda line, **_: (text if line[0] == "cat" else "", 0)
    assert phone.adb.layout()["big_cores"] == big


def test_a_hot_battery_counts_although_the_thermal_status_is_0(phone, tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    phone.adb.state = lambda: {"thermal_status": 0, "battery_temperature_c": 47 if len(waits) < 2 else 33}
    args = arguments(subject("old", "all1"), processes=1, layers=False)
    assert measure(phone, tmp_path / "hot", args)["warnings"] == ["the phone was hot (battery at 47 °C)"]
    assert measure(phone, tmp_path / "cooled", args | {"settle_s": 10})["warnings"] == []
    assert len(waits) == 2


@pytest.mark.parametrize(
    ("dump", "status"),
    [
        ("IsStatusOverride: false\nThermal Status: 0\n\tThermalHAL 2.0 connected: yes\n", 0),
        ("IsStatusOverride: false\nThermal Status: 0\n\tThermalHAL 1.0 connected: yes\n", None),
        ("IsStatusOverride: true\nThermal Status: 0\n\tThermalHAL 2.0 connected: yes\n", None),
    ],
)
def test_a_thermal_status_that_cannot_change_is_not_recorded(phone, dump, status):
    phone.adb.run = lambda line, **_: (dump, 0)
    assert phone.adb.state()["thermal_status"] == status


def test_a_phone_whose_nnapi_takes_nothing_is_pointed_to_its_vendors_delegate():
    with pytest.raises(WorkError) as caught:
        checked(subject("old", "all1") | {"delegate": "nnapi"}, TIMINGS, 0)
    assert "vendor's delegate" in caught.value.problem["remedy"]
