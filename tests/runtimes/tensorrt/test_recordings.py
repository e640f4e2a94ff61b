"""The parsers against real output of trtexec, tegrastats and nvidia-smi, kept outside the repository."""

import statistics
from collections import Counter

import pytest

from airflow_edge_provider.agent.drivers.tensorrt import failures, output
from airflow_edge_provider.runtimes.tensorrt import calibration, commands, layers, telemetry
from airflow_edge_provider.runtimes.tensorrt.shapes import ShapeRange
from tests.standins.recordings import RECORDINGS, needs_recordings

pytestmark = needs_recordings


def recorded(name):
    return (RECORDINGS / ("" if name.startswith("telemetry") else "trtexec") / name).read_text()


def near(value):
    return pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "version", "status", "gpu"),
    [
        ("failures/10.16.0-unsupported-op.log", "10.16.0", "FAILED", "NVIDIA RTX 6000 Ada Generation"),
        ("failures/8.2.3-stdout-only.log", "8.2.3", "FAILED", "NVIDIA GeForce GTX 1070"),
        ("help/10.16.1-help.txt", "10.16.1", None, None),
        ("help/8.6.1-help.txt", "8.6.1", "PASSED", None),
        ("logs/10.16.1-build-only-shapes-missing.log", "10.16.1", "PASSED", "NVIDIA H100 PCIe"),
        ("logs/10.16.1-layer-profile-no-summary.log", "10.16.1", "PASSED", "NVIDIA H100 PCIe"),
        ("logs/10.16.1-load-inputs.log", "10.16.1", "PASSED", "NVIDIA H100 PCIe"),
        ("logs/10.16.1-raw-dump.log", "10.16.1", "PASSED", "NVIDIA H100 PCIe"),
        ("logs/8.0.1-nano-build-profile.log", "8.0.1", "PASSED", "NVIDIA Tegra X1"),
        ("logs/8.2.3-load-profile-verbose.log", "8.2.3", "PASSED", "NVIDIA GeForce GTX 1070"),
        ("logs/8.2.4-load-layer-profile.log", "8.2.4", "PASSED", "NVIDIA GeForce RTX 3050 Ti Laptop GPU"),
    ],
)
def test_version_status_and_gpu(name, version, status, gpu):
    log = recorded(name)
    assert (output.version(log), output.status(log), output.gpu(log).get("name")) == (version, status, gpu)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("10.16.1-load-inputs", (12764.5, 0.0406494)),
        ("10.16.1-raw-dump", (12827.1, 0.0406494)),
        ("8.0.1-nano-build-profile", (19.8576, 0.823792)),
        ("8.2.3-load-profile-verbose", (6199.99, 0.0498657)),
        ("8.2.4-load-layer-profile", (105.134, 8.1098)),
    ],
)
def test_performance_summary(name, expected):
    figures = output.figures(recorded(f"logs/{name}.log"))
    assert (figures["qps"], figures["enqueue_ms"]) == expected


def test_build_figures_and_a_guessed_shape():
    log = recorded("logs/10.16.1-build-only-shapes-missing.log")
    figures = output.figures(log)
    assert (figures["build_s"], figures["engine_mb"], figures["build_gpu_memory_mb"]) == (
        8.05109,
        12.5765,
        13,
    )
    assert "enqueue_ms" not in figures
    assert output.guessed_shapes(log) == {"x": "1x1x28x28"}


def test_load_time_and_inference_memory():
    old = output.figures(recorded("logs/8.2.3-load-profile-verbose.log"))
    new = output.figures(recorded("logs/10.16.1-raw-dump.log"))
    assert (old["load_s"], old["gpu_memory_mb"]) == (0.529544, 15)
    assert (new["load_s"], new["gpu_memory_mb"]) == (0.0241994, 8)


def test_the_dla_heading_alone_places_no_layer_there():
    log = recorded("logs/8.0.1-nano-build-profile.log")
    assert {unit: len(names) for unit, names in layers.parse_placement(log).items()} == {"GPU": 26, "DLA": 0}
    assert output.figures(log)["build_s"] == 264.981


def test_where_inputs_came_from():
    assert output.loaded_inputs(recorded("logs/10.16.1-load-inputs.log")) == ["x"]
    assert output.random_inputs(recorded("logs/8.2.3-load-profile-verbose.log")) == ["x:0"]
    assert output.guessed_shapes(recorded("logs/10.16.1-raw-dump.log")) == {"x": "1x1x28x28"}


def test_raw_files():
    files = output.raw_files(recorded("logs/10.16.1-raw-dump.log"))
    assert [tuple(file.values()) for file in files] == [
        ("output", "z", "int64", [1], "z.output.1.int64.raw"),
        ("output", "y", "fp32", [1, 10], "y.output.1.10.fp32.raw"),
        ("input", "x", "fp32", [1, 1, 28, 28], "x.input.1.1.28.28.fp32.raw"),
    ]


def test_a_layer_profile_has_no_summary():
    assert "enqueue_ms" not in output.figures(recorded("logs/10.16.1-layer-profile-no-summary.log"))


def test_exported_profile_joins_its_layer_information():
    profile = layers.parse_profile(recorded("profile/rtx3090-resnet.profile.json"))
    info = layers.parse_layer_info(recorded("layerinfo/rtx3090-resnet.graph.json"))
    assert len(profile) == 103
    assert sum(ms for _, ms in profile) == near(12.3997)
    slowest = max(profile, key=lambda layer: layer[1])
    assert slowest == ("Conv__435 + resnet50/conv1_relu/Relu", 0.433152)
    assert [name for name, _ in info] == [name for name, _ in profile]
    table = layers.timed_layers(profile, layers.placed_layers(info, None), None)
    types = Counter(layer.op_type for layer in table)
    assert (types["CaskConvolution"], types["NoOp"], types["Reformat"]) == (53, 31, 13)
    assert layers.count_units(table) == {"GPU": 103}


def test_layer_information_with_and_without_detail():
    detailed = layers.parse_layer_info(recorded("layerinfo/10.16.1-detailed.json"))
    types = Counter(kind for _, kind in detailed)
    assert types == {"kgen": 4, "CaskConvolution": 2, "CaskPooling": 2, "gemm": 1}
    plain = layers.parse_layer_info(recorded("layerinfo/8.6.0-names-only.json"))
    assert [kind for _, kind in plain] == [None] * 15


def test_warm_up_rows_are_dropped():
    text = recorded("times/rtx3090-resnet.timing.json")
    every, timed = ([row["latencyMs"] for row in output.timed_runs(text, ms)] for ms in (0, 200))
    assert (len(every), statistics.mean(every)) == (263, near(12.2299))
    assert (len(timed), statistics.mean(timed), statistics.median(timed)) == (
        248,
        near(12.1952),
        near(12.1682),
    )


@pytest.mark.parametrize(
    ("name", "header", "count", "tensor", "scale"),
    [
        ("10.0.1-tiny", "TRT-100001-EntropyCalibration2", 3, "inputT0", 0.374632),
        ("8.6.0-yolov5", "TRT-8600-EntropyCalibration2", 197, "images", 0.00787209),
    ],
)
def test_calibration_caches(name, header, count, tensor, scale):
    text = recorded(f"calib/{name}.cache")
    cache = calibration.parse_cache(text, name)
    assert (cache.header, len(cache.scales), cache.scales[tensor]) == (header, count, near(scale))
    version = tuple(map(int, name.split("-")[0].split(".")))
    assert calibration.format_cache(cache.scales, version).split() == text.split()


def test_an_unsupported_operator_is_named_with_its_node():
    log = recorded("failures/10.16.0-unsupported-op.log")
    assert len(failures.errors(log)) == 8
    cause = failures.diagnose(log, 1).problem["cause"]
    assert "node 0 'CustomOpModel-N-0-AddScalar': AddScalar is an unsupported operator" in cause
    assert "Plugin not found" in cause


def test_a_failure_without_errors_gets_no_invented_cause():
    log = recorded("failures/8.2.3-stdout-only.log")
    assert failures.errors(log) == []
    assert (
        failures.diagnose(log, 1).problem["cause"] == "trtexec failed with exit code 1: it printed no error"
    )


@pytest.mark.parametrize("version", [(8, 6, 1), (10, 16, 1)])
def test_our_flags_are_in_the_real_help(version):
    text = recorded(f"help/{'.'.join(map(str, version))}-help.txt")
    ranges = {"x": ShapeRange.model_validate([1, 3])}
    flags = [
        *commands.build_flags(version, precision="int8", ranges=ranges, workspace_mb=64, dla_core=0),
        *commands.run_flags(version, 0),
        commands.streams_flag(version, 2),
        commands.plugin_flag(version),
    ]
    assert [flag for flag in flags if f"  {flag.partition('=')[0]}" not in text] == []


def test_tegrastats():
    text = recorded("telemetry/tegrastats-orin-nano.log")
    samples = telemetry.parse_tegrastats(text)
    assert len(samples) == 661
    assert samples[0] == (0, 1018, 49.593, 5.971)
    state, _ = telemetry.device_state({"tegrastats": text})
    assert state["peak_power_w"] >= state["power_w"] > samples[0].power_w


def test_nvidia_smi():
    text = "\n".join(recorded("telemetry/nvidia-smi-l40s.txt").splitlines()[1687:1689])
    (row,) = telemetry.parse_nvidia_smi(text)
    assert (row["pstate"], row["compute_cap"], int(row["clocks_event_reasons.active"], 16)) == (
        "P0",
        "8.9",
        0,
    )
    assert telemetry.device_state({"nvidia-smi": text}) == (
        {
            "gpu_driver": "595.80",
            "gpu_load_percent": 100,
            "gpu_temperature_c": 63,
            "power_w": 144.97,
            "peak_power_w": 144.97,
            "gpu_clock_mhz": 2520,
            "gpu_max_clock_mhz": 2520,
        },
        [],
    )
