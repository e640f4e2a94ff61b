"""Finding the first slower or less accurate model. No verdict here depends on a clock."""

import math

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.engine.workspace import Labels
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.records import Artifact, Comparison, Version, VersionComparison
from airflow_edge_provider.steps.bisect.search import MAX_UNCLEAR, Search
from airflow_edge_provider.steps.bisect.step import BisectStep
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.measure.profile import CompareStep
from tests.support.cells import QUICK, cell, night, run_step
from tests.support.pages import Page, client_of
from tests.support.versions import classifier, validation

SAME, SLOWER = (1.0, (0.99, 1.01), "same"), (1.1, (1.08, 1.12), "slower")
NOISY = (1.05, (0.9, 1.2), "inconclusive")


def search(verdicts):
    versions = [Version(artifact_id="", label="", sha256=str(index)) for index in range(len(verdicts))]
    done = []
    while (index := (state := Search(versions, done)).next_index()) is not None:
        done.append(VersionComparison(index=index, verdict=verdicts[index], detail=""))
    return state, done


@given(st.integers(1, 40), st.integers(1, 40), st.sets(st.integers(1, 78), max_size=6))
def test_the_search_is_short_and_never_names_the_wrong_version(good, bad, unclear):
    verdicts = ["good"] * good + ["bad"] * bad
    state, done = search(verdicts)
    assert (state.status, state.bad) == ("found", good)
    assert len(done) <= 1 + math.ceil(math.log2(good + bad - 1))

    state, done = search(["unclear" if index in unclear else known for index, known in enumerate(verdicts)])
    assert state.good < good <= (state.bad or good) and (state.status == "unclear" or state.bad == good)
    assert state.status == "unclear" or not unclear & {good - 1, good}
    assert sum(each.verdict == "unclear" for each in done) <= MAX_UNCLEAR


@pytest.fixture
def checkpoints(tmp_path, monkeypatch):
    """``checkpoints(results)``: files that really run, and whose comparisons then give these results."""
    read = CompareStep.read

    def make(results):
        def scripted(*arguments):
            found = read(*arguments)
            fields = zip(("ratio", "ci95", "verdict"), results[int(found.model[-1]) - 1], strict=True)
            return found.model_copy(update=dict(fields))

        monkeypatch.setattr(CompareStep, "read", scripted)
        return [classifier(tmp_path / f"epoch{at + 1}.onnx", 0, seed=at) for at in range(len(results))]

    return make


def test_a_step_at_the_sixth_of_eight_takes_four_comparisons_over_ssh(store, board, checkpoints):
    # The fifth is too noisy to be called the same, but it is clearly not 10% slower.
    paths = checkpoints([SAME] * 4 + [(1.0, (0.97, 1.03), "inconclusive")] + [SLOWER] * 3)
    found = run_step(BisectStep.of(models=paths, **QUICK), store, board.url)
    names = [store.get(record_id, Artifact).model for record_id in (found.last_good, found.first_bad)]
    assert (found.status, names, found.warnings) == ("found", ["epoch5", "epoch6"], [])
    assert found.first_bad_sha256 == store.get(found.first_bad, Artifact).sha256
    assert len(found.comparisons) == len(list(store.rows(kind="comparison"))) <= 4
    assert store.get(found.comparisons[0].record_id, Comparison).device.name == found.device.name
    with pytest.raises(InputError, match="no onnx artifact"):
        store.latest_artifact(["onnx"])

    client = client_of(store.location)
    page = Page(client.get(f"/records/{found.id}"))
    assert f"The first slower model is {paths[5]}: latency +10.0%" in page.text
    assert all(f"/records/{each.record_id}" in page.links() for each in found.comparisons)
    assert found.summary in Page(client.get("/runs?kind=bisection")).text


@pytest.mark.parametrize(
    ("results", "status", "text"),
    [
        ([SAME, NOISY, SLOWER], "unclear", "comes after"),
        ([SAME, NOISY], "unclear", "Unclear whether"),
        ([SAME, SAME], "not_found", "Nothing to find"),
        ([SAME, (1.03, (1.02, 1.04), "slower"), SLOWER], "found", "under half of the last model's +10.0%"),
    ],
)
def test_it_says_when_there_is_no_clear_answer(store, checkpoints, results, status, text):
    found = run_step(BisectStep.of(models=checkpoints(results), **QUICK), store)
    assert found.status == status and text in " ".join([found.summary, *found.warnings])
    assert (found.first_bad is None) == (found.first_bad_sha256 is None) == (status != "found")


def test_accuracy_is_bisected_past_a_model_that_cannot_run(store, tmp_path, cnn):
    from airflow_edge_provider.operators import BisectOperator

    paths = [classifier(tmp_path / f"{at}.onnx", wrong) for at, wrong in enumerate((0, 1, 10, 11, 12))]
    paths[3] = cnn  # the data does not fit it
    arguments = {"models": [*paths, paths[-1]], "find": "less_accurate", "threads": 1}
    data = validation(tmp_path / "data.npz")
    found = BisectOperator(task_id="bisect", validation=data, **arguments).execute({})
    assert f"less accurate model is {paths[2]}: accuracy fell from 1 to 0.9" in found["summary"]
    assert found["versions"][1]["artifact_id"] == found["last_good"]


def test_a_lost_class_is_found_although_the_mean_allows_it(store, tmp_path):
    model = onnx.load(good := classifier(tmp_path / "good.onnx", 0))
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0]) - np.float32([0, 0, 0, 9])
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, blind := tmp_path / "blind.onnx")
    options = {"find": "less_accurate", "validation": validation(tmp_path / "data.npz")}
    found = run_step(BisectStep.of(models=[good, blind], max_accuracy_drop=0.5, **options), store)
    assert "the accuracy of 'class 3' fell from 1.000 to 0.000" in found.summary
    against = store.find(found.comparisons[0].record_id).against_baseline
    assert (against.artifact_id, against.score) == (found.last_good, 1)


def test_without_labels_it_needs_a_reference(store, tmp_path):
    paths = [classifier(tmp_path / f"{wrong}.onnx", wrong) for wrong in (0, 30)]
    data = validation(tmp_path / "data.npz", labelled=False)
    options = {"models": paths, "find": "less_accurate", "validation": data}
    with pytest.raises(InputError, match="no labels"):
        run_step(BisectStep.of(**options), store)
    assert run_step(BisectStep.of(reference=paths[0], **options), store).status == "found"


def test_a_cells_stored_models_are_bisected_from_its_baseline_with_its_settings(store, cli, tmp_path):
    data, model = validation(tmp_path / "data.npz"), tmp_path / "net.onnx"
    (first,) = night(store, classifier(model, 0), **QUICK).cells
    baseline = {"baseline_id": first.artifact_id, "baseline_sha256": first.sha256}
    for index, wrong in enumerate((0, 10, 10), 1):
        ran = run_step(
            ExportStep.of(model=classifier(model, wrong)), store, labels=Labels(commit=f"c{index}")
        )
        made = cell(artifact_id=ran.id, sha256=ran.sha256, commit=ran.commit, **baseline)
        run_step(NightStep.of(cells=[made]), store)
    model.unlink()
    found = cli.json("bisect", "--cell", "net/board/fp32", "--find", "less_accurate", "--validation", data)
    assert [version["commit"] for version in found["versions"]] == ["c1", "c2", "c3"]
    assert (found["commit"], found["first_bad"]) == ("c2", found["versions"][1]["artifact_id"])
    assert "(commit c1)." in found["summary"]
    assert store.find(found["comparisons"][0]["record_id"]).settings["threads"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "two or more models"),
        ({"models": ["a.onnx"]}, "two or more models"),
        ({"models": ["a", "b"], "cell": "a/b/c"}, "two or more models"),
        ({"models": ["a", "b"], "find": "less_accurate"}, "give validation"),
        ({"models": ["a.onnx", "b.onnx"]}, "does not exist"),
        ({"cell": "net/board/fp32"}, "no night"),
    ],
)
def test_bad_input_is_refused(store, options, message):
    with pytest.raises(InputError, match=message):
        run_step(BisectStep.of(**options), store)
