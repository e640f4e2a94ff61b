"""A trained detector and segmenter, from folders of pictures to their scores, verdicts and pages."""

import base64
import io
import json
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from airflow_edge_provider.errors import RejectedError
from airflow_edge_provider.report.pages import render_report
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support import shapes
from tests.support.cells import QUICK, failure_of, kinds, night
from tests.support.steady import SteadyDevice

NO_CLOCK = QUICK | {"severity": dict.fromkeys(("device_changed", "inconclusive", "slower"), "info")}


@pytest.fixture(params=["detector", "segmenter"])
def trained(request, tmp_path_factory):
    return getattr(shapes, request.param)(tmp_path_factory)


def invoke(trained, model=None, labelled=True, **more):
    labels = {"labels": str(trained.labels)} if labelled else {}
    data = {"inputs": str(trained.val), "preprocess": trained.preprocess, **labels}
    return InvokeStep.of(model=str(model or trained.model), **data | more)


@pytest.mark.parametrize("labelled", [True, False], ids=["labelled", "unlabelled"])
@pytest.mark.parametrize("kind", ["blind", "swapped", "shifted", "lost"])
def test_a_damaged_copy_is_rejected_by_its_tasks_own_figure(run_step, trained, tmp_path, kind, labelled):
    copy = shapes.damaged(trained, kind, tmp_path / "copy.onnx")
    with pytest.raises(
        RejectedError, match=r"F1 of its boxes|IoU of its masks|below half of min_agree"
    ) as raised:
        run_step(invoke(trained, copy, labelled, reference=str(trained.model)))
    assert bool(re.search("(mAP|mIoU) fell", raised.value.cause)) == labelled


def test_a_detector_with_nms_inside_is_quantized_and_gated(run_step, tmp_path_factory, tmp_path):
    detector = shapes.detector(tmp_path_factory)
    source = shapes.with_nms(detector.model, tmp_path / "nms.onnx")
    built = run_step(QuantizeStep.of(model=str(source), classes=shapes.NAMES, **detector.options())).accuracy
    assert (built.decode, built.metric, built.verified) == ("boxes", "map", True)
    assert built.score > 0.7 and built.reference_score - built.score <= 0.01
    lost = shapes.with_nms(shapes.damaged(detector, "lost", tmp_path / "lost.onnx"), tmp_path / "lost.onnx")
    with pytest.raises(RejectedError, match=r"below half of min_agreement 0.9 for 'class 2'"):
        run_step(invoke(detector, lost, labelled=False, reference=str(source)))


def every_anchor(outputs):
    rows = outputs["output0"][0].T
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    return corners, rows[:, 4:].max(1), rows[:, 4:].argmax(1)


def test_map_equals_pycocotools_on_the_same_detections(run_step, tmp_path_factory):
    """The label file has gaps in its ids and crowd boxes, and its pictures are letterboxed."""
    detector = shapes.detector(tmp_path_factory)
    invocation = run_step(invoke(detector, decode=every_anchor, classes=shapes.NAMES))
    truth, results = COCO(detector.labels), []
    assert any(annotation["iscrowd"] for annotation in truth.anns.values())
    for image, output in zip(truth.imgs.values(), np.load(invocation.uri)["output0"], strict=True):
        size = np.array([image["width"], image["height"]] * 2)
        for corners, score, number in zip(*every_anchor({"output0": output[None]}), strict=True):
            left, top, right, bottom = (2 * corners - (128 - size) / 2).clip(0, size)
            found = {"bbox": [left, top, right - left, bottom - top], "score": score}
            results.append(found | {"image_id": image["id"], "category_id": shapes.CATEGORY_IDS[number]})
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert invocation.accuracy.score == pytest.approx(evaluation.stats[0], abs=1e-9)
    assert evaluation.stats[0] > 0.3


def test_with_labels_and_no_reference_a_model_gets_its_own_score(run_step, trained):
    accuracy = run_step(invoke(trained)).accuracy
    assert accuracy.metric == {"detection": "map", "segmentation": "miou"}[accuracy.model_task]
    assert (accuracy.score > 0.7, accuracy.verified, accuracy.agreement) == (True, True, None)


def test_the_files_metadata_gives_the_task_and_the_classes(run_step, tmp_path_factory, tmp_path):
    detector = shapes.detector(tmp_path_factory)
    model = onnx.load(detector.model)
    onnx.helper.set_model_props(model, {"task": "detect", "names": str(dict(enumerate(shapes.NAMES)))})
    onnx.save(model, named := tmp_path / "named.onnx")
    lost = shapes.damaged(replace(detector, model=named), "lost", tmp_path / "lost.onnx")
    with pytest.raises(RejectedError, match=r"for 'diamond' .*read as detection, from the file's metadata"):
        run_step(invoke(detector, lost, labelled=False, reference=str(named)))


def test_a_wrong_class_order_is_said_and_verifies_nothing(run_step, tmp_path_factory):
    detector = shapes.detector(tmp_path_factory)
    wrong = {"classes": [*shapes.NAMES[1:], shapes.NAMES[0]], "reference": str(detector.model)}
    invocation = run_step(invoke(detector, **wrong))
    assert (invocation.accuracy.passed, invocation.accuracy.verified) == (True, False)
    assert any("the preprocessing or the class order" in warning for warning in invocation.warnings)


def test_a_night_shows_what_a_new_model_lost(store, trained, tmp_path):
    names = ["<b>ground</b>"] * (trained.labels.suffix != ".json") + shapes.NAMES
    options = NO_CLOCK | trained.options() | {"classes": names}
    (first,) = night(store, trained.model, data=options, device=SteadyDevice()).cells
    # The mean alone would pass this limit.
    worse = night(
        store,
        shapes.damaged(trained, "lost", tmp_path / "b.onnx"),
        data=options,
        max_accuracy_drop=0.5,
        device=SteadyDevice(),
    )
    (cell,) = worse.cells
    assert (worse.status, kinds(cell, "error"), cell.baseline_score) == (
        "failed",
        ["less_accurate"],
        first.score,
    )
    assert re.search(r"the (AP|IoU) of 'diamond' fell from 0\.\d+ to 0\.000", worse.summary)

    page = render_report(store, worse, samples=True)
    assert re.search(r'against its baseline.*?<td class="name">(\w+)', page, re.DOTALL)[1] == "diamond"
    assert "<b>ground</b>" not in page
    pictures = [
        np.asarray(Image.open(io.BytesIO(base64.b64decode(text))))
        for text in re.findall('jpeg;base64,(.*?)"', page)
    ]
    assert len(pictures) == 8 and not np.array_equal(*pictures[:2])


def test_a_box_bears_a_number_where_the_font_lacks_its_name(store, tmp_path_factory, tmp_path):
    detector = shapes.detector(tmp_path_factory)
    lost = shapes.damaged(detector, "lost", tmp_path / "lost.onnx")

    def pictures(names):
        failure_of(
            invoke(detector, lost, labelled=False, reference=str(detector.model), classes=names), store
        )
        invocation = store.find(next(store.rows(kind="invocation"))["id"])
        samples = json.loads(store.files.read(invocation.files["damage"]))["samples"]
        return [sample["reference"] for sample in samples]

    named, numbered = pictures(["正方形", "круг", "菱形"]), pictures(["#0", "#1", "#2"])
    assert [shown["jpeg"] for shown in named] == [shown["jpeg"] for shown in numbered]
    assert "#2 菱形" in [entry["name"] for entry in named[0]["key"]] and not numbered[0]["key"]


@pytest.mark.parametrize("kind", ["blind", "swapped", "lost"])
def test_without_labels_a_new_model_that_loses_a_class_fails_the_night(store, trained, tmp_path, kind):
    options = NO_CLOCK | trained.options(labelled=False)
    assert night(store, trained.model, data=options).status == "passed"
    tonight = night(store, shapes.damaged(trained, kind, tmp_path / "b.onnx"), data=options)
    assert tonight.status == "failed"
    assert re.search("hardly agrees with the baseline on 'class|nothing to compare", tonight.summary)


def test_a_budget_is_of_the_tasks_own_score(store, trained):
    tonight = night(
        store, trained.model, budget={"accuracy": 0.99, "agreement": 1}, data=NO_CLOCK | trained.options()
    )
    (cell,) = tonight.cells
    assert cell.metric in ("map", "miou") and kinds(cell, "error") == ["budget"]
    assert f"accuracy is {cell.score:.2f}"[:-1] in tonight.summary


def test_a_new_model_that_falls_to_chance_is_less_accurate_and_not_merely_unverified(
    store, tmp_path_factory, tmp_path
):
    segmenter = shapes.segmenter(tmp_path_factory)
    options = NO_CLOCK | segmenter.options()
    night(store, segmenter.model, data=options)
    lost = shapes.damaged(segmenter, "lost", tmp_path / "lost.onnx")
    ruined = shapes.damaged(replace(segmenter, model=lost), "swapped", tmp_path / "ruined.onnx")
    tonight = night(store, ruined, data=options)
    assert tonight.status == "failed" and {"less_accurate", "unverified"} <= set(kinds(tonight.cells[0]))


def test_labelled_categories_that_the_model_lacks_are_named_and_are_not_chance(
    run_step, tmp_path_factory, tmp_path
):
    detector = shapes.detector(tmp_path_factory)
    coco = json.loads(detector.labels.read_text())
    for number in range(1000, 1100):
        coco["categories"].append({"id": number, "name": f"other {number}"})
        coco["annotations"].append(
            coco["annotations"][0] | {"id": number, "category_id": number, "bbox": [0, 0, 4, 4]}
        )
    (labels := tmp_path / "more.json").write_text(json.dumps(coco))
    accuracy = run_step(invoke(replace(detector, labels=labels), classes=shapes.NAMES)).accuracy
    assert accuracy.score < 0.03 and accuracy.verified
    assert "100 of the 103 labelled categories" in accuracy.warnings[0]
