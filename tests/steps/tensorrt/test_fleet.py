"""The fleet DAG, deferred, over real SSH, on one device for each version of TensorRT."""

import textwrap

import pytest

from airflow_edge_provider.fleet.config import load_fleet
from airflow_edge_provider.records import Artifact, Profile
from airflow_edge_provider.store import Store
from tests.standins import trtexec
from tests.standins import trtexec_models as models
from tests.support.environments import environment

FLEET = """
project: jetsons
retries: 0
defaults: {processes: 1, runs: 50, settle_s: 0}
models:
  net:
    source: net.onnx
    calibration: calibration.npz
    validation: validation.npz
    shapes: {image: {min: [1, 3, 8, 8], opt: [2, 3, 8, 8], max: [16, 3, 8, 8]}}
devices:
  nano:   {device: nano, runtime: tensorrt, variants: [fp16, int8]}
  xavier: {device: xavier, runtime: tensorrt, variants: {fp16: {}, dla: {precision: int8, dla_core: 0}}}
  orin:   {device: orin, runtime: tensorrt, tensorrt_version: 10.3, streams: 2}
  thor:   {device: thor, runtime: tensorrt, variants: [fp16, int8]}
"""
DEVICES = dict(zip(("nano", "xavier", "orin", "thor"), trtexec.VERSIONS, strict=True))
# The stand-in's price for each of five layers, and for the two transfers.
MEDIAN_MS = {"fp16": 1.35, "int8": 0.85}


@pytest.mark.system
def test_one_night_on_every_version(airflow, sshd, tmp_path):
    models.classifier(airflow.dags / "net.onnx")
    models.images(airflow.dags / "calibration.npz", 32)
    models.images(airflow.dags / "validation.npz", seed=2)
    (airflow.dags / "fleet.yaml").write_text(FLEET)
    airflow.add_dag("from airflow_edge_provider.fleet import fleet_dag\n\ndag = fleet_dag('fleet.yaml')")
    boards = []
    for name, version in DEVICES.items():
        path = trtexec.install(tmp_path / name / "bin", version).path
        boards.append(sshd.device(tmp_path / name / "work", python=environment("3.8"), trtexec_path=path))
        airflow.env |= boards[-1].connection(name)

    run = airflow.test("edgebench_jetsons").assert_green()
    night, store = run.xcom("gate"), Store(str(tmp_path / "store"), "jetsons")
    assert (night["status"], len(night["cells"])) == ("passed", 7)
    assert "DEFERRED" in run.output.upper() and not any(board.jobs() for board in boards)
    for cell in night["cells"]:
        engine, profile = store.get(cell["artifact_id"], Artifact), store.get(cell["profile_id"], Profile)
        assert (cell["status"], cell["verified"]) == ("ok", True)
        assert 0.99 < cell["cosine"] < 1
        assert engine.details["built_for"]["version"] == DEVICES[cell["device"]]
        assert profile.settings["shapes"] == {"image": [2, 3, 8, 8]}
        assert ("DLA" in profile.layers_by_compute_unit) == (cell["variant"] == "dla")
        assert set(profile.layers_by_compute_unit) <= {"GPU", "DLA"}
        if cell["variant"] != "dla":
            assert cell["median_ms"] == pytest.approx(MEDIAN_MS[cell["variant"]], rel=0.01)


def test_a_models_ranges_and_cache_reach_only_the_builds_that_take_them(tmp_path):
    text = """
    models:
      net:
        source: net.onnx
        calibration_cache: scales.cache
        shapes: {image: {min: [1, 3], opt: [2, 3], max: [8, 3]}}
    devices:
      orin: {device: orin, runtime: tensorrt, variants: [fp16, int8]}
      pi: {device: pi, runtime: litert}
    """
    (tmp_path / "fleet.yaml").write_text(textwrap.dedent(text))
    fleet = load_fleet(tmp_path / "fleet.yaml")
    fp16, int8 = fleet.devices["orin"].cells
    assert "calibration_cache" not in fp16.build.options
    assert int8.build.options["calibration_cache"] == str(tmp_path / "scales.cache")
    assert fp16.build.options["shapes"]["image"]["max"] == [8, 3]
    for options in (fleet.exports["net"], fleet.devices["pi"].cells[0].build.options, fp16.options):
        assert options["shapes"] == {"image": [2, 3]}
