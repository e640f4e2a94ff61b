"""Sustained runs, energy, and the budgets that need them, on a device."""

import pytest

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Profile
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.measure.sweep import SweepStep
from tests.agent.measure.test_energy import ORIN_NANO, write, zone
from tests.steps.measure.test_profile_extras import CUDA_ON_THE_CPU, board_with
from tests.support import models
from tests.support.cells import QUICK, kinds, night
from tests.support.pages import Page, client_of

# The agent sees another /sys, and every run keeps 200 kB.
LEAKY_BOARD = """
import os, pathlib, sys
glob = pathlib.Path.glob
root = pathlib.Path({root!r})
pathlib.Path.glob = lambda path, pattern: glob(root if str(path) == "/sys" else path, pattern)
if sys.orig_argv[-1] == "worker":
    import onnxruntime, time
    kept, run = [], onnxruntime.InferenceSession.run
    def leaking(*arguments):
        kept.append(os.urandom(200_000))
        time.sleep(0.005)
        return run(*arguments)
    onnxruntime.InferenceSession.run = leaking
"""
NVIDIA_SMI = """#!/bin/sh
echo "uuid, utilization.gpu [%], power.draw [W], temperature.gpu, clocks.current.sm [MHz]"
for n in $(seq 10 29); do
    echo "GPU-1, 0 %, 9.00 W, 40, 210 MHz"; echo "GPU-1, 90 %, 40.00 W, $((n + 55)), $((2000 - 20 * n)) MHz"
done
"""
TEGRASTATS = """#!/bin/sh
echo "RAM 2000/7620MB CPU [99%@1510] GR3D_FREQ 0% VDD_IN 7000mW/6000mW VDD_SOC 1500mW/1400mW"
"""
# Every reading of a RAPL counter finds it 0.4 of its range further on, so it wraps all the time.
WRAPPING_RAPL = """
import itertools
readings, read_bytes = itertools.count(), pathlib.Path.read_bytes
pathlib.Path.read_bytes = lambda path: (
    b"%d" % (next(readings) * 400_000 % 1_000_000) if path.name == "energy_uj" else read_bytes(path)
)
"""


def details(cell, kind):
    return [found.detail for found in cell.findings if found.kind == kind]


def test_a_night_holds_a_leaking_model_to_its_deadlines_and_its_energy(store, sshd, cnn, tmp_path):
    write(tmp_path / "sys", ORIN_NANO | {"class/thermal/thermal_zone0/temp": 61_000})
    board = board_with(sshd, tmp_path, LEAKY_BOARD.format(root=str(tmp_path / "sys")))
    budget = {"deadline_misses": 0, "energy_mj": 1, "load_ms": 1e6}
    options = QUICK | {"duration_s": 2, "rate_hz": 1000, "energy": False}  # the budget asks for energy
    result = night(store, cnn, device=board.url, budget=budget, **options)
    (cell,) = result.cells
    profile = store.get(cell.profile_id, Profile)
    run = profile.sustained
    assert (run.frames, run.deadline_misses) == (2000, 2000) and run.worst_response_ms > 1000
    assert {window.temperature_c for window in run.windows} == {61} and run.memory_growth_mb > 2
    assert profile.energy_sensor == "hwmon ina3221 VDD_IN" and profile.energy_mj > 6 * 5  # watts by ms
    assert [text.split()[0] for text in details(cell, "budget")] == ["energy_mj", "deadline_misses"]
    assert result.status == "failed" and "missed_deadlines" not in kinds(cell)

    page = Page(client_of(store.location).get(f"/records/{profile.id}"))
    assert "Sustained for 2 s, at 1000 Hz" in page.text and "hwmon ina3221 VDD_IN" in page.text
    charts = [attrs["aria-label"].split(" over ")[0] for tag, attrs in page.tags if tag == "svg"]
    assert charts[1:] == [
        "Median latency",
        "Missed deadlines, by when the frames were due",
        "Memory",
        "Temperature",
    ]


def test_a_model_on_a_gpu_takes_its_power_from_nvidia_smi_and_not_from_the_cpus_sensor(
    run_step, store, sshd, cnn, tmp_path
):
    write(tmp_path / "sys", ORIN_NANO)
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    no_layers = "onnxruntime.InferenceSession.end_profiling = None\n"  # or they would show the CPU
    board = board_with(
        sshd, tmp_path, LEAKY_BOARD.format(root=str(tmp_path / "sys")), CUDA_ON_THE_CPU, no_layers
    )
    profile = run_step(ProfileStep.of(model=cnn, target="gpu", duration_s=1, **QUICK), board)
    assert profile.energy_sensor == "nvidia-smi" and profile.energy_mj > 40 * 5
    first, *_, last = profile.sustained.windows
    assert first.gpu_clock_mhz > 1600 > last.gpu_clock_mhz > 1400 and last.gpu_temperature_c == 84
    assert "GPU clock" in Page(client_of(store.location).get(f"/records/{profile.id}")).text


def test_tegrastats_gives_a_jetsons_power_for_a_model_on_its_cpu(run_step, sshd, cnn, tmp_path):
    (tmp_path / "tegrastats").write_text(TEGRASTATS)
    (tmp_path / "tegrastats").chmod(0o755)
    board = board_with(sshd, tmp_path, LEAKY_BOARD.format(root=str(tmp_path / "sys")))
    profile = run_step(ProfileStep.of(model=cnn, **QUICK), board)
    assert profile.energy_sensor == "tegrastats" and profile.energy_mj > 7 * 5


def test_rapl_measures_the_cpu_and_says_nothing_of_an_accelerator(run_step, sshd, cnn, tmp_path):
    files = zone("intel-rapl:0", "package-0") | {"class/powercap/intel-rapl:0/max_energy_range_uj": 1_000_000}
    write(tmp_path / "sys", files)
    radeon = CUDA_ON_THE_CPU.replace("CUDA", "MIGraphX") + "onnxruntime.InferenceSession.end_profiling = None"
    board = board_with(sshd, tmp_path, LEAKY_BOARD.format(root=str(tmp_path / "sys")), WRAPPING_RAPL, radeon)
    cpu, gpu = run_step(
        SweepStep.of(model=cnn, vary={"target": ["cpu", "gpu"]}, runs=5, processes=1), board
    ).points
    assert cpu.energy_sensor == "RAPL package-0" and cpu.energy_mj > 0
    assert gpu.latency_ms and gpu.energy_mj is None


def test_a_tail_budget_collects_its_runs_and_one_that_cannot_be_judged_fails(store, cnn, tmp_path):
    budget = {"p99_ms": 1e-6, "p90_ms": 1e6, "deadline_misses": 0}
    for model in (cnn, models.cnn(tmp_path / "new.onnx", seed=1)):  # alone, then beside its baseline
        (cell,) = night(store, model, budget=budget, **QUICK).cells
        assert store.get(cell.profile_id, Profile).runs == 1000
        over, unjudged = details(cell, "budget")
        assert over.startswith("p99_ms is ") and unjudged.endswith("it needs duration_s and rate_hz")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rate_hz": 30}, "needs a duration_s"),
        ({"duration_s": "nan"}, "duration_s"),
        ({"duration_s": 4000}, "deadline"),
    ],
)
def test_a_sustained_run_that_cannot_end_well_is_refused_at_once(run_step, cnn, options, cause):
    with pytest.raises(InputError, match=cause):
        run_step(ProfileStep.of(model=cnn, **options))
