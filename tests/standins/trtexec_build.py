"""The stand-in's engines: one line of JSON, then the ONNX model itself.

A stand-in plugin is a text file with an operator's name; it makes that operator an Identity.
"""

import json
import os
from pathlib import Path

import trtexec_flags

MAGIC = b"ftrt"
_TYPES = {1: "float32", 2: "uint8", 3: "int8", 6: "int32", 7: "int64", 9: "bool", 10: "float16"}
_ON_DLA = {"Conv", "Relu", "Add", "MaxPool", "AveragePool", "GlobalAveragePool"}
_FUSED = {"QuantizeLinear", "DequantizeLinear", "Cast", "Constant"}
_SINCE = {"HardSwish": (8, 4), "LayerNormalization": (8, 6)}
_UNSUPPORTED = {"Det", "Unique", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"}


def build(program):
    import onnx

    flags = program.flags
    try:
        model = onnx.load(flags["onnx"])
    except OSError:
        program.fail("Failed to parse onnx file", "Engine set up failed")
    graph = model.graph
    plugins = _parse_nodes(program, graph)
    if program.version < (10,):
        _ignore_newer_arguments(graph)
    if program.version < (10, 1):  # trtexec turns an int8 input into a float one
        narrow = [value.name for value in graph.input if value.type.tensor_type.elem_type == 3]
    else:
        narrow = []
    weights = {each.name for each in graph.initializer}
    inputs = [_binding(program, each) for each in graph.input if each.name not in weights]
    inputs = [binding | {"type": "float32"} if binding["name"] in narrow else binding for binding in inputs]
    precision, scaled = _precision(program, graph)
    if precision == "int8" and program.settings["compute_capability"] in ("5.3", "6.2"):
        program.warn("[TRT] Int8 support requested on hardware without native Int8 support")
        precision = "fp16"
    engine = {
        "version": list(program.version),
        "compute_capability": program.settings["compute_capability"],
        "inputs": inputs,
        "outputs": [_binding(program, each) for each in graph.output],
        "ranges": _ranges(program, inputs),
        "precision": precision,
        "meaningless": not scaled,
        "plugins": plugins,
        "detailed": flags.get("profilingVerbosity") == "detailed",
        "layers": _layers(program, graph),
        "model": model.SerializeToString(),
    }
    program.warn(
        "[TRT] Tactic Device request: 4229MB Available: 2658MB. Device memory is insufficient to use tactic."
    )
    if program.fault == "out_of_memory":
        program.fail(
            "[TRT] 1: [resizingAllocator.cpp::allocate::62] Error Code 1: Cuda Runtime (out of memory)"
        )
    if trtexec_flags.workspace_bytes(flags, program.version) < program.settings["needs_workspace_mb"] * 2**20:
        program.fail(
            "Error[10]: [optimizer.cpp::computeCosts::3626] Error Code 10: Internal Error "
            f"(Could not find any implementation for node {engine['layers'][0][0]}.)",
            "Engine set up failed",
        )
    if cache := flags.get("timingCacheFile"):
        with open(cache, "a") as stream:
            stream.write("tactics\n")
    program.info(
        "[TRT] [MemUsageStats] Peak memory usage of TRT CPU/GPU memory allocators: CPU 5 MiB, GPU 56 MiB"
    )
    program.info("Engine built in 1.25 sec.")
    if "saveEngine" in flags and program.fault != "no_engine":
        # As with the real builder, no two builds give the same bytes.
        header = {**engine, "model": None, "nonce": os.urandom(8).hex()}
        Path(flags["saveEngine"]).write_bytes(MAGIC + json.dumps(header).encode() + b"\n" + engine["model"])
    return engine


def read_engine(path):
    header, _, model = Path(path).read_bytes()[len(MAGIC) :].partition(b"\n")
    return {**json.loads(header), "model": model}


def load(program):
    path = Path(program.flags["loadEngine"])
    if not path.is_file():
        program.fail(f"Error opening engine file: {path}", "Engine set up failed")

    def refuse(why):
        program.fail(f"Error[6]: {why}", "Engine deserialization failed", "Inference set up failed")

    if not path.read_bytes().startswith(MAGIC):
        refuse("Serialization assertion plan->header.magicTag == rt::kPLAN_MAGIC_TAG failed.")
    engine = read_engine(path)
    if tuple(engine["version"]) != program.version:
        refuse(
            "The engine plan file is not compatible with this version of TensorRT, expecting library version "
            f"{program.settings['version']} got {'.'.join(map(str, engine['version']))}, please rebuild."
        )
    if engine["compute_capability"] != program.settings["compute_capability"]:
        refuse("The engine plan file is generated on an incompatible device, please rebuild.")
    if not set(engine["plugins"]) <= _plugin_operators(program):
        refuse("Serialization assertion creator failed. Cannot deserialize plugin")
    program.info(f"Engine loaded in {0.02 if program.version < (8, 4) else 0.001} sec.")
    if program.version >= (8, 4):
        program.info("Engine deserialized in 0.02 sec.")
    return engine


def layer_info(program, engine):
    if program.fault == "bad_extras":
        return '{"Layers": [{"LayerType": "no name"}]}'
    layers = [
        {"Name": name, "LayerType": kind} if engine["detailed"] else name for name, kind in engine["layers"]
    ]
    names = [each["name"] for each in engine["inputs"] + engine["outputs"]]
    ends = (
        {"I/O Tensors": [{"Name": name} for name in names]}
        if program.version >= (11,)
        else {"Bindings": names}
    )
    return json.dumps({"Layers": layers, **ends})


def _plugin_operators(program):
    return {Path(each).read_text().strip() for each in program.plugins}


def _parse_nodes(program, graph):
    import onnx

    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    used = []
    for number, node in enumerate(graph.node):
        why = None
        if node.op_type in _plugin_operators(program):
            used.append(node.op_type)
            node.op_type, node.domain = "Identity", ""
        elif (
            node.domain not in ("", "ai.onnx")
            or node.op_type in _UNSUPPORTED
            or program.version < _SINCE.get(node.op_type, ())
        ):
            why = 'creator && "Plugin not found, are the plugin name, version, and namespace correct?"'
        elif node.op_type.endswith("uantizeLinear"):
            zero = stored.get(node.input[2]) if len(node.input) > 2 else None
            if zero is None or zero.dtype != "int8" or zero.any():
                why = 'shiftIsAllZeros(zeroPoint) && "TensorRT only supports symmetric quantization."'
        if why:
            program.fail(
                f"[TRT] ModelImporter.cpp:138: While parsing node number {number} "
                f'[{node.op_type} -> "{node.output[0]}"]:',
                f"[TRT] ModelImporter.cpp:140: --- Begin node ---\n"
                f'name: "{node.name}"\nop_type: "{node.op_type}"\n',
                "[TRT] ModelImporter.cpp:141: --- End node ---",
                f"[TRT] ModelImporter.cpp:149: ERROR: importer.cpp:1 In function importNode:\n[6] {why}",
                "Failed to parse onnx file",
                "Engine set up failed",
            )
    return used


def _ignore_newer_arguments(graph):
    """Before 10 the parser reads a reduction's axes input for ReduceSum alone, and no range of a Shape."""
    for node in graph.node:
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            del node.input[1:]
        elif node.op_type == "Shape":
            del node.attribute[:]


def _binding(program, value):
    tensor = value.type.tensor_type
    if tensor.elem_type not in _TYPES:
        program.fail(f"[TRT] Unsupported ONNX data type of {value.name}", "Failed to parse onnx file")
    onnx_type = _TYPES[tensor.elem_type]
    return {
        "name": value.name,
        "onnx_type": onnx_type,
        "type": "int32" if onnx_type == "int64" and program.version < (9,) else onnx_type,
        "shape": [each.dim_value or -1 for each in tensor.shape.dim],
    }


def _ranges(program, inputs):
    ends = [trtexec_flags.shapes(program.flags.get(f"{end}Shapes", "")) for end in ("min", "opt", "max")]
    if not ends[0].keys() == ends[1].keys() == ends[2].keys():
        program.fail("Must specify --minShapes, --optShapes and --maxShapes for every input")
    for name in ends[0].keys() - {each["name"] for each in inputs}:
        program.fail(f'Cannot find input tensor with name "{name}" in the network inputs!')
    dynamic = {each["name"]: each["shape"] for each in inputs if -1 in each["shape"]}
    if ends[0] and not dynamic:
        program.fail("Static model does not take explicit shapes")
    ranges = {}
    for name, shape in dynamic.items():
        ones = [abs(size) for size in shape]
        if name not in ends[0]:
            program.warn(
                f"Dynamic dimensions required for input: {name}, but no shapes were provided. "
                f"Automatically overriding shape to: {'x'.join(map(str, ones))}"
            )
        ranges[name] = [end.get(name, ones) for end in ends]
    return ranges


def _precision(program, graph):
    """The engine's precision, and whether its INT8 scales mean anything."""
    flags = program.flags
    asked = set() if "stronglyTyped" in flags else {"fp16", "int8", "best"} & flags.keys()
    if any(node.op_type == "DequantizeLinear" for node in graph.node):
        if program.version < (11,) and not asked & {"int8", "best"} and "stronglyTyped" not in flags:
            program.fail(
                "[TRT] Int8 precision has been set for a layer, but int8 is not configured in the builder"
            )
        return "int8", True
    if asked & {"int8", "best"}:
        cache = Path(flags.get("calib", ""))
        lines = cache.read_text().splitlines() if cache.is_file() else []
        if program.fault == "ignores_cache":
            lines = []
        if "calib" in flags and not lines:
            program.info("[TRT]   Calibrated batch 0 in 0.1 seconds.")
        return "int8", graph.input[0].name in {line.rpartition(": ")[0] for line in lines}
    half = asked or any(each.data_type == 10 for each in graph.initializer)
    return "fp16" if half or ("useDLACore" in flags and program.version < (11,)) else "fp32", True


def _layers(program, graph):
    core = program.flags.get("useDLACore")
    cores = 0 if (11,) <= program.version < (11, 4) else program.settings["dla_cores"]
    if core is not None and int(core) >= cores:
        program.fail(f"Cannot create DLA engine, {core} not available", "Engine set up failed")
    # The DLA takes no layer of an explicitly quantized model.
    explicit = any(node.op_type == "DequantizeLinear" for node in graph.node)
    layers = []
    for node in graph.node:
        name = node.name or node.output[0]
        if node.op_type in _FUSED:
            continue
        if core is not None and node.op_type in _ON_DLA and not explicit:
            if not layers or layers[-1][1] != "DLA":
                layers.append([f"{{ForeignNode[{name}...]}}", "DLA"])
        elif core is not None and "allowGPUFallback" not in program.flags:
            program.fail(f"[TRT] Layer '{name}' is not supported on DLA but GPU fallback is not enabled.")
        elif node.op_type == "Softmax":
            layers.append([f"{{ForeignNode[{name}]}}", "Myelin"])
        else:
            layers.append([name, "CaskConvolution" if node.op_type == "Conv" else node.op_type])
    return layers
