"""A night is green only where a cell holds evidence, whatever changed and whatever failed."""

import itertools
import json
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from airflow_edge_provider.engine.workspace import Labels
from airflow_edge_provider.night import evidence
from airflow_edge_provider.night.promote import PromoteStep
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.records import Evidence
from tests.support import models, versions
from tests.support.cells import QUICK, artifact_of, cell, kinds, night, run_step
from tests.support.steady import SLOW_OPERATOR, SteadyDevice

COLOURS = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200), "grey": (130, 130, 130)}
COLOURS |= {"yellow": (220, 220, 40)}
FIRST_CLASSES = ("red", "green", "blue", "grey")


@dataclass(frozen=True)
class Net:
    """A classifier of photos by their mean colour, and all that it takes to use it."""

    input: str = "x"
    output: str = "logits"
    classes: tuple = FIRST_CLASSES
    layout: str = "nchw"
    color: str = "rgb"
    scale: float = 1 / 255
    side: int = 8
    threads: int = 1
    slow: bool = False
    worse: bool = False  # it takes red for green
    seed: int = 0  # another file, with the same answers

    def save(self, folder):
        names = ["green" if self.worse and name == "red" else name for name in self.classes]
        centres = (
            np.array([COLOURS[name] for name in names], "f")[:, :: 1 if self.color == "rgb" else -1] / 255
        )
        bias = -(centres * centres).sum(1) - [
            name != own for name, own in zip(names, self.classes, strict=True)
        ]
        first = self.layout == "nchw"
        nodes = [
            helper.make_node(
                "ReduceMean", [self.input], ["mean"], axes=[2, 3] if first else [1, 2], keepdims=0
            ),
            helper.make_node("Gemm", ["mean", "w", "b"], ["scores"]),
            helper.make_node(SLOW_OPERATOR if self.slow else "Abs", ["zero"], ["nothing"]),
            helper.make_node("Add", ["scores", "nothing"], [self.output]),
        ]
        weights = {"w": 2 * centres.T / (255 * self.scale), "b": bias + self.seed / 1000, "zero": 0}
        weights = {name: np.array(values, "f") for name, values in weights.items()}
        weights["zero"] = np.zeros(len(centres), "f")
        shape = [3, self.side, self.side] if first else [self.side, self.side, 3]
        ends = [models.tensor(self.input, ["N", *shape])], [models.tensor(self.output, ["N", len(centres)])]
        return models.save(folder / "net.onnx", nodes, *ends, weights)

    def options(self, folder, data):
        """``data`` is photos or arrays, with labels; or unlabelled photos."""
        options = QUICK | {"threads": self.threads, "classes": list(self.classes)}
        options["severity"] = {"larger": "info"}  # a longer name is a tenth of so small a file
        noise, pixels = np.random.default_rng(0), {}
        for name in (name for name in COLOURS if name in self.classes):
            for index in range(24):
                colour = COLOURS[name] + noise.normal(0, 5, 3)
                pixels[name, index] = np.broadcast_to(colour, (8, 8, 3)).astype("u1")
        if data == "arrays":
            values = np.stack(list(pixels.values())).astype("f") / 255
            values = values.transpose(0, 3, 1, 2) if self.layout == "nchw" else values
            labels = [self.classes.index(name) for name, _ in pixels]
            np.savez(folder / "val.npz", **{self.input: values}, labels=labels)
            return options | {"validation": folder / "val.npz"}
        for (name, index), image in pixels.items():
            if data == "photos" or name in FIRST_CLASSES:
                (folder / "val" / name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(folder / "val" / name / f"{index}.png")
        options |= {"validation": folder / "val", "preprocess": {"scale": self.scale, "color": self.color}}
        return options | ({} if data == "photos" else {"data": {"labels": "none"}})


CHANGES = {
    "input name": lambda net: replace(net, input="pixel_values"),
    "output name": lambda net: replace(net, output="class_logits"),
    "class count": lambda net: replace(net, classes=("yellow", *net.classes)),
    "class order": lambda net: replace(net, classes=net.classes[::-1]),
    "layout": lambda net: replace(net, layout="nhwc"),
    "preprocessing": lambda net: replace(net, color="bgr", scale=1, side=12),
    "settings": lambda net: replace(net, threads=2),
    "baseline cannot run": lambda net: net,
}
_seeded = random.Random(23)
SCENES = [((change,), "photos") for change in CHANGES] + [
    (
        tuple(
            _seeded.sample([name for name in CHANGES if (name, data) != ("preprocessing", "arrays")], count)
        ),
        data,
    )
    for data, count in itertools.product(("photos", "arrays", "unlabelled photos"), (2, 3, 5))
]


def can_be_compared(changes, data):
    """A record is of one set of samples, and of one set of settings."""
    unable = "baseline cannot run" in changes
    more_samples = "class count" in changes and data != "unlabelled photos"
    other_layout = data == "arrays" and "layout" in changes
    return not ((unable and "settings" in changes) or ((unable or other_layout) and more_samples))


@pytest.mark.parametrize(("changes", "data"), SCENES, ids=lambda value: str(value).replace("'", ""))
def test_no_change_hides_a_slower_or_worse_model_and_a_harmless_one_passes(store, tmp_path, changes, data):
    def tonight(net, device, **labels):
        return night(
            store, net.save(tmp_path), device=device, labels=Labels(**labels), **net.options(tmp_path, data)
        )

    (first,) = tonight(Net(), SteadyDevice()).cells
    assert first.pinned
    changed = Net(seed=1)
    for change in changes:
        changed = CHANGES[change](changed)
    refused = first.sha256 if "baseline cannot run" in changes else None
    comparable = can_be_compared(changes, data)

    harmless = tonight(changed, SteadyDevice(refused=refused))
    assert set(kinds(harmless.cells[0], "error")) == (set() if comparable else {"not_compared"}), (
        harmless.summary
    )
    assert (harmless.status == "passed") == comparable

    check = random.Random(repr(changes)).random() < 0.5
    for harm, kind in (
        ("slow", "slower"),
        ("worse", "answers_changed" if "unlabelled" in data else "less_accurate"),
    ):
        result = tonight(replace(changed, **{harm: True}), SteadyDevice(refused=refused), check=check)
        errors = set(kinds(result.cells[0], "error"))
        assert result.status == "failed"
        assert errors == {kind} if comparable else "not_compared" in errors, result.summary
        check = not check


@pytest.mark.parametrize("with_data", [True, False])
def test_any_one_part_that_fails_ends_not_compared_or_failed_and_keeps_what_the_others_found(
    store, tmp_path, with_data
):
    options = Net().options(tmp_path, "photos") if with_data else QUICK
    night(store, Net().save(tmp_path), device=SteadyDevice(), **options)
    night(store, Net(seed=1).save(tmp_path), device=(device := SteadyDevice()), **options)
    assert len(device._items) == 3
    for item in device._items:
        (harmless,) = night(store, Net(seed=1).save(tmp_path), device=SteadyDevice(item), **options).cells
        assert harmless.outcome in ("not_compared", "failed"), item
        if with_data:
            (harmed,) = night(
                store, Net(slow=True, worse=True).save(tmp_path), device=SteadyDevice(item), **options
            ).cells
            assert ("less_accurate" if "profile" in item else "slower") in kinds(harmed, "error"), item


def test_only_the_listed_kinds_of_evidence_pass():
    every = [None, *(Evidence(kind=kind) for kind in Evidence.model_fields["kind"].annotation.__args__)]
    for speed, accuracy in itertools.product(every, every):
        lacking = [
            name
            for name, given, failing in (
                ("speed", speed, ("missing", "no_data")),
                ("accuracy", accuracy, ("missing",)),
            )
            if given is None or given.kind in failing
        ]
        found = evidence.judge(speed, accuracy)
        assert [(each.kind, each.severity, each.about) for each in found] == [
            ("not_compared", "error", name) for name in lacking
        ]


def test_a_cell_without_evidence_fails_its_night(store):
    assert run_step(NightStep.of(cells=[cell(speed_evidence=None)]), store).status == "failed"


@pytest.mark.parametrize(
    ("spread", "outcome", "status"), [(0.1, "inconclusive", "passed"), (0.6, "not_compared", "failed")]
)
def test_no_verdict_only_warns_where_a_large_slowdown_is_ruled_out(store, tmp_path, spread, outcome, status):
    night(store, Net().save(tmp_path), device=SteadyDevice(), **QUICK)
    result = night(store, Net(seed=1).save(tmp_path), device=SteadyDevice(spread=spread), **QUICK)
    assert (result.status, result.cells[0].outcome) == (status, outcome)


def test_only_the_preprocessing_changes_and_promoting_accepts_it(store, tmp_path):
    options = Net().options(tmp_path, "photos") | {"device": SteadyDevice()}
    model = Net().save(tmp_path)
    night(store, model, **options)
    options["preprocess"] = {"color": "bgr"}
    for _ in range(2):
        (swapped,) = night(store, model, **options).cells
        assert (swapped.score, swapped.baseline_score, swapped.outcome) == (0.5, 1, "less_accurate")
        assert swapped.speed_evidence == evidence.SAME_FILE
        loss = next(found for found in swapped.findings if found.kind == "less_accurate")
        assert "it differs from the baseline in preprocess (color rgb -> bgr; scale " in loss.detail
    run_step(PromoteStep.of(model=swapped.promote_id), store)
    (accepted,) = night(store, model, **options).cells
    assert (kinds(accepted, "error"), accepted.accuracy_evidence) == ([], evidence.SAME_FILE)


def test_a_baseline_keeps_what_its_preprocessors_configuration_said(store, tmp_path):
    def tonight(net, size):
        config = {
            "size": {"height": size, "width": size},
            "do_rescale": net.scale != 1,
            "do_normalize": False,
        }
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
        options = net.options(tmp_path, "photos") | {"preprocess": tmp_path}
        return night(store, net.save(tmp_path), device=SteadyDevice(), **options).cells[0]

    assert tonight(Net(), 8).score == 1
    retrained = tonight(Net(scale=1, side=12, worse=True), 12)
    assert (retrained.baseline_score, retrained.accuracy_evidence) == (1, evidence.COMPARED)
    assert "settings_changed" not in kinds(retrained)


@pytest.mark.parametrize(
    ("data", "kind"), [("photos", "less_accurate"), ("unlabelled photos", "answers_changed")]
)
def test_the_baseline_is_a_control_when_the_users_function_changes(store, tmp_path, monkeypatch, data, kind):
    def prepare(image):
        return np.asarray(image, "f").transpose(2, 0, 1)[:: steps[0]] / 255

    monkeypatch.setattr(versions, "prepare", prepare, raising=False)
    steps, model = [1], Net().save(tmp_path)
    options = Net().options(tmp_path, data) | {"preprocess": "tests.support.versions:prepare"}
    runs = (Labels(dag_id="nights", run_id=str(number)) for number in itertools.count())
    night(store, model, device=SteadyDevice(), labels=next(runs), **options)
    steps[0] = -1
    for _ in range(2):
        (misread,) = night(store, model, device=SteadyDevice(), labels=next(runs), **options).cells
        assert set(kinds(misread, "error")) == {"not_compared", kind}


def test_arrays_that_suit_only_the_new_model_do_not_turn_its_loss_into_a_gain(store, tmp_path):
    options = Net().options(tmp_path, "arrays") | {"device": SteadyDevice()}
    night(store, Net().save(tmp_path), **options)
    arrays = dict(np.load(options["validation"]))
    np.savez(options["validation"], **arrays | {"x": arrays["x"][:, ::-1] * 0.5})
    for _ in range(2):
        worse = night(store, Net(color="bgr", scale=0.5 / 255, worse=True).save(tmp_path), **options)
        assert worse.cells[0].score > worse.cells[0].baseline_score and worse.status == "failed"
    assert "the data may be prepared for the new model alone" in worse.summary
    assert night(store, Net(color="bgr", scale=0.5 / 255).save(tmp_path), **options).status == "passed"


def test_harder_data_alone_fails_nothing_and_becomes_the_control(store, tmp_path):
    options = QUICK | {"validation": versions.validation(tmp_path / "val.npz"), "device": SteadyDevice()}
    model = versions.classifier(tmp_path / "a.onnx", 0)
    (first,) = night(store, model, **options).cells
    labels = np.arange(versions.SAMPLES) % 4
    np.savez(options["validation"], x=np.eye(len(labels), dtype="f"), labels=np.where(labels == 3, 0, labels))
    (harder,) = night(store, model, **options).cells
    assert (harder.score, kinds(harder, "error"), harder.control_id) == (0.75, [], harder.invocation_id)
    (later,) = night(store, versions.classifier(tmp_path / "b.onnx", 0, seed=1), **options).cells
    assert (kinds(later, "error"), later.control_id) == ([], harder.invocation_id)
    assert first.control_id is None


def test_a_new_class_does_not_make_up_for_a_loss_on_the_others(store, tmp_path):
    night(store, Net().save(tmp_path), device=SteadyDevice(), **Net().options(tmp_path, "photos"))
    net = Net(classes=(*FIRST_CLASSES, "yellow"), worse=True)
    result = night(store, net.save(tmp_path), device=SteadyDevice(), **net.options(tmp_path, "photos"))
    assert result.cells[0].score == result.cells[0].baseline_score == 0.8
    assert "on the baseline's classes, accuracy fell from 1 to 0.75" in result.summary


def test_a_smaller_batch_is_no_measure_of_speed(store, tmp_path):
    night(store, models.cnn(tmp_path / "a.onnx", batch=8), device=SteadyDevice(), **QUICK)
    result = night(store, models.cnn(tmp_path / "b.onnx", batch=1), device=SteadyDevice(), **QUICK)
    assert result.cells[0].outcome == "not_compared" and "the baseline on image 8x3x16x16" in result.summary


@pytest.mark.parametrize("tonights_file", ["the promoted one", "another"])
def test_a_file_that_was_promoted_unmeasured_is_compared_once_unless_it_was_forced(
    store, tmp_path, tonights_file
):
    options = Net().options(tmp_path, "photos") | {"device": SteadyDevice()}
    night(store, Net().save(tmp_path), **options)
    worse = run_step(PromoteStep.of(model=Net(worse=True).save(tmp_path)), store)
    model = (
        worse
        if tonights_file == "the promoted one"
        else artifact_of(store, Net(worse=True, seed=1).save(tmp_path))
    )
    assert night(store, model, labels=Labels(check=True), **options).status == "failed"
    seen = night(store, model, **options)
    assert seen.cells[0].outcome == "less_accurate" and "fell from 1 to 0.75" in seen.summary
    (after,) = night(store, model, **options).cells
    assert (kinds(after, "error"), after.baseline_sha256) == ([], worse.sha256)

    slow = run_step(PromoteStep.of(model=Net(worse=True, slow=True).save(tmp_path), force=True), store)
    assert night(store, slow, **options).status == "passed"
