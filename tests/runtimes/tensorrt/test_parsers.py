"""The parsers on synthetic text, written after trtexec's source and NVIDIA's formats."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_edge_provider.agent.drivers.tensorrt import output
from airflow_edge_provider.agent.drivers.tensorrt.failures import diagnose
from airflow_edge_provider.agent.drivers.tensorrt.installs import jetson_release
from airflow_edge_provider.errors import InputError, JobError
from airflow_edge_provider.records import TensorSpec
from airflow_edge_provider.runtimes.tensorrt import calibration, layers, telemetry, tensors

seeded = settings(derandomize=True, max_examples=50, deadline=None, database=None)
names = st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1, max_size=20)
STAMP = "[01/02/2026-03:04:05]"


def text_output(name, dimensions, body):
    return (
        f'[\n  {{ "name" : "{name}"\n  , "dimensions" : "{dimensions}"\n  , "values" : [ '.encode()
        + body
        + b" ]\n  }\n]\n"
    )


@pytest.mark.parametrize(
    ("digits", "version"), [("8502", "8.5.2"), ("100300", "10.3.0"), ("110401", "11.4.1")]
)
def test_versions_of_four_and_six_digits(digits, version):
    assert output.version(f"&&&& RUNNING TensorRT.trtexec [TensorRT v{digits}] # trtexec") == version


def test_figures_in_exponent_notation():
    log = f"{STAMP} [I] Throughput: 1.2e+06 qps\n{STAMP} [I] Enqueue Time: min = 0 ms, median = 9e-05 ms"
    assert output.figures(log) == {"qps": 1.2e6, "enqueue_ms": 9e-5}


def test_placement_on_the_console():
    lines = ["[TRT] --- Layers Running on DLA ---", "[TRT] [GpuLayer] a + b"]
    log = "".join(f"{STAMP} [I] {line}\n" for line in lines)
    assert layers.parse_placement(log) == {"GPU": ["a + b"], "DLA": []}


@seeded
@given(st.text())
def test_any_text_is_parsed_or_refused_cleanly(text):
    assert diagnose(text, 1).problem["remedy"]
    assert layers.parse_profile(text) == []
    assert telemetry.device_state({"tegrastats": text, "nvidia-smi": text, "nvpmodel": text})[1] == []
    with pytest.raises(InputError):
        calibration.parse_cache(text, "cache")


@seeded
@given(st.dictionaries(names.map(lambda name: f"{name}: {name}"), st.floats(0, 1e6, width=32), min_size=1))
def test_a_calibration_cache_survives_writing_and_reading(scales):
    assert calibration.parse_cache(calibration.format_cache(scales, (8, 5, 2)), "cache").scales == scales


@pytest.mark.parametrize("line", ["x: 3c00", "x: bc00f9f4", "x: 7fc00000", "x 3c00f9f4"])
def test_a_cut_or_impossible_scale_is_refused(line):
    with pytest.raises(InputError, match="no valid scale"):
        calibration.parse_cache(f"TRT-8600-EntropyCalibration2\n{line}", "cache")


@seeded
@given(names, st.floats(1e-9, 1e6))
def test_layer_names_need_no_escaping(name, ms):
    row = f'{{ "name" : "{name}", "timeMs" : 1, "averageMs" : {ms:g}, "percentage" : -nan }}'
    text = f'[\n  {{ "count" : 2 }}\n, {row}\n]'
    assert layers.parse_profile(text) == [(name, float(f"{ms:g}"))]


@seeded
@given(st.binary(min_size=1, max_size=30))
def test_uint8_outputs_written_as_characters(content):
    text = text_output("mask", len(content), b", ".join(bytes([byte]) for byte in content))
    spec = TensorSpec(name="mask", dtype="uint8", shape=[None])
    assert tensors.parse_text_outputs(text, [spec], (8, 5, 2))["mask"].tobytes() == content


def test_text_outputs_with_nan_infinity_and_a_quote_in_the_name():
    feed = tensors.parse_text_outputs(text_output('a"b', "2x2", b"nan, -nan, -inf, 1e-05"), [], (8, 2, 1))
    np.testing.assert_array_equal(feed['a"b'], np.float32([[math.nan, math.nan], [-math.inf, 1e-5]]))


def test_cut_text_outputs_are_an_error():
    with pytest.raises(JobError, match="wrote 0 values"):
        tensors.parse_text_outputs(text_output("y", "3", b"1, 2, 3")[:-12], [], (8, 2, 1))


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        ({}, "'x' is missing"),
        ({"x": np.zeros((1, 2))}, "is float64"),
        ({"x": np.zeros((1, 3), np.int64)}, r"takes int64 \[1, 2\]"),
        ({"x": np.full((1, 2), 2**40)}, "beyond int32"),
    ],
)
def test_inputs_that_trtexec_would_take_as_garbage_are_refused(tmp_path, feed, cause):
    spec = TensorSpec(name="x", dtype="int64", shape=[1, 2])
    with pytest.raises(InputError, match=cause):
        tensors.write_inputs(tmp_path / "inputs", [feed], [spec], {}, (8, 6, 2))


def test_a_skipped_tactic_is_not_blamed_for_a_later_failure():
    log = f"{STAMP} [W] [TRT] Skipping tactic: out of memory\n{STAMP} [E] Something else"
    assert diagnose(log, 1).problem["cause"] == "trtexec failed with exit code 1: Something else"


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (
            "CPU [3%@102,off] GR3D_FREQ 7%@76 GPU@28C PMIC@100C POM_5V_IN 920/900 POM_5V_GPU 0/0",
            (7, 76, 28, 0.92),
        ),
        ("SWAP 0/9MB GR3D_FREQ 0%@[114] GPU@42C VDD_IN 4552mW/4000mW VDD_SOC 1mW/1mW", (0, 114, 42, 4.552)),
        ("GR3D_FREQ 5% gpu@-256C VDD_IN 5000mW/1mW", (5, None, None, 5)),
        (
            "GR3D_FREQ 39%@[305,0] gpu@40.5C VDD_GPU_SOC 3000mW/1mW "
            "VDD_CPU_CV 400mW/1mW VIN_SYS_5V0 2000mW/1mW",
            (39, 305, 40.5, 5.4),
        ),
        ("GR3D_FREQ 1% GPU@30C GPU 1/0 CPU 2/0 SOC 3/0 CV 4/0 VDDRQ 5/0 SYS5V 6/0", (1, None, 30, 0.021)),
    ],
)
def test_tegrastats_of_each_board(tokens, expected):
    (sample,) = telemetry.parse_tegrastats(f"RAM 1/2MB (lfb 1x4MB) {tokens}")
    assert sample == expected


def test_nvidia_smi_reports_our_gpu_alone_and_its_throttling():
    text = (
        "uuid, utilization.gpu [%], power.draw [W], clocks_throttle_reasons.active\n"
        "GPU-a, 0 %, 20.0 W, 0x1\nGPU-b, 90 %, [N/A], 0x0000000000000020\nGPU-b, 0 %, [N/A], 0x1\nGPU-a, 3"
    )
    state, warnings = telemetry.device_state({"nvidia-smi": text}, "GPU-b")
    assert state == {"gpu_load_percent": 90}
    assert warnings == ["the GPU was throttled during the measurement: heat"]
    assert telemetry.device_state({"nvidia-smi": text}, None) == ({}, [])


def test_a_jetsons_release_and_unpinned_clock():
    assert jetson_release("# R36 (release), REVISION: 4.7, GCID: 1") == "36.4.7"
    state, warnings = telemetry.device_state({"gpu_clock_range_hz": [306, 1020]})
    assert state == {"gpu_clock_pinned": False}
    assert "jetson_clocks" in warnings[0]
