"""One way to quantize a model, as data that travels to a device."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

# The kinds that are named after their target. What they take on a CPU says nothing about them.
ACCELERATED = ("qnn", "tensorrt")


@dataclass(frozen=True)
class Recipe:
    kind: str  # static, dynamic, int4, qnn or tensorrt; for TFLite: mixed, full, convolutions or dynamic
    per_channel: bool = True
    # 7-bit weights. x86 without VNNI adds pairs of products in 16 bits, which 8-bit weights overflow.
    reduce_range: bool = True
    calibration_method: str = "minmax"
    float_layers: tuple[str, ...] = ()
    activations: str = "int8"  # or int16
    tune_dense: bool = False  # see dense.py

    @property
    def has_ranges(self) -> bool:
        """Whether the activations' ranges are fixed beforehand."""
        return self.kind not in ("dynamic", "int4")

    @property
    def calibrates(self) -> bool:
        return self.has_ranges or self.tune_dense

    @property
    def precision(self) -> str:
        return "INT4" if self.kind == "int4" else "INT8"

    @property
    def weight_levels(self) -> int:
        """On either side of zero."""
        return 64 if self.reduce_range else 127

    @property
    def activation_steps(self) -> int:
        return 65535 if self.activations == "int16" else 255

    def to_dict(self) -> dict[str, object]:
        return {**asdict(self), "float_layers": list(self.float_layers)}

    def summary(self) -> dict[str, object]:
        return {**asdict(self), "float_layers": len(self.float_layers)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Recipe:
        return cls(**{**values, "float_layers": tuple(values["float_layers"])})

    def __str__(self) -> str:
        parts = [self.kind]
        if self.kind != "int4":
            parts += ["per channel" if self.per_channel else "per tensor"]
            parts += ["7-bit weights"] if self.reduce_range else []
        parts += ["16-bit activations"] if self.activations == "int16" else []
        parts += [self.calibration_method] if self.has_ranges else []
        parts += ["dense layers tuned"] if self.tune_dense else []
        parts += [f"{len(self.float_layers)} in float"] if self.float_layers else []
        return ", ".join(parts)
