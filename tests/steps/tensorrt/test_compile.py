import numpy as np
import onnx
import pytest

from airflow_edge_provider.errors import InputError, JobError, RejectedError
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.runtimes.tensorrt.calibration import parse_cache
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.tensorrt.step import TensorrtStep
from tests.standins import trtexec
from tests.standins import trtexec_models as models


def built_precision(engine):
    with open(engine.uri, "rb") as stream:
        return stream.readline().split(b'"precision": "')[1][:4].decode()


@pytest.mark.parametrize("version", trtexec.VERSIONS)
def test_the_same_arguments_build_fp16_and_int8_on_every_version(jetson, version):
    jetson.trtexec.configure(version=version, needs_workspace_mb=200)
    options = {"calibration": jetson.data, "validation": jetson.data, "workspace_mb": 256}
    half, int8 = jetson.compile(**options), jetson.compile(precision="int8", **options)
    assert (built_precision(half), built_precision(int8)) == ("fp16", "int8")
    assert 0 < half.accuracy.max_diff < int8.accuracy.max_diff
    assert int8.verified and int8.accuracy.passed and int8.accuracy.samples == 8  # the others calibrated
    assert half.details["built_for"]["version"] == version
    assert [spec.dtype for spec in (*half.input_specs, *half.output_specs)] == ["float32", "float32"]
    assert len(jetson.trtexec.calls("--loadInputs")) == 3  # batches of eight: two for FP16, one for INT8


def test_fp16_on_11_converts_a_model_with_external_weights(jetson):
    jetson.trtexec.configure(version="11.1.0")
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    model = models.classifier(jetson.folder / "big.onnx", **external)
    engine = jetson.compile(model=model, validation=jetson.data)
    assert built_precision(engine) == "fp16" and engine.accuracy.passed
    assert built_precision(jetson.compile(model=model, precision="fp32")) == "fp32"


def test_a_plain_shape_fixes_the_engines_tensors_and_is_harmless_for_a_static_model(jetson):
    engine = jetson.compile(shapes={"image": [2, 3, 8, 8]})
    assert (engine.input_specs[0].shape, engine.output_specs[0].shape) == ([2, 3, 8, 8], [2, 4])
    jetson.compile(
        model=models.classifier(jetson.folder / "fixed.onnx", batch=1), shapes={"image": "1x3x8x8"}
    )
    assert not any("Shapes" in flag for flag in jetson.builds[-1])


def test_shapes_may_be_grouped_as_trtexec_groups_them():
    ends = {"min": [1, 2], "opt": [2, 2], "max": [4, 2]}
    grouped = TensorrtStep.of(model="m.onnx", shapes={end: {"x": shape} for end, shape in ends.items()})
    assert grouped.shapes["x"].model_dump() == ends


def test_engines_are_cached_by_model_options_version_and_gpu(jetson):
    first, again = jetson.compile(validation=jetson.data), jetson.compile(validation=jetson.data)
    assert (first.cached, again.cached) == (False, True)
    assert (again.sha256, again.accuracy) == (first.sha256, first.accuracy)
    assert len(jetson.trtexec.calls("--loadInputs")) == 2
    assert not jetson.compile(trtexec_args=["--noTF32"]).cached
    assert not jetson.compile(model=models.classifier(jetson.folder / "other.onnx", seed=1)).cached
    jetson.trtexec.configure(version="10.3.1")
    assert not jetson.compile().cached
    trtexec.install(jetson.folder / "bin", "10.3.1", gpu="Thor", compute_capability="11.0")
    assert not jetson.compile().cached
    assert len(jetson.builds) == 5


def test_the_timing_cache_stays_on_the_device_and_outlives_a_failed_build(jetson):
    jetson.compile()
    jetson.trtexec.configure(fault="no_engine")
    with pytest.raises(JobError, match=r"passed but did not write model\.engine"):
        jetson.compile(precision="fp32")
    jetson.trtexec.configure(fault=None)
    jetson.compile(precision="fp32")
    (cache,) = jetson.folder.glob("device/files/tensorrt-timing-*/timing.cache")
    assert cache.read_text().split() == ["tactics", "tactics"]


def test_scales_from_a_cache_are_unverified_until_the_engine_is_checked(jetson):
    cache = models.calibration_cache(jetson.folder / "scales.cache", jetson.model)
    engine = jetson.compile(precision="int8", calibration_cache=cache)
    assert not engine.verified and "unverified" in engine.warnings[-1]
    checked = jetson.compile(precision="int8", calibration_cache=cache, validation=jetson.data)
    assert checked.verified and checked.warnings == [] and checked.sha256 == engine.sha256


def test_beside_calibration_data_a_cache_is_passed_over_on_11_with_a_warning(jetson):
    jetson.trtexec.configure(version="11.0.0")
    cache = models.calibration_cache(jetson.folder / "scales.cache", jetson.model)
    engine = jetson.compile(precision="int8", calibration_cache=cache, calibration=jetson.data)
    assert engine.verified and "reads no calibration cache" in str(engine.warnings)


def test_an_engine_with_wrong_outputs_is_rejected_and_never_shown_as_verified(jetson):
    jetson.trtexec.configure(fault="wrong_outputs")
    with pytest.raises(RejectedError, match="does not match its reference"):
        jetson.compile(precision="int8", calibration=jetson.data, validation=jetson.data)
    assert not jetson.store.latest_artifact(["tensorrt"]).verified


def test_int8_is_checked_on_the_held_out_samples_and_a_bare_qdq_file_has_no_verdict(jetson):
    engine = jetson.compile(precision="int8", calibration=jetson.data)
    quantized = jetson.store.find(engine.parents[0])
    assert quantized.details["qdq"] and engine.verified and "checked_by" in engine.details
    assert engine.accuracy.samples == len(quantized.details["held_out"])
    assert not jetson.compile(model=quantized.uri, precision="int8").verified


def test_int8_on_the_dla_gets_a_scale_for_every_tensor_instead_of_qdq(jetson):
    engine = jetson.compile(precision="int8", calibration=jetson.data, dla_core=1)
    assert engine.details["layers_by_compute_unit"] == {"DLA": 1, "GPU": 2}
    with open(engine.build["options"]["calibration_cache"]) as stream:
        scales = parse_cache(stream.read(), "cache").scales
    assert set(scales) == {"image", *(node.output[0] for node in onnx.load(jetson.model).graph.node)}
    calibrated_on = np.delete(np.load(jetson.data)["image"], engine.details["held_out"], axis=0)
    assert scales["image"] == pytest.approx(abs(calibrated_on).max() / 127)
    profile = jetson.profile(engine)
    assert profile.layers_by_compute_unit == {"DLA": 1, "GPU": 2}
    assert profile.settings["target"] == "dla" and "--useDLACore=1" in jetson.trtexec.calls()[-1]


def test_a_dla_engine_that_fell_back_wholly_says_so(jetson):
    ends = [models.tensor("x", [1, 4])], [models.tensor("y", [1, 4])]
    model = models.save(jetson.folder / "soft.onnx", [onnx.helper.make_node("Softmax", ["x"], ["y"])], *ends)
    assert "no layer runs on the DLA" in jetson.compile(model=model, shapes={}, dla_core=0).warnings[0]
    with pytest.raises(JobError, match="GPU fallback is not enabled"):
        jetson.compile(model=model, shapes={}, dla_core=0, gpu_fallback=False)


def test_plugins_travel_with_the_engine_and_a_record_rebuilds_without_the_users_files(jetson):
    jetson.trtexec.configure(version="8.2.1")
    plugin = jetson.folder / "lib fancy.so"
    plugin.write_text("Fancy")
    model = models.classifier(jetson.folder / "fancy.onnx", more=["my.Fancy"])
    cache = models.calibration_cache(jetson.folder / "scales.cache", model)
    old = jetson.compile(model=model, plugins=[plugin], precision="int8", calibration_cache=cache)
    for file in (plugin, model, cache):
        file.unlink()
    jetson.trtexec.configure(version="10.3.0")
    new = jetson.run(TensorrtStep.of(model=old.parents[0], **old.build["options"]))
    assert load_runtime("tensorrt").fits(new, new.device) and not load_runtime("tensorrt").fits(
        old, new.device
    )
    assert jetson.run(InvokeStep.of(model=new)).output_specs[0].shape == [2, 4]


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"fault": "killed"}, {}, "too little memory"),
        ({"fault": "out_of_memory"}, {}, "ran out of memory"),
        ({"needs_workspace_mb": 64}, {"workspace_mb": 1}, "too little memory.*node conv0"),
        ({"dla_cores": 0}, {"dla_core": 0}, "no such DLA core"),
        ({}, {"trtexec_args": ["--nonsense"]}, "Unknown option: --nonsense"),
    ],
)
def test_a_failed_build_is_reported_by_its_cause(jetson, settings, options, cause):
    jetson.trtexec.configure(**settings)
    with pytest.raises((InputError, JobError), match=cause):
        jetson.compile(**options)


def test_the_command_names_an_unsupported_node_and_points_to_the_whole_log(jetson, cli):
    model = models.classifier(jetson.folder / "fancy.onnx", more=["my.Fancy"])
    error = cli("compile", "tensorrt", model, "--shapes", "image=1x3x8x8", code=2).stderr
    assert "node 2 'fancy2': Fancy is an unsupported operator" in error
    with open(error.split()[-1]) as log:
        assert "--- Begin node ---" in log.read()


def test_the_command_takes_a_range_and_extra_flags(jetson, cli):
    shapes = '{"image": {"min": "1x3x8x8", "opt": "2x3x8x8", "max": "4x3x8x8"}}'
    flags = ["--shapes", shapes, "--trtexec-args=--noTF32", "--dla-core", 0, "--tensorrt-version", 10.3]
    engine = cli.json("compile", "tensorrt", jetson.model, *flags)
    assert (engine["format"], engine["precision"]) == ("tensorrt", "fp16")
    assert {"--noTF32", "--maxShapes=image:4x3x8x8", "--useDLACore=0"} <= set(jetson.builds[0])


def test_calibration_on_random_data_is_a_failure_although_trtexec_passes(jetson):
    jetson.trtexec.configure(fault="ignores_cache")
    cache = models.calibration_cache(jetson.folder / "scales.cache", jetson.model)
    with pytest.raises(InputError, match="calibrated on random data"):
        jetson.compile(precision="int8", calibration_cache=cache)
