"""Every named layout gives the objects that it holds, and no layout is forced on another head."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from airflow_edge_provider.accuracy.common_terms import ModelOutputs, meet
from airflow_edge_provider.accuracy.compare import compare_outputs, score_outputs
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.agent.batches import Outputs
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Code, TensorSpec
from tests.support import detections
from tests.support.detections import LAYOUTS, RUINS, pictures, scenes

GATE = AccuracyOptions()
HEADS = {
    "yolo": LAYOUTS["classes first, without objectness"],
    "yolo in fractions": LAYOUTS["classes last, without objectness"],
    "yolo with objectness": LAYOUTS["classes last, with objectness"],
    "yolox": detections.yolox,
    "rtdetr": detections.rtdetr,
    "ssd": detections.ssd,
    "ssd from TensorFlow": detections.tensorflow,
    "boxes": LAYOUTS["decoded: padded"],
    "boxes for every anchor": detections.every_anchor,
    "detr": lambda rows: detections.detr(rows * np.float32([700 / 640] * 4 + [1, 1])),
}


def unlabelled(data):
    return data.changed(label_kind=None)


def moved(found):
    return list(map(RUINS["shifted"], found))


@pytest.mark.parametrize("classes", [1, 2, 5])
@pytest.mark.parametrize("name", HEADS)
def test_a_perfect_detector_scores_one_and_its_recorded_head_does_too(name, classes):
    found = scenes(count=8)
    for rows in found:
        rows[:, 5] %= classes
    runs, data = list(map(HEADS[name], found)), pictures(found)
    accuracy = compare_outputs(runs, map(HEADS[name], moved(found)), GATE, data=data)
    assert (accuracy.decode, accuracy.reference_score, accuracy.passed) == (name.split()[0], 1, False)
    stated = score_outputs(runs, AccuracyOptions(decode=accuracy.head), data)
    assert (stated.score, stated.decode, stated.inferred) == (1, "mapping", None)


@pytest.mark.parametrize("name", [name for name in HEADS if name != "yolo"])
def test_models_of_different_layouts_meet(name):
    def outputs(head, found):
        runs = [Outputs(run, dict.fromkeys(run, 0), 1) for run in map(HEADS[head], found)]
        return ModelOutputs(lambda: iter(runs), 1, pictures(scenes(count=6)), GATE)

    found = scenes(count=6)
    same = meet(outputs("yolo", found), outputs(name, found)).check.accuracy
    assert (same.agreement, same.score) == (1, 1)
    assert meet(outputs("yolo", found), outputs(name, moved(found))).check.accuracy.score < 0.6


def test_where_two_layouts_fit_the_file_the_labels_or_the_user_decides():
    found = scenes()
    runs, data = list(map(detections.tensorflow, found)), pictures(found)
    close = [run | {"c:1": run["c:1"] * 0.99} for run in runs]
    unclear = compare_outputs(runs, close, GATE, data=unlabelled(data))
    assert (unclear.passed, unclear.verified, unclear.on_real_data) == (True, False, True)
    assert "set decode to boxes or ssd" in unclear.warnings[0]
    with pytest.raises(InputError, match="several layouts fit"):
        compare_outputs(runs, close, AccuracyOptions(model_task="detection"), data=unlabelled(data))

    by_file = unlabelled(pictures(found, stated_head="TFLite_Detection_PostProcess"))
    by_labels = compare_outputs(runs, close, GATE, data=data)
    for accuracy in (
        by_labels,
        compare_outputs(runs, close, GATE, data=by_file),
        compare_outputs(runs, close, AccuracyOptions(decode="ssd"), data=unlabelled(data)),
        compare_outputs(runs, close, GATE, data=unlabelled(data), settled=by_labels.meaning),
    ):
        assert (accuracy.verified, accuracy.decode, accuracy.head["axis_order"]) == (True, "ssd", "yx")


def test_ssds_background_keeps_its_number_where_the_classes_name_it():
    found = scenes()
    from_one = [rows + np.float32([0, 0, 0, 0, 0, 1]) for rows in found]
    data = pictures(from_one, classes=["background", *"abcde"])
    assert score_outputs(map(detections.ssd, found), GATE, data).score == 1


def test_boxes_that_an_input_scales_to_the_original_are_not_scaled_again():
    class Fed(type(pictures([]))):
        def subset(self, indices):
            return self

        def batches(self):
            return [{"orig_target_sizes": np.int64([[400, 350]])}]

    found = scenes()
    data = pictures(found)
    sizes = [TensorSpec(name="orig_target_sizes", dtype="int64", shape=[1, 2])]
    data = Fed([], sizes, {}, data.hints, "scenes", samples=data.samples, label_kind="boxes")
    runs = [
        {"labels": rows[None, :, 5].astype(int), "boxes": s.boxes.xyxy[None], "scores": rows[None, :, 4]}
        for rows, s in zip(found, data.samples, strict=True)
    ]
    assert score_outputs(runs, GATE, data).score == 1


def changed_head(name, order, scale, roll, cut):
    """A known head with its box or all its columns in another order, in another unit, or split."""

    def lay_out(rows):
        outputs = {key: array.astype("f") for key, array in HEADS[name](rows).items()}
        key = next((key for key, array in outputs.items() if array.shape[-1] == 4), "y")
        table = outputs[key].transpose(0, 2, 1) if name == "yolo" else outputs[key]
        table = np.roll(np.concatenate([table[..., order] * scale, table[..., 4:]], 2), roll, 2)
        parts = {key: table[..., :cut], "rest": table[..., cut:]} if 0 < cut < table.shape[2] else {}
        return outputs | (parts or {key: table})

    return lay_out


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    st.sampled_from([name for name in HEADS if name != "yolox"]),
    st.permutations(range(4)),
    st.sampled_from([1, 1, 0.1, 0.7, 1.5625, 100]),
    st.sampled_from([0, 0, 1, -1, -4]),
    st.sampled_from([0, 0, 2, 4, 5]),
    st.integers(0, 99),
)
def test_an_unknown_head_is_neither_vouched_for_nor_given_a_wrong_score(name, order, scale, roll, cut, seed):
    lay_out = changed_head(name, order, scale, roll, cut)
    found = scenes(seed, 6)
    runs, data = list(map(lay_out, found)), pictures(found)
    off = [rows + np.float32([20, 20, 20, 20, 0, 0]) for rows in found]
    accuracy = compare_outputs(runs, map(lay_out, off), GATE, data=unlabelled(data))
    assert not (accuracy.passed and accuracy.verified), accuracy.inferred
    try:
        own = score_outputs(runs, GATE, data)
    except InputError as error:
        assert "decode" in error.remedy
    else:
        assert own.score > 0.95, own.inferred


@pytest.mark.parametrize("name", ["features", "logits", "output"])
def test_no_name_makes_an_unknown_head_understood(name):
    def lay_out(rows):
        table = detections.yolov8(rows)
        return {name: np.concatenate([np.tile(table[..., 4:], 3), table[..., :4]], 2)}

    accuracy = compare_outputs(map(lay_out, scenes()), map(lay_out, moved(scenes())), GATE)
    assert accuracy.cosine > 0.999 and (accuracy.verified, accuracy.model_task) == (False, None)


def test_boxes_that_miss_the_labels_make_the_head_a_suspect():
    runs = list(map(HEADS["yolo"], scenes()))
    others = pictures([rows + np.float32([0, 700, 0, 700, 0, 0]) for rows in scenes(seed=5)])
    accuracy = compare_outputs(runs, runs, GATE, data=others)
    assert (accuracy.passed, accuracy.verified, accuracy.score) == (True, False, None)
    assert "the head (read as yolo; set decode)" in accuracy.warnings[0]
    assert score_outputs(runs, AccuracyOptions(decode="yolo"), others).score == 0


def test_a_mapping_states_a_head_that_no_layout_fits():
    def lay_out(rows):
        table = detections.padded(rows)
        boxes = np.concatenate([table[..., [1, 0]], table[..., [3, 2]] - table[..., [1, 0]]], 2) / 640
        return {"t[0]": np.concatenate([table[..., 4:], boxes], 2)}

    head = {"boxes": "t[0][-4:]", "scores": "t[0][0]", "classes": "t[0][1]"}
    head |= {"box_format": "xywh", "axis_order": "yx", "units": "fractions"}
    found, gate = scenes(), AccuracyOptions(decode=head)
    assert score_outputs(map(lay_out, found), gate, pictures(found)).score == 1
    converted = [{"Identity": lay_out(rows)["t[0]"]} for rows in found]
    assert score_outputs(converted, gate, pictures(found, source_names={"Identity": "t[0]"})).score == 1
    assert (gate.runs_user_code, gate.model_dump(mode="json")["decode"]) == (False, head)
    for wrong, cause in (
        ({"scores": "s"}, "names 's', but the outputs"),
        ({"boxes": "t[0][3:]"}, "3 columns"),
    ):
        with pytest.raises(InputError, match=cause):
            score_outputs(map(lay_out, found), AccuracyOptions(decode=head | wrong), pictures(found))
    for wrong in ({"unit": "pixels"}, {"nms": 7}, {"prototypes": "p"}):
        with pytest.raises(ValidationError, match="decode"):
            AccuracyOptions(decode=head | wrong)


def test_an_output_that_the_head_does_not_explain_is_not_verified_by_closeness():
    found = scenes()
    points = np.random.default_rng(0).uniform(0, 640, (1, 40, 10))
    runs, off = ([HEADS["ssd"](rows) | {"landmarks": points + by} for rows in found] for by in (0, 9))
    assert compare_outputs(runs, runs, GATE).verified
    accuracy = compare_outputs(runs, off, GATE)
    assert (accuracy.agreement, accuracy.passed, accuracy.codes) == (1, True, {Code.UNKNOWN_TASK})
    assert compare_outputs(runs, off, AccuracyOptions(model_task="detection")).verified


def test_pictures_of_different_sizes_are_each_read_at_their_own():
    found = scenes()
    data = pictures(found)
    wide = [replace(sample.geometry, input_width=640 + 64 * n) for n, sample in enumerate(data.samples)]
    data.samples = [replace(sample, geometry=view) for sample, view in zip(data.samples, wide, strict=True)]
    runs = list(map(HEADS["detr"], found))
    for run, view in zip(runs, wide, strict=True):
        run["b"][..., ::2] *= 640 / view.input_width
    assert score_outputs(runs, GATE, data).score == 1
