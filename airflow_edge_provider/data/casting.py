"""Giving values the type that a model takes, where that keeps their meaning."""

from __future__ import annotations

import numpy as np

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import TensorSpec

_FEEDABLE = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def numpy_type(spec: TensorSpec) -> np.dtype:
    if spec.dtype == "string":
        return np.dtype(str)
    if spec.dtype not in _FEEDABLE:
        raise InputError(
            f"input {spec.name!r} has the type {spec.dtype}, which cannot be fed from arrays",
            "export the model with plain tensors as inputs, such as float32 or int64",
        )
    return np.dtype(spec.dtype)


def cast(values: np.ndarray, spec: TensorSpec, label: str) -> np.ndarray:
    """Floats may be rounded to a narrower float. Any other change of a value is refused."""
    target = numpy_type(spec)
    if values.dtype == target:
        return values

    def refusal(why: str) -> InputError:
        return InputError(
            f"input {spec.name!r} in {label} is {values.dtype.name}; the model takes {spec.dtype}{why}",
            f"convert it to {spec.dtype} in the way that the model expects, and save it again",
        )

    source = values.dtype.kind
    if (source in "SU") != (target.kind == "U") or (source == "c" and target.kind != "c"):
        raise refusal("")
    if source in "SU":
        try:
            return np.char.decode(values, "utf-8") if source == "S" else values.astype(str)
        except UnicodeDecodeError as error:
            raise refusal(", and these bytes are not UTF-8") from error
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(target)
        if source in "fc" and target.kind in "fc":
            changed = np.isfinite(values) != np.isfinite(result)
        else:
            changed = (result.real.astype(values.dtype) != values) | ((result.real < 0) != (values < 0))
    if changed.any():
        raise refusal(f", which cannot hold the value {values[changed].flat[0]}")
    return result
