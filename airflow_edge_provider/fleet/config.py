"""A fleet file, checked and expanded into its cells. It reads that one file, and nothing else."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.data.options import is_hub_id
from airflow_edge_provider.devices.address import KINDS, Address
from airflow_edge_provider.devices.base import DeviceKind
from airflow_edge_provider.errors import InputError, nearest
from airflow_edge_provider.fleet import document
from airflow_edge_provider.fleet.document import Where
from airflow_edge_provider.fleet.options import (
    Checker,
    Option,
    anchored,
    has_template,
    holds,
    keys_of,
    option_names,
)
from airflow_edge_provider.fleet.ready import format_named, ready_files
from airflow_edge_provider.fleet.schema import DeviceEntry, FleetFile, ModelEntry, Options
from airflow_edge_provider.night.budget import Budget
from airflow_edge_provider.options import applies_to
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.runtimes.catalog import BuildStep, RuntimeEntry
from airflow_edge_provider.runtimes.onnxruntime.targets import build_target
from airflow_edge_provider.runtimes.tensorrt.shapes import by_input
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.tflite import options as tflite_options
from airflow_edge_provider.urls import without_secrets

_PRECISION_WORD = re.compile(r"(?:b?fp?|float|u?int)(?:4|8|16|32)(?!\d)")
MAX_CELLS = 100_000
_OWN_VARIANT = "source"  # the default for a model that is a TFLite file


@dataclass(frozen=True)
class Build:
    step: BuildStep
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
    address: Address
    cells: list[FleetCell]


@dataclass(frozen=True)
class Fleet:
    file: FleetFile
    exports: dict[str, Options]  # by model: the arguments of its export
    devices: dict[str, FleetDevice]
    folder: Path  # where the fleet file lies


def load_fleet(path: Path) -> Fleet:
    return _Loader(document.load(path.absolute())).fleet()


def _is_hub_model(source: str, folder: Path) -> bool:
    """Without an owner's name, a source is a file or a folder."""
    return "/" in source and is_hub_id(source, folder)


@cache
def _refused_by(runtime: str) -> set[str]:
    return {key for key, field in keys_of(InvokeStep, ProfileStep).items() if not applies_to(field, runtime)}


def _taken_by(runtime: RuntimeEntry, options: Mapping[str, Option]) -> dict[str, Option]:
    return {key: option for key, option in options.items() if key not in _refused_by(runtime.name)}


def _share_of(
    runtime: RuntimeEntry, runtimes: Iterable[RuntimeEntry], options: Mapping[str, Option]
) -> dict[str, Option]:
    """A device's options, without those that are meant for its other ``runtimes``."""
    of_any = {key for other in runtimes for key in _taken_by(other, options)}
    return {key: options[key] for key in options if key not in of_any & _refused_by(runtime.name)}


def _build_keys(builds: Iterable[BuildStep | None]) -> set[str]:
    steps = list(filter(None, builds))
    keys = option_names(*(pkgutil.resolve_name(build.step) for build in steps))
    keys = keys.union(*map(_hosted_keys, steps))
    return keys | ({"build_on"} if any(len(_places(build)) > 1 for build in steps) else set())


def _places(build: BuildStep) -> list[str]:
    """What ``build_on`` may be. The first is the default."""
    own: list[str] = ["worker", "device"] if build.place == "either" else [build.place]
    return [*own, build.hosted.name] if build.hosted else own


def _address_keys(kind: DeviceKind | None) -> set[str]:
    return set(kind.settings.model_fields) if kind and kind.settings else set()


def _hosted_keys(build: BuildStep) -> set[str]:
    """The keys that apply only where a service makes this build."""
    if build.hosted is None:
        return set()
    here, there = (option_names(pkgutil.resolve_name(step.step)) for step in (build, build.hosted))
    return there - here | _address_keys(KINDS[build.hosted.name])


def _kind_by_key(entry: DeviceEntry) -> DeviceKind | None:
    """The kind of a device that a key of its own names, such as ``phone``.

    Beside another device, the key of a service such as ``ai_hub`` only says where to build.
    """
    given = entry.model_extra or {}
    named = [kind for kind in KINDS.values() if kind.settings and given.get(kind.name) is not None]
    others = [kind for kind in named if kind.name not in catalog.builds()]
    return next(iter(others if others or entry.device else named), None)


def _at_opt(options: dict[str, Option]) -> dict[str, Option]:
    """Ranges of shapes are for an engine's build. Everything else takes their ``opt``."""
    shapes = options.get("shapes")
    if not (shapes and isinstance(shapes.value, dict)):
        return dict(options)
    plain = {
        name: shape.get("opt", shape) if isinstance(shape, dict) else shape
        for name, shape in by_input(shapes.value).items()
    }
    return options | {"shapes": Option(plain, shapes.where)}


class _Loader:
    def __init__(self, source: document.Document) -> None:
        self._document, self._error, self._folder = source, source.error, source.path.parent
        builds = [pkgutil.resolve_name(build.step) for build in catalog.builds().values()]
        settings = [kind.settings for kind in KINDS.values() if kind.settings]
        self._check = Checker(source, keys_of(*builds, *settings, ExportStep, InvokeStep, ProfileStep))
        self._file: FleetFile = self._check.parse(FleetFile, source.values)
        # A cell is checked on the data that builds take, even where it has no build.
        self._data_keys = {key for key, field in keys_of(*builds).items() if holds(field, "data")}
        self._data_keys -= option_names(ProfileStep)
        self._run_keys = option_names(ProfileStep, AccuracyOptions) | self._data_keys
        self._hosted_keys = {key for build in catalog.builds().values() for key in _hosted_keys(build)}
        self._places = {place for build in catalog.builds().values() for place in _places(build)}
        # For a model, python is its exporter's; for a device or variant, the converter's.
        self._shared_keys = self._run_keys | _build_keys(catalog.builds().values())
        self._shared_keys -= {"precision", "python"}

    def _runtime(self, device: str, variant: str | None = None) -> RuntimeEntry:
        """A variant's own runtime wins over its device's."""
        entry = self._file.devices[device]
        kind = _kind_by_key(entry) or Address.parse(entry.device or "").kind
        name = entry.runtime or kind.runtime or "onnxruntime"
        where: Where = ("devices", device, "runtime")
        if variant and (own := self._own_runtime(device, variant)):
            name, where = own, ("devices", device, "variants", variant, "runtime")
        if name not in catalog.RUNTIMES:
            raise self._error(where, f"{name!r} is not valid", nearest(name, catalog.RUNTIMES))
        if kind.runtime not in (None, name):
            raise self._error(where, f"a {kind.name} runs {kind.runtime}", "leave runtime out")
        return catalog.RUNTIMES[name]

    def _own_runtime(self, device: str, variant: str) -> str | None:
        given = (self._file.devices[device].variants or {}).get(variant, {}).get("runtime")
        return None if given is None else str(given)

    def fleet(self) -> Fleet:
        file, folder = self._file, self._folder
        cells = sum(
            len(entry.models or file.models) * len(entry.variants or self._runtime(name).default_variants)
            for name, entry in file.devices.items()
        )
        if cells > MAX_CELLS:
            cause = f"it has {cells:,} cells, and a fleet may have {MAX_CELLS:,}"
            raise self._error((), cause, "split it, or give each device its models")
        defaults = self._check.take(file.defaults, ("defaults",), self._shared_keys)
        exports, shared = {}, {}
        for name, entry in file.models.items():
            where, valid = ("models", name), self._shared_keys | option_names(ExportStep)
            own = self._check.take(entry.model_extra or {}, where, valid, ModelEntry.model_fields)
            source = {"model": anchored(entry.source, folder, _is_hub_model), "timeout_s": entry.timeout_s}
            # The export's own inputs are read as all other data is.
            reading = {
                key: defaults[key]
                for key in ("preprocess", "text_column", "text_pair_column")
                if key in defaults and "inputs" in own
            }
            exports[name] = source | self._check.options_for(ExportStep, _at_opt(reading | own), where)
            shared[name] = {key: option for key, option in own.items() if key in self._shared_keys}
        devices = {name: self._device(name, entry, defaults, shared) for name, entry in file.devices.items()}
        phones = sum(device.address.kind.billed for device in devices.values())
        if file.max_device_minutes and file.max_device_minutes < phones:
            cause = f"{phones} phones need at least a minute each"
            raise self._error(("max_device_minutes",), cause, f"raise it to {phones} or more")
        return Fleet(
            file.model_copy(update={"store": file.store and anchored(file.store, folder)}),
            exports,
            devices,
            folder,
        )

    def _device(
        self,
        name: str,
        entry: DeviceEntry,
        defaults: dict[str, Option],
        models: Mapping[str, dict[str, Option]],
    ) -> FleetDevice:
        where = ("devices", name)
        runtimes = {variant: self._runtime(name, variant) for variant in entry.variants or ()}
        builds = (
            build
            for runtime in runtimes.values() or [self._runtime(name)]
            for build in runtime.builds.values()
        )
        valid = self._run_keys | _build_keys(builds)
        kind = _kind_by_key(entry)
        address_keys = {other.name for other in KINDS.values() if other.settings} | _address_keys(kind)
        own = self._check.take(
            entry.model_extra or {}, where, valid - {"precision"} | address_keys, DeviceEntry.model_fields
        )
        settings = {key: one.value for key, one in (defaults | own).items() if key in _address_keys(kind)}
        address = self._address(entry, kind, settings, where)
        for model in entry.models or ():
            if model not in models:
                raise self._error((*where, "models"), f"there is no model {model!r}", nearest(model, models))
        shared = {model: defaults | models[model] for model in entry.models or models}
        cells: list[FleetCell] = []
        for variant, (values, chosen) in self._variants(name, list(shared)).items():
            specific = self._check.take(
                values, (*where, "variants", variant), valid | {"precision", "budget", "source", "runtime"}
            )
            by_model = {model: shared[model] for model in chosen}
            inherited = _share_of(runtimes[variant], runtimes.values(), own) if runtimes else own
            cells += self._variant_cells(name, variant, by_model, inherited, specific) if by_model else []
        self._refuse_unused({key: own[key] for key in own.keys() - settings}, cells)
        return FleetDevice(entry, address, cells)

    def _is_tflite(self, model: str) -> bool:
        return format_named(self._file.models[model].source) == "tflite"

    def _variants(self, device: str, models: list[str]) -> dict[str, tuple[Options, list[str]]]:
        """Each one's keys, and its models."""
        if given := self._file.devices[device].variants:
            return {variant: (values, models) for variant, values in given.items()}
        built = [model for model in models if not self._is_tflite(model)]
        chosen = dict.fromkeys(self._runtime(device).default_variants, built)
        chosen[_OWN_VARIANT] = list(filter(self._is_tflite, models))
        return {variant: ({}, own) for variant, own in chosen.items()}

    def _variant_cells(
        self,
        device: str,
        variant: str,
        by_model: Mapping[str, dict[str, Option]],
        of_device: dict[str, Option],
        specific: dict[str, Option],
    ) -> list[FleetCell]:
        """One for each model. The variant's options win over the device's, and those over a model's."""
        where = ("devices", device, "variants", variant)
        unnamed = self._runtime(device, variant).default_variants[0] if specific else variant.lower()
        limits, source = specific.pop("budget", None), specific.pop("source", None)
        specific.pop("runtime", None)
        budget = self._check.parse(Budget, limits.value, limits.where) if limits else Budget()
        files = ready_files(source, list(by_model), self._document) if source else {}
        cells = []
        for model in files or by_model:
            ready = bool(files) or self._is_tflite(model)
            file = files.get(model) or self._file.models[model].source
            runtime = self._reader(device, variant, file) if ready else self._runtime(device, variant)
            for key, option in (of_device | specific).items():
                if option.value and key in _refused_by(runtime.name):
                    raise self._error(option.where, f"it does not apply to {runtime.name}", "remove it")
            own = {key: option for key, option in specific.items() if key != "precision"}
            options = _taken_by(runtime, by_model[model]) | of_device | own
            if ready:
                build = self._ready(variant, files.get(model), specific)
            else:
                precision = self._precision(variant, dict(specific), runtime, where, unnamed)
                build = self._build(runtime.precisions[precision], precision, options, where)
            budgets = (self._file.models[model].budget, self._file.devices[device].budget, budget)
            cells.append(
                FleetCell(
                    model=model,
                    variant=variant,
                    build=build,
                    options=self._run_options(options, runtime, where),
                    budget={key: limit for each in budgets for key, limit in each if limit is not None},
                )
            )
        self._refuse_unused(specific, cells)
        return cells

    def _reader(self, device: str, variant: str, file: str) -> RuntimeEntry:
        """The runtime for a ready file. Where none is stated, it is the one that reads the file."""
        runtime, entry, found = self._runtime(device, variant), self._file.devices[device], format_named(file)
        if found in (None, *(known.name for known in runtime.formats)):
            return runtime
        assert found
        if entry.runtime or self._own_runtime(device, variant) or runtime.name != "onnxruntime":
            raise self._error(
                ("devices", device, "variants", variant),
                f"{PurePosixPath(without_secrets(file)).name} is a ready {found} file, "
                f"which {runtime.name} does not run",
                f"give the variant or its device runtime: {catalog.reader_of(found).name}",
            )
        return catalog.reader_of(found)

    def _ready(self, variant: str, file: str | None, specific: dict[str, Option]) -> Build | None:
        """Without a ``file``, the variant runs the model's own source."""
        for key in sorted(specific.keys() - self._run_keys - {"precision"}):
            raise self._error(specific[key].where, "nothing is built from a ready file", "remove it")
        options = {"source": file} if file else {}
        if "precision" in specific:
            options["precision"] = str(specific["precision"].value)
        elif not file and (named := set(_PRECISION_WORD.findall(variant.lower())) - {"fp32"}):
            options["precision"] = min(named)  # or it would pose as a build
        return Build(catalog.READY, options, on_device=False) if options else None

    def _refuse_unused(self, options: dict[str, Option], cells: list[FleetCell]) -> None:
        """Without ``build_on``, a service's keys would leave the build on the worker, and say nothing."""
        for step in catalog.builds().values():
            if step.hosted and not any(cell.build and cell.build.step is step.hosted for cell in cells):
                for key in sorted(options.keys() & self._hosted_keys):
                    remedy = f"remove it, or give a LiteRT device build_on: {step.hosted.name}"
                    raise self._error(options[key].where, "nothing is built there", remedy)

    def _address(
        self, entry: DeviceEntry, kind: DeviceKind | None, settings: Options, where: Where
    ) -> Address:
        if (entry.device is None) == (kind is None):
            remedy = "give device (local, or an ssh connection's id), or else phone or ai_hub, but not both"
            raise self._error(where, "it must name one device", remedy)
        if kind and kind.settings:
            return Address.parse(self._check.parse(kind.settings, settings, where).model_dump())
        address = Address.parse(entry.device or "")
        try:
            if not has_template(entry.device):
                address.check()  # now, because Airflow stores a task's arguments as it parses the DAG
        except InputError as error:
            raise self._error((*where, "device"), error.cause, error.remedy) from None
        return address

    def _precision(
        self, variant: str, options: dict[str, Option], runtime: RuntimeEntry, where: Where, default: str
    ) -> str:
        is_precision = any(variant.lower() in entry.precisions for entry in catalog.RUNTIMES.values())
        name, given = variant.lower(), options.pop("precision", None)
        precision = str(given.value) if given else name if is_precision else default
        if precision not in runtime.precisions:
            cause = f"{precision!r} is not a precision that {runtime.name} offers"
            raise self._error(given.where if given else where, cause, nearest(precision, runtime.precisions))
        named = _PRECISION_WORD.findall(name) if not given or is_precision else []
        if named and precision not in named:
            cause = f"its name says {named[0]}, but it would run as {precision}"
            raise self._error(where, cause, "give it the precision that you mean, or rename it")
        applies = self._run_keys | _build_keys([build := runtime.precisions[precision]])
        for key in options.keys() - applies.difference(build.fixed if build else ()):
            remedy = "remove it, or give the variant the precision that it belongs to"
            raise self._error(options[key].where, f"it does not apply to {precision}", remedy)
        return precision

    def _build(
        self, step: BuildStep | None, precision: str, options: dict[str, Option], where: Where
    ) -> Build | None:
        if step is None or (step.only_with and step.only_with not in options):
            return None
        place, address = self._place(step, options.get("build_on"), where[1]), {}
        if step.hosted and place == step.hosted.name and (settings := KINDS[place].settings):
            step, given = (
                step.hosted,
                {key: options[key].value for key in options.keys() & settings.model_fields},
            )
            address = self._check.parse(settings, given, where[:2]).model_dump(exclude_none=True)
        options = dict(options) if step.shape_ranges else _at_opt(options)
        cache = options.get("calibration_cache")
        if cache and precision != "int8" and cache.where[:-1] != where:
            del options["calibration_cache"]  # it is for the model's INT8 variants
        if (target := options.get("target")) and not has_template(target.value):
            if step.name != "tflite":
                options["target"] = target._replace(value=build_target(str(target.value)) or "cpu")
            elif tflite_options.build_target(target.value) == "npu":
                options["target"] = target._replace(value="npu")
            else:
                del options["target"]  # so that all other targets share one build
        options |= {
            key: Option(value, where) for key, value in {"precision": precision, **step.fixed}.items()
        }
        chosen = self._check.options_for(pkgutil.resolve_name(step.step), options, where)
        tied = any(chosen.get(key) == value for key, value in step.tied_by.items())
        return Build(step, chosen | address, tied or place == "device")

    def _place(self, step: BuildStep, given: Option | None, device: str | int) -> str:
        """A choice that several devices or runtimes share holds for those that have it."""
        places = valid = _places(step)
        if given and given.where[:-1] == ("devices", device):
            valid = [*places, *self._places_on(str(device))]
        if given and str(given.value) not in (valid if given.where[0] == "devices" else self._places):
            raise self._error(given.where, f"{given.value!r} is not valid", nearest(str(given.value), places))
        return given.value if given and given.value in places else places[0]

    def _places_on(self, device: str) -> list[str]:
        """Those of all its variants' runtimes."""
        runtimes = (self._runtime(device, variant) for variant in self._file.devices[device].variants or ())
        builds = (build for runtime in runtimes for build in runtime.precisions.values() if build)
        return [place for build in builds for place in _places(build)]

    def _run_options(self, options: dict[str, Option], runtime: RuntimeEntry, where: Where) -> Options:
        options = _at_opt(options)
        found = self._check.options_for(ProfileStep, options, where) | self._check.options_for(
            InvokeStep, options, where
        )
        if catalog.reader_of(runtime.formats[0].name) is not runtime:
            found["runtime"] = runtime.name
        for key in sorted(self._data_keys & options.keys()):
            if not isinstance(options[key].value, str):
                raise self._error(options[key].where, "it is not text", "give a path, a URL or a function")
            found[key] = str(options[key].value)
        return found
