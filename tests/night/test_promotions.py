"""What ``promote`` refuses, what it leaves, and which command a night offers."""

from pathlib import Path

import pytest

from airflow_edge_provider.night.cells import CellsStep
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.records import Pin, parse_record
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.report import formats
from airflow_edge_provider.report.attention import promote_commands
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from airflow_edge_provider.store.baselines import Baselines
from airflow_edge_provider.store.files import key_of
from tests.support import models
from tests.support.cells import QUICK, artifact_of, cell, night_record, run_step

LAX = {"min_agreement": 0, "min_cosine": 0}


def stored_file(store, artifact):
    blob = artifact.files["model"]
    return Path(store.location) / key_of(blob, blob.parts[0])


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])])
@pytest.mark.parametrize("damaged", ["source", "build"])
def test_an_artifact_whose_file_is_gone_or_changed_is_refused(store, tmp_path, cnn, cli, damage, damaged):
    source, build = artifact_of(store, cnn), artifact_of(store, models.cnn(tmp_path / "b.onnx", seed=1))
    ran = cell(variant="int8", artifact_id=build.id, sha256=build.sha256, source_sha256=source.sha256)
    store.put(night_record(store, [ran]))
    broken = {"source": source, "build": build}[damaged]
    path = stored_file(store, broken)
    path.chmod(0o644)
    damage(path)
    assert f"{broken.id} cannot be a baseline" in cli("promote", source.id, "--force", code=1).stderr
    assert list(Baselines(store).histories()) == []


@pytest.mark.parametrize("kept_bytes", [0, 40])
def test_a_truncated_promotion_is_named_and_never_skipped(store, cnn, cli, kept_bytes):
    Baselines(store).append(cell(), Pin(artifact_id=artifact_of(store, cnn).id), "test")
    (path,) = Path(store.location).rglob("baselines/*/promotion-*.json")
    path.chmod(0o644)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert f"{path.name} is damaged" in cli("promote", "--history", code=1).stderr


def test_the_command_for_an_int8_cell_accepts_the_whole_change(store, tmp_path, images, cli):
    def night(layers):
        source = artifact_of(store, models.cnn(tmp_path / "net.onnx", layers=layers, channels=16))
        int8 = run_step(QuantizeStep.of(model=source, calibration=images, recipe="static", **LAX), store)
        options = QUICK | LAX | {"validation": str(images)}
        specs = [
            {"model": "net", "device": "board", "variant": v, "options": options} for v in ("fp32", "int8")
        ]
        cells = run_step(CellsStep.of(cells=specs, models=[source, int8]), store).cells
        return source, int8, run_step(NightStep.of(cells=cells), store)

    *_, first = night(layers=1)
    source, int8, red = night(layers=3)
    command = f"edgebench promote {source.id}"
    assert promote_commands(red.cells, red.cells[1]) == promote_commands(red.cells) == [command]
    assert red.summary.endswith(f"{command} --store {store.location}")
    assert f"\n    {command}\n" in formats.render(red, "md")
    stored = red.to_dict()
    for old in (stored, *stored["cells"]):
        old.pop("coded_warnings", None), old.pop("promote_id", None)
    assert promote_commands(parse_record(stored).cells) == [command]

    def accepted(record):
        return [bool(Baselines(store).accepted(ran, record.id)) for ran in record.cells]

    assert accepted(first) == accepted(red) == [False, False]
    left = cli("promote", int8.id).stderr
    assert f"still on the old baseline: net fp32 on board; `{command} --store " in left
    assert accepted(red) == [False, True]
    assert "still on" not in cli(*command.split()[1:]).stderr
    assert accepted(red) == [True, True]
    cli("promote", source.id, "--undo", "--variant", "fp32")
    assert accepted(red) == [False, True]


@pytest.mark.parametrize(
    ("found", "fields", "commands"),
    [
        (["slower"], {}, ["edgebench promote a"]),
        (["answers_changed"], {}, ["edgebench promote a"]),
        (["slower", "unverified"], {"verified": False}, ["edgebench promote a --force"]),
        (["budget"], {}, []),
        (["slower", "budget"], {}, []),
        (["device_changed"], {}, []),
        (["slower"], {"baseline_id": "named by its task"}, []),
    ],
)
def test_a_command_is_offered_only_where_it_helps(found, fields, commands):
    ran = cell(artifact_id="a", findings=[finding(kind, "why") for kind in found], **fields)
    assert promote_commands([ran]) == commands
