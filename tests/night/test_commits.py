"""Records carry their model's commit, and a regression names the commits between which it began."""

from types import SimpleNamespace

import pytest

from airflow_edge_provider.engine.workspace import Labels
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.records import Artifact, Profile
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.steps.commits import commit_of
from airflow_edge_provider.steps.measure.profile import CompareStep
from tests.support.cells import QUICK, cell, run_step
from tests.support.pages import Page, client_of
from tests.support.versions import classifier, commit_all


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo").mkdir()
    return tmp_path / "repo"


def test_only_what_git_tracks_has_a_commit(repo, tmp_path, monkeypatch):
    (repo / "tracked_nets").mkdir()
    (repo / "tracked_nets" / "__init__.py").write_text("raise SystemExit('it must not be imported')")
    model = classifier(repo / "-net*.onnx", 0)
    assert commit_of(str(model)) is None
    commit = commit_all(repo)
    monkeypatch.syspath_prepend(repo)
    assert commit_of(str(model)) == commit_of("tracked_nets.vision:build") == commit
    others = [
        classifier(repo / "untracked.onnx", 0),
        "s3://bucket/net.onnx",
        "models:/net@a",
        "absent:build",
        len,
    ]
    assert [commit_of(other if callable(other) else str(other)) for other in others] == [None] * 5
    classifier(model, 1)
    assert commit_of(str(model)) == f"{commit}-dirty"
    monkeypatch.setenv("PATH", str(tmp_path))  # no git
    assert commit_of(str(model)) is None


def test_a_given_commit_goes_before_the_repositorys_and_that_before_the_bundles(store, repo, tmp_path):
    from airflow_edge_provider.operators import ExportOnnxOperator

    def exported(model, **arguments):
        instance = SimpleNamespace(bundle_instance=SimpleNamespace(version="bundle"))
        return ExportOnnxOperator(task_id="export", model=model, **arguments).execute({"ti": instance})

    model, outside = classifier(repo / "net.onnx", 0), classifier(tmp_path / "outside.onnx", 1)
    commit = commit_all(repo)
    found = [exported(model, commit="given"), exported(model), exported(outside)]
    assert [record["commit"] for record in found] == ["given", commit, "bundle"]

    compared = run_step(
        CompareStep.of(baseline=model, candidate=outside, **QUICK), store, labels=Labels(commit="new")
    )
    assert compared.commit == store.get(compared.parents[0], Artifact).commit == "new"
    assert store.get(compared.baseline_profile_id, Profile).commit == commit


def test_a_cell_whose_build_failed_has_its_exports_commit(store, tmp_path):
    from airflow_edge_provider.fleet import fleet_dag
    from airflow_edge_provider.operators.gather import Gatherer
    from tests.operators.test_xcoms import context_of

    (tmp_path / "fleet.yaml").write_text(
        "models: {net: {source: net.onnx, calibration: data.npz}}\n"
        "devices: {board: {device: local, variants: [int8]}}"
    )
    dag = fleet_dag(tmp_path / "fleet.yaml")
    tasks = {(task_id, -1): ("failed", None) for task_id in dag.task_dict}
    tasks["net.export", -1] = ("success", {"commit": "c0ffee"})
    (only,) = Gatherer(dag.get_task("report"), context_of(tasks), store).fleet_cells()
    assert (only.status, only.commit) == ("failed", "c0ffee")


def ran(commit, file, baseline="base", kind=None, **fields):
    findings = [finding(kind, "it is worse")] if kind else []
    hashes = {"sha256": file, "baseline_sha256": baseline, "artifact_id": file}
    return cell(commit=commit, findings=findings, **hashes, **fields)


def test_a_regression_names_its_last_good_and_first_bad_commits_in_the_summary_and_the_pages(store):
    commits = [letter * 40 for letter in "abcd"]
    for commit, file, kind in zip(
        commits, ("base", "base", "bad", "worse"), (None, None, "larger", "larger"), strict=True
    ):
        last = run_step(NightStep.of(cells=[ran(commit, file, kind=kind)]), store)
    (found,) = last.cells[0].findings
    assert (found.last_good, found.first_bad, last.commit) == tuple(commits[1:])

    text = "it is worse; last good commit bbbbbbbbbb, first bad cccccccccc"
    client = client_of(store.location)
    page = Page(client.get("/"))
    history = Page(client.get(page.link("net fp32 on board"))).text
    assert text in last.summary and text in page.text and all(commit[:10] in history for commit in commits)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        pytest.param(
            [ran("a", "base"), cell(status="offline"), ran("c", "new", kind="slower")],
            ("a", "c"),
            id="offline",
        ),
        pytest.param(
            [ran("a", "base"), ran("b", "mid", verdict="inconclusive"), ran("c", "new", kind="slower")],
            ("a", "c"),
            id="no verdict is not good",
        ),
        pytest.param(
            [ran("a", "base"), ran("b", "new"), ran("c", "new", kind="slower")],
            ("a", "b"),
            id="the same file",
        ),
        pytest.param(
            [ran("a", "base"), ran("b", "mid", kind="slower"), ran("c", "new", "mid", kind="slower")],
            ("b", "c"),
            id="an accepted slowdown",
        ),
        pytest.param(
            [ran("a", "one", kind="slower"), ran("b", "base"), ran("c", "new", kind="slower")],
            ("b", "c"),
            id="fixed",
        ),
        pytest.param(
            [ran("a", "base", kind="budget"), ran("b", "base", kind="budget")], (None, None), id="never good"
        ),
    ],
)
def test_which_nights_count_as_good_and_bad(store, cells, expected):
    for each in cells:
        last = run_step(NightStep.of(cells=[each]), store)
    found = last.cells[0].findings[0]
    assert (found.last_good, found.first_bad) == expected


def test_a_class_that_breaks_tonight_is_not_put_down_to_the_commit_that_broke_another(store):
    def tonight(commit, *classes):
        found = [finding("less_accurate", f"{name} is lost", name) for name in classes]
        ran = cell(commit=commit, sha256=commit, baseline_sha256="good", findings=found)
        return run_step(NightStep.of(cells=[ran]), store).cells[0].findings

    tonight("good")
    tonight("first", "cat")
    blamed = {
        found.about: (found.last_good, found.first_bad)
        for found in tonight("second", "cat", "dog")
        if found.about
    }
    assert blamed == {"cat": ("good", "first"), "dog": ("first", "second")}
