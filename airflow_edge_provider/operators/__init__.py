"""Every operator imports from here. The modules load on first use, because DAG files are parsed all day.

Editors read ``__init__.pyi``, which ``make reference`` writes.
"""

from __future__ import annotations

import importlib
from typing import Any

_MODULES = {
    "AiHubCompileOperator": "services",
    "AiHubProfileOperator": "services",
    "BisectOperator": "questions",
    "CompareOperator": "measure",
    "DeviceFarmProfileOperator": "services",
    "ExportOnnxOperator": "onnx",
    "FleetReportOperator": "night",
    "GetOperator": "questions",
    "GenaiCompileOperator": "compilers",
    "InvokeOperator": "measure",
    "OptimizeOnnxOperator": "onnx",
    "OrtQuantizeOperator": "onnx",
    "ProfileOperator": "measure",
    "PromoteOperator": "promote",
    "RegressionGateOperator": "night",
    "SweepOperator": "measure",
    "TfliteCompileOperator": "compilers",
    "TrtexecCompileOperator": "compilers",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
