"""Whether a device changed: the same file's latency against its own history, and what else differs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from airflow_edge_provider.agent.measure.pairing import MAD_TO_SD
from airflow_edge_provider.records import Profile, words

# Separate nights differ far more than paired runs do, so only large moves count.
MIN_BAND = 0.10
SHORT_HISTORY_BAND = 0.25
MIN_MOVE_MS = 0.02  # a model of a few microseconds moves by half from one process to the next
_NIGHTS_FOR_SPREAD = 3
_SPREADS = 4

# A profile's settings also hold what the device made of the options. ``target`` stands for these.
_CHOSEN_BY_DEVICE = ("provider", "delegate")
_OF_THE_MODEL = ("preprocess", "scoring")  # the accuracy check compares what these change
_VERSION = "_version"  # a setting such as tensorrt_version names the install that was really used
_OPTION_NAMES = {"provider_options": "target_options"}

_EXACT_STATE = (
    "governor",
    "power_mode",
    "gpu_driver",
    "gpu_clock_pinned",
    "throttling",
    "build",
    "thermal_status",
)
_STATE_STEPS = {
    "temperature_c": 10,
    "gpu_temperature_c": 10,
    "busy_percent": 30,
    "frequency_mhz": 200,
    "gpu_clock_mhz": 100,
}


def direction(history_ms: Sequence[float], now_ms: float) -> int:
    """1 where the latency left its history upwards, -1 downwards, else 0."""
    if not history_ms or abs(now_ms - statistics.median(history_ms)) < MIN_MOVE_MS:
        return 0
    logs = [math.log(ms) for ms in history_ms]
    centre = statistics.median(logs)
    band = math.log1p(SHORT_HISTORY_BAND)
    if len(logs) >= _NIGHTS_FOR_SPREAD:
        spread = MAD_TO_SD * statistics.median(abs(value - centre) for value in logs)
        band = max(math.log1p(MIN_BAND), _SPREADS * spread)
    move = math.log(now_ms) - centre
    return 0 if abs(move) <= band else 1 if move > 0 else -1


def _versions(profile: Profile) -> dict[str, object]:
    assert profile.device
    versions: dict[str, object] = {name: runtime.version for name, runtime in profile.device.runtimes.items()}
    settings = profile.settings.items()
    versions |= {
        key.removesuffix(_VERSION): used for key, used in settings if key.endswith(_VERSION) and used
    }
    if plugin := profile.settings.get("plugin"):
        versions[plugin] = profile.device.runtimes["onnxruntime"].details["plugins"][plugin]["version"]
    if program := profile.device_state.get("benchmark_model_sha256"):
        versions["benchmark_model"] = program[:12]
    return versions


def _facts(profile: Profile) -> dict[str, object]:
    device = profile.device
    assert device
    facts = {key: value for key, value in device.hardware.items() if key != "memory_mb"}
    facts |= {"os": device.os, "python": device.python} | _versions(profile)
    for runtime in device.runtimes.values():
        facts |= {
            key: runtime.details[key] for key in ("gpu", "driver", "jetson_linux") if key in runtime.details
        }
    return facts | {key: profile.device_state.get(key) for key in _EXACT_STATE}


def changed_versions(before: Profile, after: Profile) -> list[str]:
    """Runtimes that differ."""
    return words.differences(_versions(before), _versions(after))


def changed_facts(before: Profile, after: Profile) -> list[str]:
    """Hardware, software and modes that differ."""
    was, now = _facts(before), _facts(after)
    if before.settings.get("target") == after.settings.get("target"):
        was["provider"], now["provider"] = before.settings.get("provider"), after.settings.get("provider")
    return words.differences(was, now)


def changed_settings(before: Profile, after: Profile) -> dict[str, str]:
    """The run options that differ, each in words. One that only one of the two has is left out."""
    unset: dict[str, object] = {"custom_ops": {}, "cores": "any"}  # recorded only where set
    was, now = {**unset, **before.settings}, {**unset, **after.settings}
    ignored = {*_CHOSEN_BY_DEVICE, *_OF_THE_MODEL, *(key for key in now if key.endswith(_VERSION))}
    if all(
        run.device and run.settings.get("threads") == run.device.hardware.get("cores")
        for run in (before, after)
    ):
        ignored.add("threads")  # they follow the cores, which are the device's
    return {
        key: f"{_OPTION_NAMES.get(key, key)} {words.setting(key, was[key])} -> {words.setting(key, now[key])}"
        for key in sorted(was.keys() & now.keys() - ignored)
        if was[key] != now[key]
    }


def between_sides(baseline: Profile, candidate: Profile) -> list[str]:
    """How the two sides of one comparison were run differently."""

    def software(run: Profile) -> dict[str, object]:
        assert run.device
        runtime = ", ".join(f"{name} {version}" for name, version in _versions(run).items())
        return {"format": run.format, "runtime": runtime, "Python": run.device.python}

    was, now = dict(baseline.settings), dict(candidate.settings)
    # Across runtimes, a key that one side lacks is not a setting of that side.
    keys = was.keys() | now.keys() if baseline.format == candidate.format else was.keys() & now.keys()
    was, now = ({key: side.get(key, "default") for key in sorted(keys - {"runtime"})} for side in (was, now))
    return words.differences(software(baseline) | was, software(candidate) | now)


def only_inputs_differ(before: Profile, after: Profile) -> bool:
    """Whether another sample was timed on the same device, which matters to some models."""
    was, now = before.files.get("inputs"), after.files.get("inputs")
    return bool(was and now and was.sha256 != now.sha256) and not changed_facts(before, after)


def changed_conditions(before: Profile, after: Profile) -> list[str]:
    """Readings that moved by more than they do from one moment to the next."""
    pairs = {key: (before.device_state.get(key), after.device_state.get(key)) for key in _STATE_STEPS}
    return [
        f"{key} {was:.0f} -> {now:.0f}"
        for key, (was, now) in pairs.items()
        if isinstance(was, int | float)
        and isinstance(now, int | float)
        and abs(now - was) >= _STATE_STEPS[key]
    ]
