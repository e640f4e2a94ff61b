"""Bad input gets one message with the remedy, exit code 2, and leaves the store as it was."""

from pathlib import Path

import numpy as np
import pytest

from tests.support import models
from tests.support.cells import artifact_of
from tests.support.environments import environment
from tests.support.sshd import make_key


@pytest.fixture
def refused(cli, store, tmp_path, cnn, images):
    artifact_of(store, models.cnn(tmp_path / "earlier.onnx", seed=9))
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "cut.onnx").write_bytes(cnn.read_bytes()[:900])
    (tmp_path / "text.onnx").write_text("<html>Sign in to download</html>")
    models.cnn(tmp_path / "lone.onnx", external=True)
    (tmp_path / "lone.onnx.data").unlink()
    np.savez(tmp_path / "name.npz", picture=np.zeros((2, 3, 16, 16), np.float32), more=np.zeros(2))
    np.savez(tmp_path / "shape.npz", image=np.zeros((2, 3, 8, 8), np.float32))

    def files():
        return {path: path.read_bytes() for path in Path(store.location).rglob("*") if path.is_file()}

    def refused(*arguments):
        before = files()
        done = cli(*arguments, "--json", code=2)
        assert (done.stdout, done.stderr.count("Error: "), done.stderr.count("Remedy: ")) == ("", 1, 1)
        assert files() == before
        return done.stderr

    return refused


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("profile absent.onnx", "'absent.onnx' does not exist"),
        ("export empty.onnx", "empty.onnx is empty"),
        ("quantize cut.onnx", "cut.onnx"),
        ("invoke text.onnx", "text.onnx"),
        ("profile lone.onnx", "lone.onnx.data"),
        ("invoke cnn.onnx --inputs name.npz", "'image' is missing"),
        ("quantize cnn.onnx --calibration shape.npz", "shape.npz"),
        ("profile cnn.onnx --device nowhere", "nowhere"),
        ("profile cnn.onnx --runs many", "runs"),
        ("compare cnn.onnx artifact-20260101-000000000000-abcdef", "there is no record"),
        ("log --kind profil", "did you mean 'profile'"),
        ("run absent.yaml", "cannot read the fleet file"),
    ],
)
def test_bad_files_names_and_data(refused, command, message):
    assert message in refused(*command.split())


def test_a_device_that_cannot_serve(refused, sshd, tmp_path):
    def profile(**extras):
        return refused("profile", "cnn.onnx", "--device", sshd.device(tmp_path / "board", **extras).url)

    stranger = make_key(tmp_path / "stranger")
    assert "refused the login" in profile(key_file=tmp_path / "stranger")
    assert "host key" in profile(host_key=stranger)
    assert "pip install onnxruntime" in profile(python=environment("3.8"))
