"""What a fleet file's values mean, and which cells they reach."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.fleet.config import load_fleet

PHONE = "phone: S24, project_arn: 'arn:aws:devicefarm:us-west-2:123456789012:project:p'"


def load(folder, top="", model="", device="", devices=""):
    (folder / "fleet.yaml").write_text(
        f"{top}\nmodels: {{m: {{source: m.onnx, {model}}}}}\n"
        f"devices: {{{devices}pi: {{device: pi, {device}}}}}\n"
    )
    return load_fleet(folder / "fleet.yaml")


def test_the_schema_decides_what_a_scalar_is(tmp_path):
    fleet = load(
        tmp_path,
        top="store: 2024.10\nretries: 010\ntags: {commit: 1234e56, on: no}\nmlflow_experiment: 1:30",
        model="calibration: 2024, budget: {latency_ms: 040}, max_relative_error: .inf, exclude_nodes: [007]",
        device="pool: 010, optional: yes, threads: 08, layers: off, "
        "target_options: {a: 4, b: '4', c: true, d: 1.10, e: 0.5}",
    )
    device = fleet.devices["pi"]
    assert (fleet.file.store, fleet.file.retries) == (f"{tmp_path}/2024.10", 10)
    assert (fleet.file.tags, fleet.file.mlflow_experiment) == ({"commit": "1234e56", "on": "no"}, "1:30")
    assert (device.entry.pool, device.entry.optional) == ("010", True)
    assert device.cells[1].budget == {"latency_ms": 40}
    assert device.cells[1].build.options["exclude_nodes"] == ["007"]
    assert repr(sorted(device.cells[0].options.items())) == repr(
        [
            ("calibration", f"{tmp_path}/2024"),
            ("layers", False),
            ("max_relative_error", math.inf),
            ("target_options", {"a": 4, "b": "4", "c": True, "d": "1.10", "e": 0.5}),
            ("threads", 8),
        ]
    )


@given(st.from_regex(r"[0-9][0-9_.exob]{0,7}|yes|No|off|TRUE", fullmatch=True))
def test_a_name_stays_as_it_was_written(tmp_path_factory, text):
    fleet = load(
        tmp_path_factory.getbasetemp(), top=f"project: {text}", device=f"queue: {text}, target: {text}"
    )
    device = fleet.devices["pi"]
    assert {fleet.file.project, device.entry.queue, device.cells[0].options["target"]} == {text}


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"model": "budget: {latency_ms: yes}"}, "models.m.budget.latency_ms"),
        ({"device": "threads: true"}, "devices.pi.threads"),
        ({"device": "timeout_s: 1:30"}, "devices.pi.timeout_s"),
        ({"device": "timeout_s: .inf"}, "devices.pi.timeout_s"),
        ({"device": "threads: !!int abc"}, "devices.pi.threads: the value does not fit its tag !!int"),
        ({"device": "layers: !!bool maybe"}, "does not fit its tag !!bool"),
        ({"device": "queue: !env QUEUE"}, "the tag !env"),
        ({"device": "models: []"}, "devices.pi.models: it names no model"),
        ({"top": "retry_delay_s: .inf"}, "retry_delay_s"),
        ({"top": "retry_delay_s: 1e300"}, "retry_delay_s"),
        ({"top": "assets: ['']"}, "assets.0: it is not an asset's name"),
        ({"top": "timezone: Berlin"}, "timezone: it is not the name of a time zone"),
        ({"top": "defaults: {max_accuracy_drop: 2}"}, "max_accuracy_drop"),
        ({"device": "inputs: '{{ params.data }}', threads: 0"}, "devices.pi.threads"),
        ({"device": "threads: '{{ params.threads }}', runs: few"}, "devices.pi.runs"),
        ({"device": "variants: {int8_fast: {threads: 2}}"}, "its name says int8, but it would run as fp32"),
        ({"device": "variants: {FP16: {threads: 2}}"}, "not a precision that onnxruntime offers"),
        ({"device": "variants: {int8: {precision: fp32}}"}, "its name says int8"),
        ({"device": "runtime: tensorrt, threads: 4"}, "devices.pi.threads: it does not apply to tensorrt"),
        ({"device": "variants: {fp32: {streams: 2}}"}, "fp32.streams: it does not apply to onnxruntime"),
        ({"devices": f"b: 'ssh://pi:hunter2{'x' * 60}@host', "}, "devices.b"),
    ],
)
def test_a_mistake_shows_when_the_file_is_read(tmp_path, parts, cause):
    with pytest.raises(InputError) as caught:
        load(tmp_path, **parts)
    assert cause in caught.value.cause and caught.value.remedy
    assert "hunter2" not in str(caught.value)


def test_a_variant_has_the_precision_of_its_name_in_any_case_and_may_have_only_a_budget(tmp_path):
    variants = "variants: {INT8: {threads: 2}, tight: {budget: {latency_ms: 5}}, int8_b: {precision: int8}}"
    cells = load(tmp_path, device=f"models: [m, m], {variants}").devices["pi"].cells
    assert [(cell.variant, cell.build and cell.build.step.name, cell.budget) for cell in cells] == [
        ("INT8", "quantize", {}),
        ("tight", None, {"latency_ms": 5}),
        ("int8_b", "quantize", {}),
    ]


def test_a_shared_option_reaches_only_the_runtimes_that_take_it(tmp_path):
    fleet = load(
        tmp_path,
        top="defaults: {threads: 4}",
        model="tensorrt_version: 10.3",
        devices=f"orin: {{device: orin, runtime: tensorrt}}, s24: {{{PHONE}}}, ",
    )
    assert {name: device.cells[0].options for name, device in fleet.devices.items()} == {
        "orin": {"tensorrt_version": "10.3"},
        "s24": {"threads": 4},
        "pi": {"threads": 4},
    }


def test_four_million_cells_are_refused_before_they_are_made(tmp_path):
    models = "".join(f"  m{number}: {{source: m.onnx}}\n" for number in range(2000))
    devices = "".join(f"  d{number}: {{device: d}}\n" for number in range(1000))
    (tmp_path / "fleet.yaml").write_text(f"models:\n{models}devices:\n{devices}")
    with pytest.raises(InputError, match="4,000,000 cells, and a fleet may have 100,000"):
        load_fleet(tmp_path / "fleet.yaml")
