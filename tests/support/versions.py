"""Models whose accuracy is known, and git repositories to hold them."""

import subprocess

import numpy as np
from onnx import helper

from tests.support import models

SAMPLES = 100


def classifier(path, wrong, *, seed=0, external=False):
    """Sample ``i`` is the unit vector ``i``, of class ``i % 4``. The first ``wrong`` get another class."""
    answers = (np.arange(SAMPLES) + (np.arange(SAMPLES) < wrong)) % 4
    weights = np.eye(4, dtype=np.float32)[answers] + np.float32(seed / 1000)
    node = helper.make_node("MatMul", ["x", "w"], ["logits"])
    tensors = [models.tensor("x", ["N", SAMPLES])], [models.tensor("logits", ["N", 4])]
    return models.save(path, [node], *tensors, {"w": weights}, external=external)


def validation(path, *, labelled=True):
    labels = {"labels": np.arange(SAMPLES) % 4} if labelled else {}
    np.savez(path, x=np.eye(SAMPLES, dtype=np.float32), **labels)
    return path


def commit_all(folder):
    """Commit the folder's files, in a new repository if need be. Returns the commit."""
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (
        ["init"],
        ["add", "--all"],
        ["commit", "--allow-empty", "--no-gpg-sign", "-m", "Change"],
    ):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
