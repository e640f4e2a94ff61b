"""The flags that each version of trtexec accepts, of those that the stand-in knows."""

# First version that takes the flags, first that no longer does.
_SPANS = {
    ((8, 0), None): """
        allowGPUFallback avgRuns avgTiming device directIO dumpOutput dumpProfile duration exportOutput
        exportProfile exportTimes exposeDMA inputIOFormats iterations loadEngine loadInputs maxShapes
        minShapes noBuilderCache noDataTransfers noTF32 onnx optShapes outputIOFormats percentile plugins
        profilingVerbosity saveEngine separateProfileRun shapes sparsity streams tacticSources threads
        timingCacheFile useCudaGraph useDLACore useSpinWait verbose warmUp
    """,
    ((8, 0), (10, 0)): "batch buildOnly explicitBatch maxBatch minTiming workspace",
    ((8, 0), (11, 0)): "best calib fp16 int8",
    ((8, 2), None): "dumpLayerInfo exportLayerInfo",
    ((8, 2), (11, 0)): "precisionConstraints",
    ((8, 4), None): "memPoolSize",
    ((8, 4), (11, 0)): "layerOutputTypes layerPrecisions",
    ((8, 6), None): """
        builderOptimizationLevel dumpRawBindingsToFile dynamicPlugins hardwareCompatibilityLevel infStreams
        setPluginsToSerialize skipInference staticPlugins versionCompatible
    """,
    ((10, 0), None): "stronglyTyped",
    ((10, 0), (11, 0)): "bf16",
    ((11, 0), None): "includeDataTransfers noCudaGraph noSpinWait",
}
PLUGIN_FLAGS = ("plugins", "staticPlugins", "dynamicPlugins", "setPluginsToSerialize")


def accepted(version):
    return {
        name
        for (first, gone), names in _SPANS.items()
        if first <= version and (gone is None or version < gone)
        for name in names.split()
    }


def parse(arguments, version):
    """The flags by name, the plugin paths, and the arguments that are unknown or repeated."""
    flags, plugins, unknown = {}, [], []
    known = accepted(version)
    for argument in arguments:
        name, _, value = argument.partition("=")
        if not name.startswith("--") or name[2:] not in known or name[2:] in flags:
            unknown.append(f"{name} {value}")
        elif name[2:] in PLUGIN_FLAGS:
            plugins.append(value)
        else:
            flags[name[2:]] = value
    return flags, plugins, unknown


def pairs(value):
    """``a:1x2,b:0:3x4`` by name; the last colon separates."""
    return dict(each.rpartition(":")[::2] for each in value.split(",") if each)


def shapes(value):
    return {name: [int(size) for size in text.split("x")] for name, text in pairs(value).items()}


def workspace_bytes(flags, version):
    """With the real program's ways of misreading a unit."""
    if "workspace" in flags:
        return float(flags["workspace"]) * 2**20
    text = pairs(flags.get("memPoolSize", "")).get("workspace")
    if text is None:
        return 16 * 2**20 if version < (8, 4) else float("inf")
    number = float(text.rstrip("BKMGi"))
    units = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30}
    if version < (10, 0) or text[-1] not in units:
        return number * 2**20
    return number * units[text[-1]] * (2**20 if version < (10, 1) else 1)
