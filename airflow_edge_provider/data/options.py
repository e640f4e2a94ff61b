"""The options of every step that takes data. Steps mix them in, so this module imports no numpy."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt


def _axis(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("an axis is a number from 0, or none")
    return None if isinstance(value, str) and value.lower() in ("none", "null") else value


class DataOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    batch_axes: dict[str, Annotated[NonNegativeInt | None, BeforeValidator(_axis)]] = Field(
        {}, description="The axis that counts samples, or none, by input or output name. Default: inferred."
    )
