"""What every runtime in the catalog must do, and that a new one needs only its entry there."""

import pkgutil
import subprocess
import sys

import numpy as np
import pytest

from airflow_edge_provider.devices import channel
from airflow_edge_provider.devices.address import KINDS
from airflow_edge_provider.devices.channel import agent_sources
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.options import applies_to
from airflow_edge_provider.records import DeviceInfo, Invocation, Profile
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import CompareStep, ProfileStep
from tests.standins.tflite_models import WEIGHTS, WIDTH, write_tflite
from tests.standins.toy_runtime import TOY
from tests.steps.genai.conftest import tiny  # noqa: F401
from tests.steps.tensorrt.conftest import jetson  # noqa: F401
from tests.support import models
from tests.support.airflow_home import REPO

QUICK = {"runs": 10, "processes": 1, "settle_s": 0}
every_runtime = pytest.mark.parametrize("name", [*catalog.RUNTIMES, TOY.name])

FLEET = """
retries: 0
defaults: {runs: 10, processes: 1, settle_s: 0, threads: 1}
models:
  net: {source: net.onnx, validation: images.npz}
devices:
  toy: {device: local, runtime: toy}
  usual: {device: local, variants: [fp32]}
"""
DAG = """
from airflow_edge_provider.fleet import fleet_dag
from airflow_edge_provider.options import applies_to
from airflow_edge_provider.runtimes import catalog
from tests.standins.toy_runtime import TOY

catalog.RUNTIMES["toy"] = TOY
dag = fleet_dag("fleet.yaml")
"""


@pytest.fixture(autouse=True)
def _with_toy(monkeypatch):
    monkeypatch.setitem(catalog.RUNTIMES, TOY.name, TOY)
    channel.agent_archive.cache_clear()  # a process packs the agent once
    yield
    channel.agent_archive.cache_clear()


def onnx_models(folder, request):
    files = [models.cnn(folder / f"{seed}.onnx", seed=seed) for seed in range(2)]
    return *files, files[0], models.images(folder / "data.npz", samples=4)


def engines(folder, request):
    board = request.getfixturevalue("jetson")
    return board.compile(precision="fp32"), board.compile(precision="fp16"), board.model, board.data


def tflite_models(folder, request):
    nodes = [
        models.helper.make_node("Gemm", ["pixels:0", "weights"], ["product"], transB=1),
        models.helper.make_node("Tanh", ["product"], ["scores"]),
    ]
    ends = ([models.tensor(name, [1, WIDTH])] for name in ("pixels:0", "scores"))
    reference = models.save(folder / "reference.onnx", nodes, *ends, {"weights": WEIGHTS})
    np.save(folder / "data.npy", np.random.default_rng(0).normal(size=(4, WIDTH)).astype(np.float32))
    other = write_tflite(folder / "other.tflite", ["FULLY_CONNECTED"])
    return write_tflite(folder / "net.tflite"), other, reference, folder / "data.npy"


def language_models(folder, request):
    built = request.getfixturevalue("tiny")
    return built.fp32, built.int4, built.fp32_folder, built.text


# By format: a model, another with the same inputs, the first's reference, and data for them.
EXAMPLES = {"onnx": onnx_models, "tensorrt": engines, "tflite": tflite_models, "genai": language_models}


@every_runtime
def test_an_entry_names_what_exists(name):
    entry = catalog.RUNTIMES[name]
    assert entry.name == name and f"drivers/{name}/driver.py" in agent_sources()
    assert entry.default_variants and set(entry.default_variants) <= entry.precisions.keys()
    for model_format in entry.formats:
        assert catalog.reader_of(model_format.name, name) is entry
        names = [model_format.file_name, *(f"a{suffix.upper()}" for suffix in model_format.suffixes)]
        assert {catalog.format_of(file) for file in names} == {model_format.name}
    for build in entry.builds.values():
        step = pkgutil.resolve_name(build.step)
        assert pkgutil.resolve_name(build.operator).step_class is step
        assert {*build.tied_by, build.only_with or "model"} <= step.model_fields.keys()
        assert step.uses_device == (build.place != "worker" or build.name in KINDS)  # a service is a device


@every_runtime
def test_a_runtime_refuses_with_a_remedy(name):
    runtime = load_runtime(name)
    with pytest.raises(InputError, match=f"bare has no usable {runtime.title}") as missing:
        runtime.installed(DeviceInfo(name="bare"))
    assert "install" in missing.value.remedy
    refused = [option for option, field in InvokeStep.model_fields.items() if not applies_to(field, name)]
    assert ("streams" in refused, "shapes" in refused) == (name != "tensorrt", name == "genai")
    for option in refused:
        with pytest.raises(InputError, match=f"{option} does not apply to {runtime.title}"):
            runtime.refuse(InvokeStep.model_construct(model="m", **{option: 2}))


@every_runtime
def test_a_runtime_profiles_compares_and_invokes(name, run_step, store, tmp_path, request):
    model_format = catalog.RUNTIMES[name].formats[0].name
    model, other, reference, data = EXAMPLES[model_format](tmp_path, request)

    profile = run_step(ProfileStep.of(model=model, runtime=name, **QUICK))
    assert (profile.format, profile.runs, profile.processes) == (model_format, 10, 1)
    assert profile.latency_ms.median > 0 and profile.peak_memory_mb > 0 and profile.layers_by_compute_unit
    assert list(profile.device.runtimes) == [name]
    assert profile.device.runtimes[name].version in load_runtime(name).summarize(
        profile.device.runtimes[name]
    )
    assert profile.settings.get("runtime") == ("toy" if name == "toy" else None)
    assert ("TOY" in profile.layers_by_compute_unit) == (name == "toy")

    comparison = run_step(
        CompareStep.of(baseline=other, candidate=model, runtime=name, layers=False, **QUICK)
    )
    baseline = store.get(comparison.baseline_profile_id, Profile)
    assert comparison.sha256 == profile.sha256 != baseline.sha256
    assert comparison.ratio > 0 and baseline.settings == profile.settings

    invocation = run_step(InvokeStep.of(model=model, reference=reference, inputs=data, runtime=name))
    accuracy = invocation.accuracy
    assert accuracy.verified and (accuracy.agreement if name == "genai" else accuracy.cosine) > 0.9999


@pytest.mark.parametrize(
    ("runtime", "cause", "remedy"),
    [
        ("litert", "the runtime litert does not read onnx models", "use onnxruntime or toy"),
        ("toi", "there is no runtime 'toi'", "toy"),
    ],
)
def test_a_runtime_that_cannot_run_the_model_is_refused(runtime, cause, remedy, cnn, run_step):
    with pytest.raises(InputError, match=cause) as refusal:
        run_step(ProfileStep.of(model=cnn, runtime=runtime))
    assert remedy in refusal.value.remedy


def test_importing_the_catalog_imports_no_runtime():
    code = "import sys, airflow_edge_provider.runtimes.catalog; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [module for module in loaded if ".runtimes." in module] == [
        "airflow_edge_provider.runtimes.catalog"
    ]
    assert not {"numpy", "onnx", "pydantic"} & set(loaded)


@pytest.mark.system
def test_a_night_runs_one_onnx_file_on_two_runtimes(airflow, store):
    models.cnn(airflow.dags / "net.onnx")
    models.images(airflow.dags / "images.npz", samples=4)
    (airflow.dags / "fleet.yaml").write_text(FLEET)
    airflow.add_dag(DAG)
    airflow.env["PYTHONPATH"] = str(REPO)

    night = airflow.test("edgebench_fleet").assert_green().xcom("gate")
    cells = {cell["device"]: cell for cell in night["cells"]}
    assert night["status"] == "passed" and cells["toy"]["sha256"] == cells["usual"]["sha256"]
    for device, runtime, unit in (("toy", "toy", "TOY"), ("usual", "onnxruntime", "CPU")):
        cell = cells[device]
        assert (cell["status"], cell["verified"], cell["pinned"]) == ("ok", True, True)
        assert list(store.get(cell["profile_id"], Profile).layers_by_compute_unit) == [unit]
        assert list(store.get(cell["invocation_id"], Invocation).device.runtimes) == [runtime]
