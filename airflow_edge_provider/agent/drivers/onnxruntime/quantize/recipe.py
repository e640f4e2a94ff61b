"""One way to quantize a model, as data that travels to a device."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Recipe:
    kind: str  # static, dynamic or tensorrt
    per_channel: bool = True
    # 7-bit weights. x86 without VNNI adds pairs of products in 16 bits, which 8-bit weights overflow.
    reduce_range: bool = True
    calibration_method: str = "minmax"
    float_layers: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, object]:
        return {**asdict(self), "float_layers": list(self.float_layers)}

    def summary(self) -> dict[str, object]:
        return {**asdict(self), "float_layers": len(self.float_layers)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Recipe:
        return cls(**{**values, "float_layers": tuple(values["float_layers"])})

    def __str__(self) -> str:
        parts = [self.kind, "per channel" if self.per_channel else "per tensor"]
        parts += ["7-bit weights"] if self.reduce_range else []
        parts += [self.calibration_method] if self.kind != "dynamic" else []
        parts += [f"{len(self.float_layers)} in float"] if self.float_layers else []
        return ", ".join(parts)
