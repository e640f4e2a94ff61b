"""Which model ``latest`` is, after a command that failed."""

import pytest

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.latest import latest_model, making_model
from airflow_edge_provider.store import Store
from tests.support.cells import artifact_of


def fail(store, model):
    with pytest.raises(KeyboardInterrupt), making_model(store, model):
        raise KeyboardInterrupt


def test_latest_is_named_and_refused_after_a_failed_export(cli, cnn, store):
    artifact = artifact_of(store, cnn)
    cli("export", "missing.onnx", code=2)
    error = cli("quantize", "latest", code=2).stderr
    assert artifact.id in error and "failed to make a model from missing.onnx" in error
    with pytest.raises(InputError, match=r"missing\.onnx"):  # the refusal did not lift itself
        latest_model(store, ["onnx"])
    exported = cli.json("export", cnn)
    assert cli("inspect", "latest").stderr.startswith(
        f"latest is {exported['model']} (fp32, {exported['id']})"
    )


def test_a_build_from_latest_may_be_tried_again_but_is_not_measured(cnn, store):
    artifact = artifact_of(store, cnn)
    fail(store, "latest")
    with pytest.raises(InputError, match="a later command failed"):
        latest_model(store, ["onnx"])
    with making_model(store, "latest"):
        assert latest_model(store, ["onnx"]).id == artifact.id


def test_a_newer_model_or_another_project_is_not_refused(cnn, store):
    other = Store(store.location, "other")
    before = artifact_of(other, cnn)
    fail(store, "net.pt")
    after = artifact_of(store, cnn)
    assert [latest_model(each, ["onnx"]).id for each in (other, store)] == [before.id, after.id]
