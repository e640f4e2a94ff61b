"""Two small classifiers of scikit-learn's handwritten digits, and a fleet file for them.

The data is the UCI Optical Recognition of Handwritten Digits set (E. Alpaydin and C. Kaynak), which
ships with scikit-learn.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import yaml
from onnx import TensorProto, helper, numpy_helper

from airflow_edge_provider.errors import require
from airflow_edge_provider.runtimes.onnxruntime.session import run_batches

_TRAINING, _CALIBRATION = 1200, 200
_CHANNELS = 32
_SIDE = 32  # the convolutional network sees the 8 by 8 digits enlarged


def _save(path: Path, nodes: list[Any], weights: dict[str, np.ndarray], shape: list[int], width: int) -> None:
    graph = helper.make_graph(
        nodes,
        path.stem,
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", *shape])],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, ["batch", width])],
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def _dense(path: Path, images: np.ndarray, labels: np.ndarray) -> None:
    network = require("sklearn.neural_network", "demo").MLPClassifier(
        [128], max_iter=400, tol=1e-2, random_state=0
    )
    network.fit(images, labels)
    nodes = [
        helper.make_node("Gemm", ["image", "w1", "b1"], ["hidden"], "hidden"),
        helper.make_node("Relu", ["hidden"], ["active"], "relu"),
        helper.make_node("Gemm", ["active", "w2", "b2"], ["logits"], "classifier"),
    ]
    weights = dict(zip(["w1", "w2", "b1", "b2"], [*network.coefs_, *network.intercepts_], strict=True))
    _save(path, nodes, weights, [64], 10)


def _convolutional(path: Path, images: np.ndarray, labels: np.ndarray, layers: list[str]) -> None:
    """Seeded random filters, and a classifier trained on what they see."""
    random = np.random.default_rng(0)
    nodes, weights, previous, width = [], {}, "image", 1
    for name in layers:
        weights[f"{name}.w"] = random.normal(0, np.sqrt(2 / (9 * width)), (_CHANNELS, width, 3, 3))
        nodes += [
            helper.make_node("Conv", [previous, f"{name}.w"], [f"{name}.sum"], name, pads=[1] * 4),
            helper.make_node("Relu", [f"{name}.sum"], [name], f"{name}.relu"),
        ]
        previous, width = name, _CHANNELS
    nodes += [
        helper.make_node("AveragePool", [previous], ["pooled"], "pool", kernel_shape=[8, 8], strides=[8, 8]),
        helper.make_node("Flatten", ["pooled"], ["features"], "flatten"),
    ]
    shape = [1, _SIDE, _SIDE]
    _save(path, nodes, weights, shape, _CHANNELS * (_SIDE // 8) ** 2)
    batches = ({"image": batch} for batch in np.array_split(images, 20))
    features = np.concatenate([outputs["features"] for outputs in run_batches(path, batches)])
    head = require("sklearn.linear_model", "demo").LogisticRegression(max_iter=1000).fit(features, labels)
    nodes.append(helper.make_node("Gemm", ["features", "w", "b"], ["logits"], "classifier"))
    _save(path, nodes, weights | {"w": head.coef_.T, "b": head.intercept_}, shape, 10)


def _digits() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    pixels, labels = require("sklearn.datasets", "demo").load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    flat, labels = (pixels[order] / 16).astype(np.float32), labels[order]
    enlarged = flat.reshape(-1, 1, 8, 8).repeat(_SIDE // 8, axis=2).repeat(_SIDE // 8, axis=3)
    return {"digits": (flat, labels), "convnet": (enlarged, labels)}


def write_demo(folder: Path) -> Path:
    """Train both models, and return their fleet file."""
    data, models = _digits(), {}
    for name, (images, labels) in data.items():
        np.savez(folder / f"{name}-calibration.npz", image=images[:_CALIBRATION])
        np.savez(folder / f"{name}-validation.npz", image=images[_TRAINING:], labels=labels[_TRAINING:])
        models[name] = {"source": f"{name}.onnx"} | {
            use: f"{name}-{use}.npz" for use in ("calibration", "validation")
        }
    _dense(folder / "digits.onnx", *(array[:_TRAINING] for array in data["digits"]))
    train_convnet(folder, ["conv1", "conv2", "conv3"])
    devices = {"worker": {"device": "local", "threads": 1, "settle_s": 1}}
    fleet = {"report_samples": True, "models": models, "devices": devices}
    (folder / "fleet.yaml").write_text(yaml.safe_dump(fleet, sort_keys=False))
    return folder / "fleet.yaml"


def train_convnet(folder: Path, layers: list[str]) -> None:
    images, labels = _digits()["convnet"]
    _convolutional(folder / "convnet.onnx", images[:_TRAINING], labels[:_TRAINING], layers)
