"""trtexec's flags, by version. The agent adds those that name files on the device."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.runtimes.tensorrt.installs import Version
from airflow_edge_provider.runtimes.tensorrt.shapes import ENDS, Ranges

_OURS = {
    "use precision": "fp16 int8 best bf16 fp8 int4",
    "use calibration_cache": "calib",
    "use shapes": "minShapes optShapes maxShapes shapes profile useProfile batch maxBatch",
    "use workspace_mb": "workspace",
    "use dla_core and gpu_fallback": "useDLACore allowGPUFallback",
    "leave it out: the step names the files": "onnx saveEngine loadEngine exportLayerInfo uff deploy model",
    "leave it out: the device keeps a timing cache": "timingCacheFile noBuilderCache",
    "leave it out: the step sets it": "skipInference buildOnly profilingVerbosity nvtxMode help",
    "leave it out: inputs and outputs keep the model's types and layout": "inputIOFormats outputIOFormats",
    "leave it out: trtexec could not run such an engine": (
        "safe buildDLAStandalone stripWeights stripAllWeights weightless runtimePlatform"
    ),
    "point trtexec_path at a script that sets CUDA_VISIBLE_DEVICES": "device",
    "leave it out: the build runs no inference, and profiles pin their timing modes": (
        "useCudaGraph noCudaGraph useSpinWait noSpinWait noDataTransfers includeDataTransfers exposeDMA "
        "separateProfileRun warmUp duration iterations streams infStreams loadInputs dumpProfile "
        "exportProfile exportTimes exportOutput"
    ),
}
_REMEDIES = {f"--{name}": remedy for remedy, names in _OURS.items() for name in names.split()}
_PLUGIN_FLAGS = {"--plugins", "--staticPlugins", "--dynamicPlugins", "--setPluginsToSerialize"}
# An engine that was built with one of these loads only with it.
_LOAD_FLAGS = (_PLUGIN_FLAGS - {"--setPluginsToSerialize"}) | {
    "--versionCompatible",
    "--vc",
    "--useRuntime",
    "--leanDLLPath",
    "--allowWeightStreaming",
    "--weightStreamingBudget",
}
# TensorRT 8.2 allows itself 16 MiB unless told otherwise; later versions, all of the GPU's memory.
_OLD_WORKSPACE_MB = 1024


def strongly_typed(version: Version) -> bool:
    """Whether precision comes from the graph alone, with no flags for it."""
    return version >= (11,)


def build_flags(
    version: Version,
    *,
    precision: str,
    ranges: Ranges,
    workspace_mb: int | None = None,
    dla_core: int | None = None,
    gpu_fallback: bool = True,
    extra: Sequence[str] = (),
) -> list[str]:
    check_extra(extra)
    flags = ["--skipInference" if version >= (8, 6) else "--buildOnly", "--profilingVerbosity=detailed"]
    flags += _precision_flags(version, precision, extra)
    if ranges:
        for end in ENDS:
            flags.append(
                shapes_flag({name: getattr(span, end) for name, span in ranges.items()}, f"{end}Shapes")
            )
    if dla_core is not None:
        flags += _dla_flags(version, precision, dla_core, gpu_fallback)
    flags += _memory_flags(version, workspace_mb, extra)
    return flags + [flag for flag in extra if _name(flag) != "--memPoolSize"]


def _precision_flags(version: Version, precision: str, extra: Sequence[str]) -> list[str]:
    if strongly_typed(version):
        return []
    if precision != "fp32" and any(_name(flag) == "--stronglyTyped" for flag in extra):
        raise InputError(
            f"trtexec_args: --stronglyTyped would cancel the precision {precision}", "leave it out"
        )
    # With INT8 alone, a layer that has no INT8 form would run in FP32.
    return {"fp32": [], "fp16": ["--fp16"], "int8": ["--int8", "--fp16"]}[precision]


def _dla_flags(version: Version, precision: str, dla_core: int, gpu_fallback: bool) -> list[str]:
    if (11,) <= version < (11, 4):
        raise InputError(
            "TensorRT 11.0 to 11.3 have no DLA support",
            "leave dla_core out, or pick another install with tensorrt_version",
        )
    if precision == "fp32":
        raise InputError("the DLA does not compute in FP32", "set precision to fp16 or int8")
    return [f"--useDLACore={dla_core}", *(["--allowGPUFallback"] if gpu_fallback else [])]


def _memory_flags(version: Version, workspace_mb: int | None, extra: Sequence[str]) -> list[str]:
    """trtexec takes --memPoolSize once, so the user's DLA pools join our workspace."""
    pools = [flag.partition("=")[2] for flag in extra if _name(flag) == "--memPoolSize"]
    if version < (8, 4):
        if pools:
            raise InputError("trtexec_args: --memPoolSize needs TensorRT 8.4", "use workspace_mb")
        return [f"--workspace={workspace_mb or _OLD_WORKSPACE_MB}"]
    if workspace_mb:
        pools.insert(0, f"workspace:{workspace_mb}")  # a bare number: the versions read units differently
    return [f"--memPoolSize={','.join(pools)}"] if pools else []


def check_extra(extra: Sequence[str]) -> None:
    """Refuse arguments that repeat or contradict ours, or each other."""
    seen = set()
    for argument in extra:
        name = _name(argument)
        if not re.fullmatch(r"--\w+", name):
            raise InputError(
                f"trtexec_args: {argument!r} is not a flag",
                "give one --name or --name=value in each item",
            )
        if name in _REMEDIES:
            raise InputError(f"trtexec_args: {name} repeats or contradicts our own flags", _REMEDIES[name])
        if name == "--memPoolSize" and "workspace" in argument:
            raise InputError("trtexec_args: --memPoolSize sets the workspace", "use workspace_mb")
        if name in seen and name not in _PLUGIN_FLAGS:
            raise InputError(f"trtexec_args: {name} is given twice", "give it once")
        seen.add(name)


def run_flags(version: Version, dla_core: int | None = None, extra: Sequence[str] = ()) -> list[str]:
    """The same modes on every version: transfers included, spin-wait on, no CUDA graph."""
    flags = ["--includeDataTransfers", "--noCudaGraph"] if version >= (11,) else ["--useSpinWait"]
    if dla_core is not None:
        flags.append(f"--useDLACore={dla_core}")
    return flags + [flag for flag in extra if _name(flag) in _LOAD_FLAGS]


def streams_flag(version: Version, streams: int) -> str:
    return f"--infStreams={streams}" if version >= (8, 6) else f"--streams={streams}"


def plugin_flag(version: Version) -> str:
    return "--staticPlugins" if version >= (8, 6) else "--plugins"


def shapes_flag(shapes: Mapping[str, Sequence[int]], flag: str = "shapes") -> str:
    return pairs_flag(flag, {name: "x".join(map(str, shape)) for name, shape in shapes.items()})


def pairs_flag(flag: str, values: Mapping[str, str]) -> str:
    for name in values:
        check_name(name)
    return f"--{flag}=" + ",".join(f"{name}:{value}" for name, value in values.items())


def check_name(name: str) -> None:
    if found := re.search(r"[,'*\n]", name):
        raise InputError(
            f"trtexec cannot be given the input name {name!r}, because of the {found[0]!r} in it",
            "rename the input when you export the model",
        )


def _name(argument: str) -> str:
    return argument.partition("=")[0]
