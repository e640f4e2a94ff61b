"""What is recorded of a device's state, and the wait for a hot or busy one."""

from functools import partial

import pytest

from airflow_edge_provider.agent.measure import state
from airflow_edge_provider.steps.measure.profile import ProfileStep


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def zone(number, kind, millidegrees):
    return {f"class/thermal/thermal_zone{number}/{k}": v for k, v in (("type", kind), ("temp", millidegrees))}


def policy(number, governor, kilohertz):
    folder = f"devices/system/cpu/cpufreq/policy{number}"
    return {f"{folder}/scaling_governor": governor, f"{folder}/scaling_cur_freq": kilohertz}


@pytest.fixture(autouse=True)
def _no_vcgencmd(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def test_the_hottest_real_sensor_and_the_fastest_cluster_are_read(tmp_path):
    write(tmp_path, policy(0, "schedutil", 1_800_000) | policy(4, "performance", 2_400_000))
    write(tmp_path, zone(0, "cpu", 51_500) | zone(1, "gpu", 48_000) | zone(2, "PMIC-Die", 100_000))
    write(tmp_path, zone(3, "off", -256_000) | zone(4, "broken", 255_000) | zone(5, "asleep", ""))
    found = state.read(tmp_path)
    assert found.pop("load") >= 0
    assert found == {
        "governor": "performance,schedutil",
        "frequency_mhz": 2400,
        "temperature_c": 51.5,
        "throttling": None,
    }


def test_what_a_device_does_not_show_is_absent(tmp_path):
    assert [key for key, value in state.read(tmp_path).items() if value is not None] == ["load"]


@pytest.mark.parametrize(
    ("text", "now"),
    [("throttled=0x50005", ["under-voltage", "throttled"]), ("throttled=0xe0000", []), ("VCHI failed", None)],
)
def test_only_present_throttling_counts(text, now):
    assert state.throttling(text) == now


@pytest.mark.parametrize(
    ("percent", "cpus", "busy"),
    [(25, 4, True), (10, 4, False), (30, 1, False), (5, 64, False), (None, 4, False)],
)
def test_one_busy_core_of_a_board_counts(percent, cpus, busy):
    assert state.is_busy(percent, cpus) is busy


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize(
    ("hot_for_s", "percent", "waited_s", "trouble"),
    [(0, 0, 0, None), (7, 0, 7, None), (999, 0, 30, "hot (85 °C)"), (0, 90, 5, "busy (90% CPU)")],
)
def test_the_wait_is_bounded_and_ends_in_a_warning(
    hot_for_s, percent, waited_s, trouble, tmp_path, monkeypatch
):
    clock, read, said = Clock(), partial(state.read, tmp_path), []

    def read_now():
        write(tmp_path, zone(0, "cpu", 85_000 if clock.now < hot_for_s else 60_000))
        return read()

    monkeypatch.setattr(state, "time", clock)
    monkeypatch.setattr(state, "read", read_now)
    monkeypatch.setattr(state, "busy_percent", lambda: percent)
    _, warnings = state.settle(30, said.append)
    assert (round(clock.now), len(said)) == (waited_s, min(waited_s, 1))
    expected = f"the device was {trouble} when measuring began, after a wait of {waited_s} s"
    assert warnings == ([expected] if trouble else [])


def test_a_throttled_raspberry_pi_is_measured_with_a_warning(make_drill, run_step, cnn, tmp_path):
    write(tmp_path, {"bin/vcgencmd": "#!/bin/sh\necho throttled=0x4"})
    (tmp_path / "bin" / "vcgencmd").chmod(0o755)
    drill = make_drill(before=f"export PATH={tmp_path}/bin:$PATH")
    record = run_step(ProfileStep.of(model=cnn, runs=3, processes=1, layers=False, settle_s=1), drill)
    assert record.device_state["throttling"] == record.device_state["after"]["throttling"] == ["throttled"]
    assert len([each for each in record.warnings if "throttling (throttled)" in each]) == 2
