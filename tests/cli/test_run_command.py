import json
import re
from pathlib import Path

from tests.support.cells import QUICK

MODULE = """
import gc
import numpy

def images():
    assert gc.isenabled()
    return numpy.load({path!r})

def broken(outputs, labels):
    raise SystemExit("the metric gave up")
"""


def write_fleet(folder, cnn, images, **more):
    folder.mkdir()
    (folder / "beside.py").write_text(MODULE.format(path=str(images)))
    models = {"café": {"source": str(cnn), "validation": "beside:images"}}
    devices = {"büro": {"device": "local", "variants": {"fp32": {}, **more}}}
    (folder / "fleet.yaml").write_text(json.dumps({"defaults": QUICK, "models": models, "devices": devices}))
    return folder / "fleet.yaml"


def test_run_takes_any_name_finds_code_beside_the_file_and_keeps_the_log(cli, tmp_path, cnn, images):
    fleet = write_fleet(tmp_path / "fleets", cnn, images, crashing={"metric": "beside:broken"})
    (tmp_path / "beside.py").write_text("raise ImportError('the working folder comes second')")
    done = cli("run", fleet, "--json", code=1)
    cells = json.loads(done.stdout)["cells"]
    assert [(cell["model"], cell["status"]) for cell in cells] == [("café", "ok"), ("café", "failed")]
    assert "the metric gave up" in Path(re.search(r"tasks' log is (\S+)", done.stderr)[1]).read_text()


def test_airflow_finds_the_same_code(tmp_path, cnn, images, monkeypatch):
    from airflow_edge_provider.data.functions import load_function
    from airflow_edge_provider.fleet import fleet_dag

    monkeypatch.syspath_prepend(tmp_path)  # so that the path is put back afterwards
    fleet_dag(write_fleet(tmp_path / "fleets", cnn, images))
    assert list(load_function("beside:images")()) == ["image"]
