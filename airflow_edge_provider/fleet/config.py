"""A fleet file, checked and expanded into its cells. It reads that one file, and nothing else."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_edge_provider.analysis.findings import Budget
from airflow_edge_provider.analysis.gate import AccuracyOptions
from airflow_edge_provider.devices.device_farm.phone import Phone
from airflow_edge_provider.errors import InputError, nearest
from airflow_edge_provider.fleet import document
from airflow_edge_provider.fleet.document import Where
from airflow_edge_provider.fleet.options import Checker, Option, anchored, has_template, option_names
from airflow_edge_provider.fleet.schema import DeviceEntry, FleetFile, ModelEntry, Options
from airflow_edge_provider.runtimes.options import refused_options
from airflow_edge_provider.runtimes.tensorrt.shapes import by_input
from airflow_edge_provider.steps.builds import build_step
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep

# Runtime -> its default variants, and the step that builds each precision.
_RUNTIMES: dict[str, tuple[list[str], dict[str, str]]] = {
    "onnxruntime": (["fp32", "int8"], {"fp32": "optimize", "int8": "quantize"}),
    "tensorrt": (["fp16"], dict.fromkeys(["fp32", "fp16", "int8"], "tensorrt")),
    "litert": (["fp16"], dict.fromkeys(["fp32", "fp16", "int8"], "tflite")),
}
_PRECISIONS = ("fp32", "fp16", "int8")
_DATA = {"calibration", "validation"}
_PLACES = ("worker", "device")
_PRECISION_WORD = re.compile(r"(?:b?fp?|float|u?int)(?:4|8|16|32)(?!\d)")
MAX_CELLS = 100_000


@dataclass(frozen=True)
class Build:
    step: str
    options: Options
    on_device: bool


@dataclass(frozen=True)
class FleetCell:
    model: str
    variant: str
    build: Build | None  # None runs the exported model itself
    options: Options
    budget: Options


@dataclass(frozen=True)
class FleetDevice:
    entry: DeviceEntry
    address: str | dict[str, Any]
    cells: list[FleetCell]


@dataclass(frozen=True)
class Fleet:
    file: FleetFile
    exports: dict[str, Options]  # by model: the arguments of its export
    devices: dict[str, FleetDevice]
    folder: Path  # where the fleet file lies


def load_fleet(path: Path) -> Fleet:
    return _Loader(document.load(path.absolute())).fleet()


def _runtime_of(entry: DeviceEntry) -> str:
    return entry.runtime or ("litert" if entry.phone else "onnxruntime")


def _at_opt(options: dict[str, Option]) -> dict[str, Option]:
    """Ranges of shapes are for an engine's build. Everything else takes their ``opt``."""
    shapes = options.get("shapes")
    if not (shapes and isinstance(shapes.value, dict)):
        return dict(options)
    plain = {
        name: each.get("opt", each) if isinstance(each, dict) else each
        for name, each in by_input(shapes.value).items()
    }
    return options | {"shapes": Option(plain, shapes.where)}


class _Loader:
    def __init__(self, source: document.Document) -> None:
        self._document = source
        self._check = Checker(source)
        self._file: FleetFile = self._check.parse(FleetFile, source.values)
        self._run_keys = option_names(ProfileStep, AccuracyOptions) | _DATA
        builds = {step for _, steps in _RUNTIMES.values() for step in steps.values()}
        # For a model, python is its exporter's; for a device or variant, the converter's.
        self._shared_keys = (self._run_keys | option_names(*map(build_step, builds)) | {"build_on"}) - {
            "precision",
            "python",
        }

    def fleet(self) -> Fleet:
        file, folder = self._file, self._document.path.parent
        cells = sum(
            len(entry.models or file.models) * len(entry.variants or _RUNTIMES[_runtime_of(entry)][0])
            for entry in file.devices.values()
        )
        if cells > MAX_CELLS:
            cause = f"it has {cells:,} cells, and a fleet may have {MAX_CELLS:,}"
            raise self._document.error((), cause, "split it, or give each device its models")
        defaults = self._check.take(file.defaults, ("defaults",), self._shared_keys)
        exports, shared = {}, {}
        for name, entry in file.models.items():
            where, valid = ("models", name), self._shared_keys | option_names(ExportStep)
            own = self._check.take(entry.model_extra or {}, where, valid, ModelEntry.model_fields)
            source = {"model": anchored("source", entry.source, folder), "timeout_s": entry.timeout_s}
            exports[name] = source | self._check.options_for(ExportStep, _at_opt(own), where)
            shared[name] = {key: option for key, option in own.items() if key in self._shared_keys}
        devices = {name: self._device(name, entry, defaults, shared) for name, entry in file.devices.items()}
        phones = sum(isinstance(device.address, dict) for device in devices.values())
        if file.max_device_minutes and file.max_device_minutes < phones:
            cause = f"{phones} phones need at least a minute each"
            raise self._document.error(("max_device_minutes",), cause, f"raise it to {phones} or more")
        return Fleet(
            file.model_copy(update={"store": anchored("store", file.store, folder)}), exports, devices, folder
        )

    def _device(
        self,
        name: str,
        entry: DeviceEntry,
        defaults: dict[str, Option],
        models: Mapping[str, dict[str, Option]],
    ) -> FleetDevice:
        where = ("devices", name)
        runtime = _runtime_of(entry)
        variants, steps = _RUNTIMES[runtime]
        valid = self._run_keys | option_names(*map(build_step, set(steps.values())))
        valid |= {"build_on"} if runtime == "onnxruntime" else set()
        phone_keys = set(Phone.model_fields) if entry.phone else set()
        own = self._check.take(
            entry.model_extra or {}, where, valid - {"precision"} | phone_keys, DeviceEntry.model_fields
        )
        address = self._address(
            entry, runtime, {key: own.pop(key).value for key in phone_keys & own.keys()}, where
        )
        for model in entry.models or ():
            if model not in models:
                raise self._document.error(
                    (*where, "models"), f"there is no model {model!r}", nearest(model, models)
                )
        refused = refused_options(runtime)
        cells = []
        for variant, values in (entry.variants or {each: {} for each in variants}).items():
            at = (*where, "variants", variant)
            specific = self._check.take(values, at, valid | {"precision", "budget"})
            budget = (
                self._check.parse(Budget, specific.pop("budget").value, (*at, "budget"))
                if "budget" in specific
                else Budget()
            )
            for key in refused:
                if (option := (own | specific).get(key)) and option.value:
                    raise self._document.error(option.where, f"it does not apply to {runtime}", "remove it")
            precision = self._precision(variant, specific, runtime, at, has_options=bool(values))
            for model in entry.models or models:
                shared = defaults | models[model]
                options = {key: shared[key] for key in shared if key not in refused} | own | specific
                budgets = (self._file.models[model].budget, entry.budget, budget)
                cells.append(
                    FleetCell(
                        model=model,
                        variant=variant,
                        build=self._build(steps[precision], precision, options, at),
                        options=self._run_options(options, at),
                        budget={key: limit for each in budgets for key, limit in each if limit is not None},
                    )
                )
        return FleetDevice(entry, address, cells)

    def _address(
        self, entry: DeviceEntry, runtime: str, phone: Options, where: Where
    ) -> str | dict[str, Any]:
        if (entry.device is None) == (entry.phone is None):
            remedy = "give device (local, or an ssh connection's id) or phone, but not both"
            raise self._document.error(where, "it must name one device", remedy)
        if entry.device is not None:
            if any(mark in entry.device for mark in "@:") and not has_template(entry.device):
                self._check_url(entry.device, (*where, "device"))
            return entry.device
        if runtime != "litert":
            raise self._document.error((*where, "runtime"), "a phone runs litert", "leave runtime out")
        return self._check.parse(Phone, {"phone": entry.phone, **phone}, where).model_dump()

    def _check_url(self, address: str, where: Where) -> None:
        """Now, because Airflow stores a task's arguments as soon as it has parsed the DAG."""
        from airflow_edge_provider.devices.address import direct_device

        try:
            direct_device(address)
        except InputError as error:
            raise self._document.error(where, error.cause, error.remedy) from None

    def _precision(
        self, variant: str, options: dict[str, Option], runtime: str, where: Where, *, has_options: bool
    ) -> str:
        variants, steps = _RUNTIMES[runtime]
        name, given = variant.lower(), options.pop("precision", None)
        if given:
            precision = str(given.value)
        else:
            precision = name if name in _PRECISIONS or not has_options else variants[0]
        if precision not in steps:
            cause = f"{precision!r} is not a precision that {runtime} offers"
            raise self._document.error(given.where if given else where, cause, nearest(precision, steps))
        named = _PRECISION_WORD.findall(name) if not given or name in _PRECISIONS else []
        if named and precision not in named:
            cause = f"its name says {named[0]}, but it would run as {precision}"
            raise self._document.error(where, cause, "give it the precision that you mean, or rename it")
        applies = self._run_keys | option_names(build_step(steps[precision])) | {"build_on"}
        for key in options.keys() - applies:
            remedy = "remove it, or give the variant the precision that it belongs to"
            raise self._document.error(options[key].where, f"it does not apply to {precision}", remedy)
        return precision

    def _build(self, step: str, precision: str, options: dict[str, Option], where: Where) -> Build | None:
        if step == "optimize" and "level" not in options:
            return None
        place = options.get("build_on", Option("worker", where))
        if place.value not in _PLACES:
            raise self._document.error(
                place.where, f"{place.value!r} is not valid", nearest(str(place.value), _PLACES)
            )
        options = dict(options) if step == "tensorrt" else _at_opt(options)
        cache = options.get("calibration_cache")
        if cache and precision != "int8" and cache.where[:-1] != where:
            del options["calibration_cache"]  # it is for the model's INT8 variants
        chosen = self._check.options_for(
            build_step(step), options | {"precision": Option(precision, where)}, where
        )
        tied = step == "tensorrt" or chosen.get("level") == "all"
        return Build(step, chosen, tied or (place.value == "device" and step != "tflite"))

    def _run_options(self, options: dict[str, Option], where: Where) -> Options:
        options = _at_opt(options)
        found = self._check.options_for(ProfileStep, options, where) | self._check.options_for(
            InvokeStep, options, where
        )
        return found | dict(self._data(options))

    def _data(self, options: dict[str, Option]) -> Iterator[tuple[str, str]]:
        for key in sorted(_DATA & options.keys()):
            if not isinstance(options[key].value, str):
                raise self._document.error(
                    options[key].where, "it is not text", "give a path, a URL or a function"
                )
            yield key, str(options[key].value)
