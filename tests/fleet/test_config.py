import codecs
import textwrap

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.fleet import document
from airflow_edge_provider.fleet.config import load_fleet

PLAIN = """\
project: vision
models:
  net:
    source: net.onnx
devices:
  pi:
    device: pi
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        content = text if isinstance(text, bytes) else textwrap.dedent(text).encode()
        (tmp_path / "fleet.yaml").write_bytes(content)
        return load_fleet(tmp_path / "fleet.yaml")

    return load


def test_every_model_runs_on_every_device_in_every_variant(load, tmp_path):
    fleet = load("""
        models:
          resnet: {source: models/r.onnx, calibration: data/c.npz, budget: {latency_ms: 40, size_mb: 9}}
          encoder: {source: "my.text:build", inputs: "s3://bucket/sample.npz", shapes: {ids: [1, 128]}}
        devices:
          pi: {device: pi, budget: {latency_ms: 90}}
          orin:
            device: orin
            runtime: tensorrt
            models: [resnet]
            variants: {fp16: {}, dla: {precision: int8, dla_core: 0}}
          s24:
            phone: Samsung Galaxy S24
            project_arn: arn:aws:devicefarm:us-west-2:123456789012:project:5e01a8c7-c861-4c0a-b1d5-5ec6e6c6dd2
            target: gpu
    """)
    cells = {(c.model, name, c.variant): c for name, device in fleet.devices.items() for c in device.cells}
    assert {key: each.build and each.build.step.name for key, each in cells.items()} == {
        ("resnet", "pi", "fp32"): None,
        ("encoder", "pi", "fp32"): None,
        ("resnet", "pi", "int8"): "quantize",
        ("encoder", "pi", "int8"): "quantize",
        ("resnet", "orin", "fp16"): "tensorrt",
        ("resnet", "orin", "dla"): "tensorrt",
        ("resnet", "s24", "fp16"): "tflite",
        ("encoder", "s24", "fp16"): "tflite",
    }
    assert [each["model"] for each in fleet.exports.values()] == [
        f"{tmp_path}/models/r.onnx",
        "my.text:build",
    ]
    assert fleet.exports["encoder"]["inputs"] == "s3://bucket/sample.npz"
    assert cells["resnet", "pi", "fp32"].budget == {"latency_ms": 90, "size_mb": 9}
    dla = cells["resnet", "orin", "dla"].build
    assert dla.options == {"precision": "int8", "dla_core": 0, "calibration": f"{tmp_path}/data/c.npz"}
    assert dla.on_device and not cells["resnet", "pi", "int8"].build.on_device


def test_a_variant_overrides_its_device_then_its_model_then_the_defaults(load):
    fleet = load("""
        defaults: {runs: 1, processes: 1, threads: 1, settle_s: 1}
        models: {net: {source: n.onnx, processes: 2, threads: 2, settle_s: 2}}
        devices: {pi: {device: pi, threads: 3, settle_s: 3, variants: {fp32: {settle_s: 4}}}}
    """)
    assert fleet.devices["pi"].cells[0].options == {"runs": 1, "processes": 2, "threads": 3, "settle_s": 4}


@pytest.mark.parametrize(
    ("old", "new", "cause", "remedy"),
    [
        ("project:", "projcet:", "line 1: projcet: unknown key", "'project'"),
        ("devices:", "device:", "line 5: device: unknown key", "'devices'"),
        ("source:", "sorce:", "line 4: models.net.sorce: unknown key", "'source'"),
        ("net.onnx", "n.onnx\n    calibraton: c.npz", "line 5: models.net.calibraton", "'calibration'"),
        ("net.onnx", "n.onnx\n    budget: {latency: 4}", "models.net.budget.latency", "'latency_ms'"),
        ("net.onnx", "n.onnx\n    recipe: statik", "models.net.recipe: 'statik'", "'static'"),
        ("device: pi", "device: pi\n    optinal: true", "line 8: devices.pi.optinal", "'optional'"),
        ("device: pi", "device: pi\n    runtime: tensort", "devices.pi.runtime", "'tensorrt'"),
        ("device: pi", "device: pi\n    variants: [int9]", "devices.pi.variants.int9", "'int8'"),
        ("device: pi", "device: pi\n    variants: [fp16]", "not a precision that onnxruntime", "'fp32'"),
        ("device: pi", "device: pi\n    variants: {x: {recipe: static}}", "not apply to fp32", "precision"),
        ("device: pi", "device: pi\n    models: [nett]", "no model 'nett'", "'net'"),
        ("device: pi", "device: pi\n    threads: 0", "line 8: devices.pi.threads", "docs/fleet.md"),
        ("device: pi", "device: pi\n    dla_core: 0", "devices.pi.dla_core: unknown key", ""),
        ("device: pi", "device: pi\n    build_on: devise", "devices.pi.build_on", "'device'"),
        ("device: pi", "device: pi\n    phone: Pixel", "must name one device", "not both"),
        ("device: pi", "phone: Pixel", "devices.pi.project_arn", ""),
        ("device: pi", "device: ssh://me:hunter2@pi", "holds a secret", "ssh connection"),
        ("project: vision", "severity: {slowr: warning}", "severity.slowr", "'slower'"),
        ("project: vision", "schedule: every night", "line 1: schedule: it is not a cron", ""),
        ("project: vision", "dag_id: my dag", "line 1: dag_id", ""),
        ("    device: pi", "\tdevice: pi", "line 7: found character that cannot start", "never tabs"),
        ("device: pi", "device: pi\n  pi: {device: b}", "duplicate key; it is also on line 6", "rename"),
        ("net.onnx", "!!python/object/apply:os.getpid []", "line 4", ""),
        ("project: ", "project:\xa0", "line 2: mapping values are not allowed", "ordinary space"),
        ("project:", "```yaml\nproject:", "line 1: found character that cannot start", ""),
        (PLAIN, "", "it is empty", "models and devices"),
    ],
)
def test_a_mistake_is_named_with_its_key_and_the_nearest_valid_one(load, old, new, cause, remedy):
    with pytest.raises(InputError) as caught:
        load(PLAIN.replace(old, new))
    assert cause in caught.value.cause and remedy in caught.value.remedy
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + PLAIN.encode(),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.encode("utf-16"),
        b"---\n" + PLAIN.encode().rstrip(),
    ],
)
def test_files_from_other_editors_mean_the_same(load, content):
    assert load(content) == load(PLAIN)


def test_windows_1252_is_read_with_a_warning_and_what_is_not_text_is_refused(load, caplog):
    text = PLAIN.replace("vision", "café")
    assert load(text.encode("cp1252")) == load(text)
    assert "read as Windows-1252; if 'café' is wrong" in caplog.text
    with pytest.raises(InputError, match="is not text in UTF-8"):
        load(PLAIN.encode("utf-16-le"))
    with pytest.raises(InputError, match=r"control character U\+001B"):
        load(PLAIN.replace("vision", "\x1b").encode())


def test_names_and_versions_stay_as_written(load):
    fleet = load("""
        models: {007: {source: n.onnx}}
        devices:
          no: {device: orin, runtime: tensorrt, tensorrt_version: 10.10, threshold: 5e-2, models: [007]}
    """)
    (cell,) = fleet.devices["no"].cells
    assert (cell.model, cell.options) == ("007", {"tensorrt_version": "10.10", "threshold": 0.05})


def test_anchors_work_but_cannot_blow_up(load):
    shared = PLAIN.replace("  pi:\n", "  pi: &pi\n    threads: 2\n") + "  twin: {<<: *pi, device: twin}\n"
    assert load(shared).devices["twin"].cells[0].options == {"threads": 2}
    bomb = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))
    with pytest.raises(InputError, match="aliases expand too far"):
        load(bomb)
    with pytest.raises(InputError, match="larger than 4 MiB"):
        load(b"#" * (5 << 20))


names = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | names,
    lambda each: st.lists(each) | st.dictionaries(names, each),
    max_leaves=8,
)


@given(st.dictionaries(names, values, max_size=4))
def test_whatever_yaml_writes_is_read_back(tmp_path_factory, mapping):
    path = tmp_path_factory.getbasetemp() / "property.yaml"
    path.write_text(yaml.safe_dump(mapping, allow_unicode=True, default_style='"'), encoding="utf-8")
    assert document.load(path).values == mapping


@given(st.integers(0, len(PLAIN)), st.text("[]{}:&*!-#'\"\t\n 1a", max_size=4))
def test_a_damaged_file_loads_or_is_refused_with_a_remedy(tmp_path_factory, at, noise):
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(PLAIN[:at] + noise + PLAIN[at:])
    try:
        assert load_fleet(path).devices
    except InputError as error:
        assert str(path) in error.cause and error.remedy


READY = """
    models:
      net: {source: net.onnx, calibration: c.npz}
      lite: {source: lite.tflite}
    devices:
      pi: {device: pi, %s}
"""


def builds_of(fleet):
    cells = fleet.devices["pi"].cells
    return {(cell.model, cell.variant): cell.build and cell.build.options for cell in cells}


def test_a_variant_with_a_source_takes_that_file_for_the_models_that_have_one(load, tmp_path):
    variants = "variants: {fp32: {}, their_int8: {source: {net: q.tflite}, threads: 2}}"
    fleet = load(READY % variants)
    assert builds_of(fleet) == {
        ("net", "fp32"): None,
        ("lite", "fp32"): None,
        ("net", "their_int8"): {"source": str(tmp_path / "q.tflite")},
    }
    assert fleet.devices["pi"].cells[-1].options == {"threads": 2, "calibration": str(tmp_path / "c.npz")}


def test_nothing_is_built_from_a_tflite_source(load):
    assert list(builds_of(load(READY % "runtime: litert"))) == [("net", "fp16"), ("lite", "source")]
    assert builds_of(load(READY % "variants: [int8]"))["lite", "int8"] == {"precision": "int8"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("variants: {v: {source: q.onnx}}", "runs 2 models"),
        ("variants: {v: {source: {nett: q.onnx}}}", "runs no model 'nett'"),
        ("variants: {v: {source: [q.onnx]}}", "neither a file nor a mapping"),
        ("variants: {v: {source: {net: q.engine}}}", "not an ONNX or TFLite file"),
        ("variants: {v: {source: {net: q.onnx}, recipe: dynamic}}", "recipe: nothing is built"),
        ("runtime: tensorrt, variants: {v: {source: {net: q.onnx}}}", "which tensorrt does not run"),
    ],
)
def test_a_ready_file_that_cannot_be_used_is_refused_with_its_line(load, keys, message):
    with pytest.raises(InputError, match=f"line 6: .*{message}"):
        load(READY % keys)


def test_a_devices_variants_may_span_runtimes(load):
    variants = "{int8: {}, lite: {runtime: litert}, trt: {runtime: tensorrt, precision: int8, dla_core: 0}}"
    fleet = load(f"{PLAIN}    threads: 2\n    build_on: device\n    variants: {variants}\n")
    cells = fleet.devices["pi"].cells
    found = [(cell.build.step.name, cell.build.on_device, cell.options.get("threads")) for cell in cells]
    assert found == [("quantize", True, 2), ("tflite", False, 2), ("tensorrt", True, None)]
    assert [cell.build.options["precision"] for cell in cells[1:]] == ["fp16", "int8"]


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ("{v: {runtime: lite_rt}}", "variants.v.runtime.*'lite_rt' is not valid"),
        ("{v: {runtime: [litert]}}", "is not valid"),
        ("{int4: {runtime: litert}}", "not a precision that litert offers"),
        ("{v: {runtime: tensorrt, threads: 2}}", "does not apply to tensorrt"),
        ("{int8: {dla_core: 0}, v: {runtime: tensorrt}}", "does not apply"),
        ("{v: {runtime: onnxruntime, source: q.tflite}}", "which onnxruntime does not run"),
    ],
)
def test_a_variants_runtime_is_checked(load, variants, message):
    with pytest.raises(InputError, match=message):
        load(f"{PLAIN}    variants: {variants}\n")
