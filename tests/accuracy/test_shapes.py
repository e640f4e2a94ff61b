"""Keypoints, masks and rotated boxes: their scores, their agreement and their pictures."""

import contextlib
import io
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from airflow_edge_provider.accuracy.common_terms import ModelOutputs, meet
from airflow_edge_provider.accuracy.compare import check_outputs, compare_outputs, score_outputs
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.accuracy.overlaps import rotated_iou
from airflow_edge_provider.accuracy.ready_files import check_ready_file
from airflow_edge_provider.agent.batches import Outputs
from airflow_edge_provider.errors import InputError
from tests.support.detections import CLASSES, VIEW, anchors, padded, pictures, scenes

GATE = AccuracyOptions()
NAMES = list("abcde")
SKELETON = np.random.default_rng(0).uniform(0.1, 0.9, (17, 2))
ANGLE = 0.5


def keypoints(box):
    return np.column_stack([box[:2] + SKELETON * (box[2:4] - box[:2]), np.ones(17)])


def left_half(box):
    left, top, _, bottom = np.rint(box).tolist()
    middle = round((box[0] + box[2]) / 2)
    return [[left, top, middle, top, middle, bottom, left, bottom]]


def turned(box, angle=ANGLE):
    centre, (x, y) = (box[:2] + box[2:4]) / 2, (box[2:4] - box[:2]) / 2
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return centre + np.array([[-x, -y], [x, -y], [x, y], [-x, y]]) @ turn


# By Ultralytics' task: ours, the metric, an object's label, and its columns when sound and when damaged.
TASKS = {
    "pose": (
        "pose",
        "pose_map",
        keypoints,
        lambda box, bad: (keypoints(box) + np.array([12 * bad, 0, 0])).ravel(),
    ),
    "segment": (
        "instance_segmentation",
        "mask_map",
        left_half,
        lambda box, bad: np.array([-1, (box[0] + box[2]) / 2 + 25 * bad, 0]),
    ),
    "obb": ("oriented_detection", "rotated_map", turned, lambda box, bad: np.array([ANGLE + 0.8 * bad])),
}
# Each pixel's x in the input, a constant, and nothing.
PROTOTYPES = np.stack(np.broadcast_arrays(np.arange(2, 640, 4.0), np.ones((160, 1)), 0))[None].astype("f")


def outputs_of(task, found, bad=0, layout="anchors"):
    runs = []
    for rows in found:
        table = np.hstack(anchors(rows)) if layout == "anchors" else rows
        boxes = np.vstack([rows[:, :4], np.tile([0, 0, 9, 9], (len(table) - len(rows), 1))])
        table = np.hstack([table, [TASKS[task][3](box, bad) for box in boxes]])
        run = {"y": (table.T[None] if layout == "anchors" else padded(table)).astype("f")}
        run |= {"p": PROTOTYPES} if task == "segment" else {}
        runs.append(Outputs(run, dict.fromkeys(run, 0), 1))
    return runs


def data_of(task, found):
    return pictures(found, TASKS[task][2], classes=NAMES, stated_task=task)


@pytest.mark.parametrize("layout", ["anchors", "rows"])
@pytest.mark.parametrize("task", TASKS)
def test_ruined_shapes_fail_although_the_boxes_stay(task, layout):
    found = scenes(count=6)
    data, (sound, ruined) = data_of(task, found), (outputs_of(task, found, bad, layout) for bad in (0, 1))
    labelled = compare_outputs(sound, ruined, GATE, data=data)
    assert (labelled.model_task, labelled.metric) == TASKS[task][:2]
    assert labelled.reference_score > 0.9 and labelled.score < 0.7
    if task != "obb":
        assert labelled.box_score == labelled.reference_box_score == 1
        assert compare_outputs(sound, ruined, AccuracyOptions(model_task="detection"), data=data).passed

    alone = data.changed(label_kind=None)
    check = check_outputs(sound, ruined, GATE, data=alone)
    assert check.accuracy.agreement < 0.6 and check.accuracy.task_error > 0.05
    shown = check.damage().samples[0]
    assert shown.reference.text == shown.candidate.text and shown.reference.jpeg != shown.candidate.jpeg
    close = compare_outputs(sound, outputs_of(task, found, 0.03, layout), GATE, data=alone)
    assert (close.passed, close.verified) == (True, True)


@pytest.mark.parametrize("task", TASKS)
def test_without_metadata_the_users_word_gives_the_task(task):
    found = scenes(count=4)
    gate = AccuracyOptions(model_task=TASKS[task][0])
    assert score_outputs(outputs_of(task, found), gate, pictures(found, TASKS[task][2])).score > 0.9


@pytest.mark.parametrize("task", TASKS)
def test_a_baseline_with_another_head_is_compared_by_its_shapes(task):
    def model(runs, data):
        return ModelOutputs(lambda: iter(runs), 1, data, GATE)

    found = scenes(count=4)
    data = data_of(task, found)
    baseline = model(outputs_of(task, found), data)
    same, worse = (
        meet(baseline, model(outputs_of(task, found, bad, "rows"), data)).check.accuracy for bad in (0, 1)
    )
    assert (same.agreement, same.score, same.metric) == (1, same.reference_score, TASKS[task][1])
    assert worse.agreement < 0.6 and worse.score < 0.7
    plain = [Outputs({"y": padded(rows)}, {"y": 0}, 1) for rows in found]
    assert meet(baseline, model(plain, pictures(found, classes=NAMES))).lost_outputs


def test_the_pose_score_equals_pycocotools():
    random, found = np.random.default_rng(0), scenes(count=10)

    def label(box):
        points = keypoints(box) + [1.5, 1.5, 0] * random.normal(size=(17, 3))
        points[:, 2] = 2 * (random.random(17) < random.choice([0, 0.7, 1]))
        return points

    data = pictures(found, label, classes=NAMES, stated_task="pose")
    truth, objects, results = COCO(), [], []
    for image, (sample, rows) in enumerate(zip(data.samples, found, strict=True)):
        boxes = sample.boxes
        for box, points, area, row in zip(boxes.xyxy, boxes.shapes, boxes.area, rows, strict=True):
            both = {"image_id": image, "category_id": int(row[5])}
            results.append(both | {"keypoints": keypoints(box).ravel().tolist(), "score": row[4]})
            both |= {
                "id": len(objects) + 1,
                "iscrowd": 0,
                "area": area,
                "bbox": [*box[:2], *box[2:] - box[:2]],
            }
            objects.append(both | {"keypoints": points.ravel(), "num_keypoints": points[:, 2].sum()})
    numbered = {"images": range(10), "categories": range(CLASSES)}
    truth.dataset = {key: [{"id": n} for n in ids] for key, ids in numbered.items()}
    truth.dataset |= {"annotations": objects, "info": {}}
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "keypoints")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert 0.3 < evaluation.stats[0] < 0.95
    assert score_outputs(outputs_of("pose", found), GATE, data).score == pytest.approx(evaluation.stats[0])


def test_labels_of_another_skeleton_are_refused():
    found = scenes(count=4)
    data = pictures(found, lambda box: keypoints(box)[:5], classes=NAMES, stated_task="pose")
    with pytest.raises(InputError, match="have 5 keypoints, but the model gives 17"):
        score_outputs(outputs_of("pose", found), GATE, data)


def test_a_labelled_mask_may_be_run_lengths():
    def encoded(box):
        code = coco_mask.frPyObjects(left_half(box), VIEW.height, VIEW.width)[0]
        return code | {"counts": code["counts"].decode()}

    found = scenes(count=4)
    data = data_of("segment", found)
    expected = score_outputs(outputs_of("segment", found), GATE, data).score
    data.samples = [
        replace(s, boxes=replace(s.boxes, shapes=list(map(encoded, s.boxes.xyxy)))) for s in data.samples
    ]
    assert score_outputs(outputs_of("segment", found), GATE, data).score == expected


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 9999), st.booleans())
def test_rotated_overlap_equals_that_of_drawn_outlines(seed, mirrored):
    random = np.random.default_rng(seed)
    boxes = np.hstack([random.uniform(250, 450, (2, 2)), random.uniform(500, 750, (2, 2))])
    first, second = (turned(box, random.uniform(-3, 3)) for box in boxes)
    masks = coco_mask.frPyObjects([first.ravel().tolist(), second.ravel().tolist()], 1000, 1000)
    overlaps = rotated_iou(first[None], np.stack([second[::-1] if mirrored else second, first]))
    assert overlaps[0] == pytest.approx([coco_mask.iou(masks[:1], masks[1:], [0])[0, 0], 1], abs=0.01)


@pytest.mark.parametrize(
    ("task", "keypoints_too"), [("pose", True), ("pose", False), ("segment", False), ("obb", False)]
)
def test_a_ready_file_in_fractions_is_judged_by_its_shapes(task, keypoints_too):
    found = scenes(count=3)

    def check(bad):
        runs = outputs_of(task, found, bad)
        for run in runs:
            run["y"][:, :4] /= 640
            if keypoints_too:
                run["y"][:, 4 + CLASSES :].reshape(17, 3, -1)[:, :2] /= 640
        sides = (partial(iter, side) for side in (outputs_of(task, found), runs))
        return check_ready_file(*sides, GATE, data=data_of(task, found), settled=None).accuracy

    sound, ruined = check(0), check(1)
    assert (sound.passed, sound.verified, sound.head["units"]) == (True, True, "fractions")
    assert sound.score == pytest.approx(sound.reference_score, abs=0.02) and sound.score > 0.9
    assert not ruined.passed and ruined.score < 0.7
