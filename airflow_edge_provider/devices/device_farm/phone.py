"""The address of a phone, and its entry in the catalogue."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasPath, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.options import TEMPLATE, Location
from airflow_edge_provider.records import Value

REGION = "us-west-2"  # the only one that has Device Farm


def _as_text(value: Any) -> Any:
    """YAML reads ``os_version: 14`` as a number, and DAG files pass paths."""
    return str(value) if isinstance(value, int | float | os.PathLike) else value


Text = Annotated[str, BeforeValidator(_as_text)]


class Phone(BaseModel):
    """A phone's settings. They hold no secret, so a trigger may store them."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    phone: Annotated[Text, TEMPLATE] = Field(
        min_length=1, description="The exact name, as in edgebench list-devices --phones."
    )
    os_version: Annotated[Text | None, TEMPLATE] = Field(
        None, description="The Android version. Default: the phone's oldest, which holds when AWS adds one."
    )
    project_arn: Annotated[str, TEMPLATE] = Field(description="The ARN of a Device Farm mobile project.")
    aws_conn_id: Annotated[str | None, TEMPLATE] = Field(
        None,
        description="An Airflow aws connection, which must exist and needs the aws extra. Default: boto3's "
        "own chain.",
    )
    benchmark_model: Annotated[Text | None, Location()] = Field(
        None,
        description="Path or URL of the classic benchmark_model, built for Android. Name a copy for a "
        "steady history. Default: the official nightly build.",
    )
    libraries: Annotated[list[Text], Location()] = Field(
        [],
        description="Paths or URLs of an external delegate and what it loads. Name the delegate by its file"
        " name in target_options, as library.",
    )
    test_host: Annotated[Literal["amazon_linux_2", "amazon_linux_2023", "default"], TEMPLATE] = Field(
        "default", description="The host that drives the phone. With default, AWS picks one for its Android."
    )
    billing_method: Annotated[Literal["metered", "unmetered"], TEMPLATE] = Field(
        "metered", description="metered pays by the minute; unmetered uses the account's prepaid slots."
    )

    @field_validator("project_arn")
    @classmethod
    def _is_mobile_project(cls, arn: str) -> str:
        if not re.fullmatch(rf"arn:aws:devicefarm:{REGION}:\d{{12}}:project:[\w-]+", arn):
            raise ValueError(f"must look like arn:aws:devicefarm:{REGION}:ACCOUNT:project:ID")
        return arn

    @property
    def label(self) -> str:
        return f"{self.phone} (Android {self.os_version})" if self.os_version else self.phone


class Listing(Value):
    """One model of phone with one version of Android."""

    model_config = ConfigDict(validate_by_name=True)

    name: str
    os_version: str = Field("", validation_alias="os")
    architecture: str | None = Field(None, validation_alias=AliasPath("cpu", "architecture"))
    model_id: str | None = Field(None, validation_alias="modelId")
    availability: str | None = None
    arn: str

    @property
    def order(self) -> tuple[str, list[int], str]:
        return self.name, _numbers(self.os_version), self.arn


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def choose(catalogue: Sequence[Listing], name: str, os_version: str | None) -> Listing:
    """The same entry every night: in the sorted catalogue, the oldest version that fits, however busy."""
    named = [listing for listing in catalogue if listing.name == name]
    if not named:
        names = {listing.name.casefold(): listing.name for listing in catalogue}
        close = [key for key in sorted(names, key=len) if name.casefold() in key]
        close += difflib.get_close_matches(name.casefold(), names, cutoff=0.5)
        hints = " or ".join(repr(names[key]) for key in list(dict.fromkeys(close))[:3])
        show_all = "edgebench list-devices --phones shows them all"
        raise InputError(
            f"Device Farm has no Android phone named {name!r}",
            f"did you mean {hints}? {show_all}" if hints else show_all,
        )
    wanted = _numbers(os_version or "")
    for listing in named:
        if not os_version or (wanted and (_numbers(listing.os_version) + [0] * 3)[: len(wanted)] == wanted):
            return listing
    versions = ", ".join(dict.fromkeys(listing.os_version for listing in named))
    raise InputError(
        f"Device Farm has no {name} with Android {os_version}", f"set os_version to one of: {versions}"
    )
