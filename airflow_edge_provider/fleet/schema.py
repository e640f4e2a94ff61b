"""The keys of a fleet file. Options of the steps may stand beside them; ``config`` checks those."""

from __future__ import annotations

from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from croniter import croniter
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
)

from airflow_edge_provider.night.budget import Budget
from airflow_edge_provider.night.options import ReportOptions

Options = dict[str, Any]
_YEAR_S = 365 * 24 * 3600


def _long_form(variants: Any) -> Any:
    """``[fp32, int8]`` and ``{int8: }`` mean variants without options."""
    if isinstance(variants, str):
        variants = [variants]
    if isinstance(variants, list) and all(isinstance(name, str) for name in variants):
        return {name: {} for name in variants}
    if isinstance(variants, dict):
        return {name: {} if options is None else options for name, options in variants.items()}
    return variants


def _cron(schedule: str) -> str:
    if schedule not in ("@once", "@quarterly") and not croniter.is_valid(schedule):
        raise ValueError('it is not a cron expression such as "0 2 * * *", or a preset such as "@daily"')
    return schedule


def _time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError("it is not the name of a time zone, such as Europe/Berlin") from None
    return name


def _asset(name: str) -> str:
    if not name.strip() or len(name) > 1500:
        raise ValueError("it is not an asset's name or URI, which has 1 to 1,500 characters")
    return name


def _model_names(names: list[str]) -> list[str]:
    if not names:
        raise ValueError("it names no model; leave it out to run all of them, or remove the device")
    return list(dict.fromkeys(names))


class _Keys(BaseModel):
    model_config = ConfigDict(defer_build=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class _Entry(_Keys, extra="allow"):
    budget: Budget = Budget()
    timeout_s: PositiveFloat | None = None


class ModelEntry(_Entry):
    source: str = Field(min_length=1)
    commit: str | None = None


class DeviceEntry(_Entry):
    device: str | None = None
    runtime: str | None = None
    variants: Annotated[dict[str, Options], Field(min_length=1), BeforeValidator(_long_form)] | None = None
    models: Annotated[list[str], AfterValidator(_model_names)] | None = None
    optional: bool = False
    queue: str | None = None
    pool: str | None = None
    lock_timeout_s: PositiveFloat | None = None


class FleetFile(_Keys, ReportOptions, extra="forbid"):
    project: str | None = None
    dag_id: str | None = Field(None, pattern=r"^[\w.-]+$", max_length=250)
    schedule: Annotated[str, AfterValidator(_cron)] | None = None
    timezone: Annotated[str, AfterValidator(_time_zone)] | None = None
    night_timeout_s: float = Field(23 * 3600, gt=0, le=_YEAR_S)
    assets: list[Annotated[str, AfterValidator(_asset)]] = []
    store: str | None = None
    store_conn_id: str | None = None
    tags: dict[str, str] = {}
    commit: str | None = None
    retries: NonNegativeInt = 2
    retry_delay_s: float = Field(60, ge=0, le=_YEAR_S)
    max_device_minutes: PositiveFloat | None = None
    defaults: Options = {}
    models: dict[str, ModelEntry] = Field(min_length=1)
    devices: dict[str, DeviceEntry] = Field(min_length=1)
