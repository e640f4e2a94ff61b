"""The address of a device on AI Hub, and its entry in the catalogue."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.options import TEMPLATE
from airflow_edge_provider.records import Value


class HubAddress(BaseModel):
    """It holds no secret, so a trigger may store it."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, coerce_numbers_to_str=True)

    ai_hub: Annotated[str, TEMPLATE] = Field(
        min_length=1, description="The exact name, as in edgebench list-devices --ai-hub."
    )
    ai_hub_os: Annotated[str | None, TEMPLATE] = Field(
        None, description="The version of its OS. Default: the device's oldest."
    )
    ai_hub_conn_id: Annotated[str | None, TEMPLATE] = Field(
        None,
        description="An Airflow generic connection whose password is the token. Default: the client's "
        "client.ini, on workers and the triggerer.",
    )

    @property
    def label(self) -> str:
        """Device Farm has phones of the same names."""
        return f"{self.ai_hub} (AI Hub, OS {self.ai_hub_os})" if self.ai_hub_os else f"{self.ai_hub} (AI Hub)"


class HubListing(Value):
    """One model of device with one version of its OS."""

    name: str
    os_version: str
    attributes: list[str]  # such as "chipset:sm8650"

    def attribute(self, key: str) -> str:
        values = (text.partition(":")[2] for text in self.attributes if text.startswith(f"{key}:"))
        return ", ".join(sorted(values))

    @property
    def order(self) -> tuple[str, list[int]]:
        return self.name, [int(part) for part in re.findall(r"\d+", self.os_version)]


def choose(catalogue: Sequence[HubListing], address: HubAddress) -> HubListing:
    """The same entry every night: in the sorted catalogue, the oldest version that fits."""
    named = [listing for listing in catalogue if listing.name == address.ai_hub]
    if not named:
        close = difflib.get_close_matches(address.ai_hub, {listing.name for listing in catalogue}, cutoff=0.5)
        hint = f"did you mean {' or '.join(map(repr, close))}? " if close else ""
        raise InputError(
            f"AI Hub has no device named {address.ai_hub!r} that runs TFLite",
            f"{hint}edgebench list-devices --ai-hub shows them all",
        )
    for listing in named:
        if address.ai_hub_os in (None, listing.os_version):
            return listing
    raise InputError(
        f"AI Hub has no {address.ai_hub} with the OS version {address.ai_hub_os}",
        f"set ai_hub_os to one of: {', '.join(listing.os_version for listing in named)}",
    )
