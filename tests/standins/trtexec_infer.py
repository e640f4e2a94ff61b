"""The stand-in's inference phase: inputs, synthetic timings, and real outputs."""

import json
import math
import random
import re
from pathlib import Path

import trtexec_flags

TRANSFER_MS = 0.05  # each way
WARM_UP_FACTOR = 5  # warm-up runs are this much slower, so that counting them shows
_SPEED = {"fp32": 1, "fp16": 0.5, "int8": 0.3}
_BYTES = {"float32": 4, "float16": 2, "int64": 8, "int32": 4, "int8": 1, "uint8": 1, "bool": 1}


def infer(program, engine):
    flags, version = program.flags, program.version
    shapes = _shapes(program, engine)
    program.info(
        "[TRT] [MemUsageChange] TensorRT-managed allocation in IExecutionContext creation: "
        "CPU +0, GPU +2, now: CPU 0, GPU 24 (MiB)"
    )
    loaded = _load_inputs(program, engine, shapes)
    transfers = "includeDataTransfers" in flags if version >= (11,) else "noDataTransfers" not in flags
    layer_ms = program.settings["layer_ms"] * _SPEED[engine["precision"]]
    if "noCudaGraph" not in flags if version >= (11,) else "useCudaGraph" in flags:
        layer_ms *= 0.8
    profiled = "exportProfile" in flags or "dumpProfile" in flags
    disturbed = profiled and version < (11,) and "separateProfileRun" not in flags
    if disturbed and version >= (8, 4):
        program.info("The e2e network timing is not reported since it is inaccurate")
    else:
        _report(program, layer_ms * len(engine["layers"]) * (2 if disturbed else 1), transfers)
    if "exportProfile" in flags:
        _export_profile(program, engine, layer_ms)
    if "exportOutput" in flags or "dumpRawBindingsToFile" in flags:
        outputs = _compute(program, engine, shapes, loaded)
        if "exportOutput" in flags:
            _export_text(program, outputs)
        if "dumpRawBindingsToFile" in flags:
            _dump_raw(program, outputs, transfers)


def _shapes(program, engine):
    given = trtexec_flags.shapes(program.flags.get("shapes", ""))
    shapes = {each["name"]: each["shape"] for each in engine["inputs"]}
    for name in given.keys() - shapes.keys():
        program.fail(f'Cannot find input tensor with name "{name}" in the engine bindings!')
    for name, (low, _, high) in engine["ranges"].items():
        shapes[name] = given.get(name) or [abs(size) for size in shapes[name]]
        if name not in given:
            program.warn(
                f"Shape missing for input with dynamic shape: {name}"
                f"Automatically setting shape to: {'x'.join(map(str, shapes[name]))}"
            )
        if not all(a <= size <= b for a, size, b in zip(low, shapes[name], high, strict=True)):
            program.fail(
                "[TRT] Set dimension does not satisfy any optimization profiles", "Inference set up failed"
            )
    return shapes


def _load_inputs(program, engine, shapes):
    files = trtexec_flags.pairs(program.flags.get("loadInputs", ""))
    loaded = {}
    for each in engine["inputs"]:
        name = each["name"]
        if name not in files:
            program.info(f"Using random values for input {name}")
            continue
        program.info(f"Using values loaded from {files[name]} for input {name}")
        content = Path(files[name]).read_bytes()
        size = math.prod(shapes[name]) * _BYTES[each["type"]]
        if program.version >= (10,):
            if len(content) not in (size, 2 * size):
                program.fail(f"Unexpected file size for input file: {files[name]}")
        elif program.version >= (8, 5) and len(content) < size:
            program.fail(f"Unexpected file size for input file: {files[name]}")
        loaded[name] = content[:size].ljust(size, b"\0")
    return loaded


def _report(program, compute_ms, transfers):
    flags = program.flags
    warm_up_ms = float(flags.get("warmUp", 200))
    end_ms = warm_up_ms + 1000 * float(flags.get("duration", 3))
    streams = int(flags.get("infStreams") or flags.get("streams") or 1)
    if streams > 1 and program.fault == "bad_extras":
        program.fail("[TRT] Cuda Runtime (out of memory)")
    # The real count of runs past the warm-up can fall one short of --iterations.
    wanted = max(1, int(flags.get("iterations", 10)) - 1)
    copy_ms = TRANSFER_MS if transfers else 0
    compute_ms *= math.sqrt(streams)
    rows, timed, now = [], [], 0.0
    while len(timed) < wanted or now < end_ms:
        took = compute_ms * random.uniform(0.999, 1.001) * (WARM_UP_FACTOR if now < warm_up_ms else 1)
        row = {"startComputeMs": now, "h2dMs": copy_ms, "computeMs": took, "d2hMs": copy_ms}
        rows.append({**row, "latencyMs": took + 2 * copy_ms})
        timed += rows[-1:] if now >= warm_up_ms else []
        now += max(took, 0.05)
    program.info("=== Performance summary ===")
    program.info(f"Throughput: {streams * 1000 / max(compute_ms, 0.05):g} qps")
    program.info("Enqueue Time: min = 0.01 ms, max = 0.03 ms, mean = 0.02 ms, median = 0.02 ms")
    if "exportTimes" in flags:
        Path(flags["exportTimes"]).write_text(json.dumps(rows if program.version < (8, 5) else timed))


def _export_profile(program, engine, layer_ms):
    lines = ["[", '  { "count" : 10 }']
    for index, (name, _) in enumerate(engine["layers"]):
        ms = layer_ms * (2 if index == 0 else 1)
        median = f', "medianMs" : {ms:g}' if program.version >= (8, 4) else ""
        lines.append(
            f', {{ "name" : "{name}", "timeMs" : {ms * 10:g}, '
            f'"averageMs" : {ms:g}{median}, "percentage" : 1 }}'
        )
    Path(program.flags["exportProfile"]).write_text("\n".join([*lines, "]", ""]))


def _compute(program, engine, shapes, loaded):
    import numpy as np
    import onnxruntime

    generator = np.random.default_rng()
    feed = {}
    for each in engine["inputs"]:
        name = each["name"]
        values = (
            np.frombuffer(loaded[name], each["type"]) if name in loaded else generator.random(shapes[name])
        )
        feed[name] = values.reshape(shapes[name]).astype(each["onnx_type"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Fused integer kernels overflow on some processors, which TensorRT's do not.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    results = onnxruntime.InferenceSession(engine["model"], options).run(None, feed)
    outputs = {}
    for each, array in zip(engine["outputs"], results, strict=True):
        if engine["meaningless"] or program.fault == "wrong_outputs":
            array = generator.normal(size=array.shape)
        elif engine["precision"] != "fp32" and array.dtype == np.float32:
            array = array.astype(np.float16)
        outputs[each["name"]] = np.asarray(array).astype(each["type"])
    return outputs


def _export_text(program, outputs):
    entries = []
    for name, array in outputs.items():
        if program.version < {"uint8": (10, 14), "int8": (8, 5)}.get(array.dtype.name, ()):
            words = [value.tobytes() for value in array.flat]
        else:
            words = [
                (b"%g" if array.dtype.kind == "f" else b"%d") % value for value in array.flatten().tolist()
            ]
        dimensions = "x".join(map(str, array.shape))
        head = f'{{ "name" : "{name}"\n  , "dimensions" : "{dimensions}"\n  , "values" : [ '
        entries.append(head.encode() + b", ".join(words) + b" ]\n  }\n")
    Path(program.flags["exportOutput"]).write_bytes(b"[\n  " + b", ".join(entries) + b"]\n")


def _dump_raw(program, outputs, transfers):
    for name, array in outputs.items():
        kind = array.dtype.name.replace("float", "fp")
        dimensions = ".".join(map(str, array.shape))
        file = f"{re.sub(r'[^A-Za-z0-9._,-]', '_', name)}.output.{dimensions}.{kind}.raw"
        program.info(
            f"Writing file for output binding {name} "
            f"(with datatype {kind} and dimensions {dimensions}) to {file}"
        )
        # Without transfers, the host's buffer is dumped as it was allocated.
        Path(file).write_bytes(array.tobytes() if transfers else bytes(array.nbytes))
