"""Profiling, comparing and invoking engines."""

import shutil

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import CompareStep
from tests.standins import trtexec
from tests.standins import trtexec_models as models


def invoke(jetson, engine, **arrays):
    np.savez(jetson.folder / "inputs.npz", **arrays)
    record = jetson.run(InvokeStep.of(model=engine, inputs=jetson.folder / "inputs.npz"))
    return dict(np.load(record.uri)), record.warnings


def fake_tool(jetson, name, script):
    path = jetson.folder / "bin" / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("version", trtexec.VERSIONS)
def test_every_version_gives_the_same_profile(jetson, version):
    jetson.trtexec.configure(version=version)
    profile = jetson.profile(jetson.compile(), runs=120, streams=4)
    # The stand-in charges 0.25 ms for each of five FP16 layers, and 0.05 ms for each transfer.
    assert profile.runs == 120
    assert (profile.latency_ms.median, profile.latency_ms.mean) == pytest.approx((1.35, 1.35), rel=0.002)
    assert profile.details == pytest.approx(
        {
            "gpu_compute_ms": 1.25,
            "host_to_device_ms": 0.05,
            "device_to_host_ms": 0.05,
            "enqueue_ms": 0.02,
            "gpu_memory_mb": 24,
            "throughput_qps": 1600,
        },
        rel=0.002,
    )
    assert profile.load_ms == 20 and profile.peak_memory_mb > 1
    assert profile.slowest_layers[0].to_dict() == {
        "name": "conv0",
        "op_type": "CaskConvolution",
        "compute_unit": "GPU",
        "ms": pytest.approx(0.5 * 1.35 / 1.5, rel=0.002),  # the layers add up to 1.5 ms, scaled to the median
    }
    assert profile.layers_by_compute_unit == {"GPU": 5}
    assert profile.settings["shapes"] == {"image": [2, 3, 8, 8]}


def test_a_comparison_names_the_layer_that_an_engine_gained(jetson):
    slower = jetson.compile(model=models.classifier(jetson.folder / "more.onnx", more=["Sigmoid"]))
    result = jetson.run(CompareStep.of(baseline=jetson.compile(), candidate=slower, processes=4, settle_s=0))
    assert (result.verdict, result.ratio) == ("slower", pytest.approx(1.6 / 1.35, rel=0.01))
    assert "Sigmoid" in [change.op_type for change in result.layer_changes]


def test_a_jetsons_power_mode_clock_heat_and_power_are_recorded(jetson):
    fake_tool(jetson, "nvpmodel", "printf 'NV Power Mode: 25W\\n1\\n'")
    line = "RAM 1/2MB GR3D_FREQ {}%@[{}] gpu@{}C VDD_IN {}mW/1mW"
    lines = [line.format(0, 306, 40, 4000), line.format(99, 918, 55.5, 12000)]
    fake_tool(jetson, "tegrastats", f"echo '{lines[0]}'; echo '{lines[1]}'; exec sleep 60")
    state = jetson.profile(jetson.compile(), layers=False).device_state
    expected = {"power_mode": "25W", "gpu_clock_mhz": 918, "gpu_temperature_c": 55.5, "power_w": 12}
    assert state.items() >= expected.items()


def test_a_desktop_gpus_throttling_is_a_warning(jetson):
    rows = "uuid, temperature.gpu, clocks_event_reasons.active\\nGPU-0, 88, 0x20\\n"
    fake_tool(jetson, "nvidia-smi", f"printf '{rows}'; exec sleep 60")
    profile = jetson.profile(jetson.compile(), layers=False)
    assert profile.device_state["gpu_temperature_c"] == 88
    assert "the GPU was throttled during the measurement: heat" in profile.warnings


@pytest.mark.parametrize("version", trtexec.VERSIONS)
def test_outputs_are_exact_from_8_6_and_come_with_a_warning_before(jetson, version):
    jetson.trtexec.configure(version=version)
    images = np.load(jetson.data)["image"][:11]
    outputs, warnings = invoke(jetson, jetson.compile(precision="fp32"), image=images)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(jetson.model, options)
    expected = np.concatenate([session.run(None, {"image": part})[0] for part in (images[:8], images[8:])])
    np.testing.assert_allclose(outputs["scores"], expected, rtol=1e-5)
    exact = version != "8.2.1"
    assert np.array_equal(outputs["scores"], expected) == exact
    assert any("six significant digits" in warning for warning in warnings) != exact


@pytest.mark.parametrize("version", ["8.5.2", "8.6.2", "10.3.0"])
def test_integer_tensors_and_awkward_names_come_back_whole(jetson, version):
    jetson.trtexec.configure(version=version)
    nodes = [
        helper.make_node("Neg", ["ids:0"], ["a/b"]),
        helper.make_node("Abs", ["ids:0"], ["a_b"]),  # its raw file has the same name as that of a/b
        helper.make_node("Cast", ["ids:0"], ["$(bytes)"], to=TensorProto.UINT8),
    ]
    wide = [models.tensor(name, [1, 3], TensorProto.INT64) for name in ("ids:0", "a/b", "a_b")]
    outputs = [*wide[1:], models.tensor("$(bytes)", [1, 3], TensorProto.UINT8)]
    engine = jetson.compile(
        model=models.save(jetson.folder / "ids.onnx", nodes, wide[:1], outputs), shapes={}
    )
    found, _ = invoke(jetson, engine, **{"ids:0": np.array([[10, 44, 93]])})
    assert {name: (array.dtype.name, array.tolist()) for name, array in found.items()} == {
        "a/b": ("int64", [[-10, -44, -93]]),
        "a_b": ("int64", [[10, 44, 93]]),
        "$(bytes)": ("uint8", [[10, 44, 93]]),
    }


def test_reference_checks_the_engine_against_the_onnx_model(jetson):
    engine = jetson.compile(shapes={"image": [6, 3, 8, 8]})
    accuracy = jetson.run(InvokeStep.of(model=engine, inputs=jetson.data, reference=jetson.model)).accuracy
    assert accuracy.passed and accuracy.samples == 16 and 0 < accuracy.max_diff < 0.01


@pytest.mark.parametrize("change", [{"version": "10.7.0"}, {"gpu": "Thor"}, {"compute_capability": "7.2"}])
def test_an_engine_that_does_not_fit_is_refused_before_it_runs(jetson, change):
    engine = jetson.compile()
    checks = jetson.trtexec.calls("--loadInputs")
    trtexec.install(jetson.folder / "bin", **change)
    with pytest.raises(InputError, match=r"was built for TensorRT 10\.3\.0 on Orin.*does not fit"):
        jetson.profile(engine)
    assert jetson.trtexec.calls("--loadInputs") == checks


def test_options_that_an_engine_cannot_honour_are_refused(jetson):
    engine = jetson.compile()
    for options, cause in [
        ({"shapes": {"image": [9, 3, 8, 8]}}, "the engine was built for"),
        ({"threads": 2}, "threads does not apply"),
        ({"target": "cpu"}, "built for the GPU"),
    ]:
        with pytest.raises(InputError, match=cause):
            jetson.profile(engine, **options)


def test_an_engine_file_from_elsewhere_is_profiled_or_its_failure_explained(jetson):
    file = shutil.copy(jetson.compile().uri, jetson.folder / "elsewhere.plan")
    with pytest.raises(InputError, match="trtexec guessed 1x3x8x8"):
        jetson.profile(file)
    profile = jetson.profile(file, shapes={"image": [4, 3, 8, 8]})
    assert profile.latency_ms.median == pytest.approx(1.35, rel=0.01)
    assert "built elsewhere" in profile.warnings[0]
    with pytest.raises(InputError, match="does not list any inputs"):
        jetson.run(InvokeStep.of(model=file, inputs=jetson.data))
    jetson.trtexec.configure(version="10.7.0")
    with pytest.raises(InputError, match="built by another version of TensorRT"):
        jetson.profile(file)
    (jetson.folder / "junk.engine").write_text("junk")
    with pytest.raises(InputError, match="not an engine"):
        jetson.profile(jetson.folder / "junk.engine")
