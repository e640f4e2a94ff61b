"""A detector or a segmenter meets its baseline in the original image, and on classes by name."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

from airflow_edge_provider.night import evidence
from airflow_edge_provider.records import Invocation
from airflow_edge_provider.records.damage import AGAINST_BASELINE, Damage
from tests.support import shapes
from tests.support.cells import QUICK, kinds, night
from tests.support.steady import SteadyDevice

OPTIONS = QUICK | {"severity": {"larger": "info"}}


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return shapes.detector(tmp_path_factory)


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    return shapes.segmenter(tmp_path_factory)


def with_classes(trained, order, path):
    """A copy that has only these of its classes, in this order."""
    model = onnx.load(trained.model)
    for stored in model.graph.initializer:
        if stored.name.startswith(("score.", "classes.")):
            before = len(values := numpy_helper.to_array(stored))
            stored.CopyFrom(numpy_helper.from_array(values[order], stored.name))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value += len(order) - before
    onnx.save(model, path)
    return path


def twice_as_large(source, path):
    """A copy that takes images of twice the side under another name, and halves them."""
    model = onnx.load(source)
    model.graph.node.insert(
        0, helper.make_node("AveragePool", ["large"], ["images"], kernel_shape=[2, 2], strides=[2, 2])
    )
    model.graph.input[0].name = "large"
    for side in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        side.dim_value *= 2
    onnx.save(model, path)
    return path


def tonight(store, model, trained, labelled=True, refused=None, **more):
    data = trained.options(labelled) | more
    return night(store, model, device=SteadyDevice(refused=refused), data=data, **OPTIONS).cells[0]


@pytest.mark.parametrize("refused", [False, True], ids=["side by side", "by its record"])
def test_a_detector_with_two_classes_for_three_is_less_accurate_with_the_lost_class_and_its_pictures(
    store, tmp_path, detector, refused
):
    first = tonight(store, detector.model, detector)
    fewer = with_classes(detector, [1, 0], tmp_path / "two.onnx")
    cell = tonight(store, fewer, detector, refused=refused and first.sha256, classes=["disc", "square"])
    assert cell.baseline_score == pytest.approx(first.score) and cell.score < first.score - 0.15
    assert set(kinds(cell, "error")) == {"less_accurate"}
    assert [found.about for found in cell.findings if found.about] == ["diamond"]
    file = store.get(cell.invocation_id, Invocation).files[AGAINST_BASELINE]
    damage = Damage.model_validate_json(store.files.localize(file, tmp_path).read_text())
    assert damage.classes[0].name == "diamond"
    assert "diamond" in damage.samples[0].reference.text and damage.samples[0].reference.jpeg


def test_a_class_that_was_also_taken_out_of_the_labels_is_still_missed(store, tmp_path, detector):
    tonight(store, detector.model, detector)
    coco = json.loads(detector.labels.read_text())
    coco["categories"].pop()
    coco["annotations"] = [box for box in coco["annotations"] if box["category_id"] != shapes.CATEGORY_IDS[2]]
    (tmp_path / "two.json").write_text(json.dumps(coco))
    cell = tonight(
        store,
        with_classes(detector, [0, 1], tmp_path / "two.onnx"),
        detector,
        labels=str(tmp_path / "two.json"),
    )
    assert [found.detail for found in cell.findings if found.severity == "error"] == [
        "it lacks classes of the baseline: 'diamond'"
    ]


@pytest.mark.parametrize("labelled", [True, False])
def test_a_detector_in_another_class_order_passes_and_one_with_its_own_nms_is_compared(
    store, tmp_path, detector, labelled
):
    tonight(store, detector.model, detector, labelled, classes=shapes.NAMES)
    turned = with_classes(detector, [2, 1, 0], tmp_path / "turned.onnx")
    cell = tonight(store, turned, detector, labelled, classes=shapes.NAMES[::-1])
    assert (kinds(cell, "error"), cell.accuracy_evidence) == ([], evidence.COMPARED)
    assert cell.score == pytest.approx(cell.baseline_score) if labelled else cell.baseline_agreement > 0.99
    assert kinds(tonight(store, turned, detector, labelled, classes=shapes.NAMES), "error")

    shifted = shapes.with_nms(
        shapes.damaged(detector, "shifted", tmp_path / "shifted.onnx"), tmp_path / "nms.onnx"
    )
    cell = tonight(store, shifted, detector, labelled, classes=shapes.NAMES)
    assert cell.accuracy_evidence == evidence.COMPARED
    assert set(kinds(cell, "error")) == {"less_accurate" if labelled else "answers_changed"}


@pytest.mark.parametrize("labelled", [True, False])
def test_a_segmenter_of_another_size_and_class_order_passes_unless_it_lost_a_class(
    store, tmp_path, segmenter, labelled
):
    names = ["background", *shapes.NAMES]
    first = tonight(store, segmenter.model, segmenter, labelled, classes=names)
    order, more = [0, 3, 1, 2], {}
    if labelled:  # the masks count classes as tonight's model does
        (tmp_path / "masks").mkdir()
        for mask in segmenter.labels.iterdir():
            renumbered = Image.open(mask).point(lambda value: order.index(value) if value < 4 else value)
            renumbered.save(tmp_path / "masks" / mask.name)
        more["labels"] = str(tmp_path / "masks")

    def changed(trained):
        model = twice_as_large(
            with_classes(trained, order, tmp_path / "turned.onnx"), tmp_path / "large.onnx"
        )
        return tonight(store, model, segmenter, labelled, classes=np.array(names)[order].tolist(), **more)

    sound = changed(segmenter)
    assert (kinds(sound, "error"), sound.accuracy_evidence) == ([], evidence.COMPARED)
    assert sound.baseline_score == pytest.approx(first.score) if labelled else sound.baseline_agreement > 0.9
    lost = changed(
        shapes.Trained(
            **vars(segmenter) | {"model": shapes.damaged(segmenter, "lost", tmp_path / "lost.onnx")}
        )
    )
    assert "diamond" in [found.about for found in lost.findings if found.severity == "error"]
