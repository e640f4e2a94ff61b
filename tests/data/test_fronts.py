"""The options of data in a fleet file, as flags and as an operator's arguments."""

from airflow_edge_provider import operators
from airflow_edge_provider.cli.flags import value_for
from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.fleet.config import load_fleet

FLEET = """
defaults: {preprocess: imagenet}
models:
  preset: {source: a.onnx, inputs: photos, calibration: photos, classes: [007, no, cat], labels: none}
  hub: {source: facebook/detr-resnet-50, calibration: p, preprocess: google/vit, labels: val.json}
  folder: {source: models/saved, calibration: a.csv, preprocess: models/minilm, classes: names.txt}
  mapping: {source: a.onnx, calibration: p, preprocess: {size: 32, scale: 1/255, mean: 0.5, antialias: no}}
devices:
  worker: {device: local, variants: [int8]}
"""


def test_a_fleet_file_anchors_paths_and_leaves_names_alone(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "fleet.yaml").write_text(FLEET)
    fleet = load_fleet(tmp_path / "fleet.yaml")
    mapping = {"size": [32, 32], "scale": 1 / 255, "mean": [0.5], "antialias": False}
    expected = {
        "preset": {"preprocess": "imagenet", "classes": ["007", "no", "cat"], "labels": "none"},
        "hub": {"preprocess": "google/vit", "labels": f"{tmp_path}/val.json"},
        "folder": {"preprocess": f"{tmp_path}/models/minilm", "classes": f"{tmp_path}/names.txt"},
        "mapping": {"preprocess": mapping},
    }
    for cell in fleet.devices["worker"].cells:
        for options in (cell.options, cell.build.options):
            assert {key: options[key] for key in options if key in DataOptions.model_fields} == expected[
                cell.model
            ]
    sources = [fleet.exports[name]["model"] for name in ("hub", "folder")]
    assert sources == ["facebook/detr-resnet-50", f"{tmp_path}/models/saved"]
    assert fleet.exports["preset"]["preprocess"] == "imagenet"


def test_flags_give_a_file_a_list_or_a_mapping():
    def value(name, given):
        return value_for(name, DataOptions.model_fields[name], given)

    assert value("classes", ["names.txt"]) == "names.txt"
    assert value("classes", ["cat, dog"]) == value("classes", ["cat", "dog"]) == ["cat", "dog"]
    assert value("preprocess", '{"size": 8}') == {"size": 8}


def test_every_operator_that_takes_data_hands_its_options_on():
    options = {"preprocess": "yolo", "labels": "a", "classes": ["b"], "text_column": "c", "label_column": "d"}
    for name in (
        "ExportOnnx",
        "OptimizeOnnx",
        "OrtQuantize",
        "TrtexecCompile",
        "TfliteCompile",
        "Profile",
        "Invoke",
    ):
        task = getattr(operators, f"{name}Operator")(task_id=name, model="a.onnx", **options)
        assert task.build_step({}).data_options() == options | {
            "batch_axes": {},
            "max_samples": None,
            "text_pair_column": None,
        }
        assert {"preprocess", "labels", "classes"} <= set(task.template_fields)
