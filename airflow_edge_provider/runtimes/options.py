"""The run options that only some runtimes take. Reading this imports no runtime."""

from __future__ import annotations

# Option -> the runtimes that honour it. Every runtime honours the options that are not listed.
_TAKEN_BY = {
    "threads": {"onnxruntime", "litert"},
    "target_options": {"onnxruntime", "litert"},
    "custom_ops": {"onnxruntime"},
    "streams": {"tensorrt"},
    "tensorrt_version": {"tensorrt"},
}


def refused_options(runtime: str) -> list[str]:
    """The run options that this runtime cannot honour. A phone's runtime is ``litert``."""
    return [option for option, runtimes in _TAKEN_BY.items() if runtime not in runtimes]
