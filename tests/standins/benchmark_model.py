"""A stand-in for the classic TFLite benchmark_model. It really runs the model, in LiteRT on the CPU.

Flags, checks and output follow the real program. Its "GPU" and "NNAPI" take every operator but
those in ``REFUSED``, and its per-layer times are synthetic. ``install`` takes its faults.
"""

import json
import math
import os
import signal
import statistics
import sys
import time
from pathlib import Path

REFUSED = {"FLOOR": "Operation is not supported."}
DEFAULTS = {
    "graph": "",
    "signature_to_run_for": "",
    "num_runs": 50,
    "min_secs": 1.0,
    "max_secs": 150.0,
    "warmup_runs": 1,
    "warmup_min_secs": 0.5,
    "num_threads": -1,
    "use_gpu": False,
    "gpu_precision_loss_allowed": True,
    "gpu_backend": "",
    "use_nnapi": False,
    "nnapi_accelerator_name": "",
    "use_xnnpack": True,
    "external_delegate_path": "",
    "external_delegate_options": "",
    "enable_op_profiling": False,
    "export_model_runtime_info": False,
    "model_runtime_info_output_file": "",
    "input_layer": "",
    "input_layer_shape": "",
    "input_layer_value_files": "",
    "output_filepath": "",
}
NODE_NAMES = {"GPU": "TfLiteGpuDelegateV2", "NNAPI": "TfLiteNnapiDelegate", "EXTERNAL": "TfLiteQnnDelegate"}


def install(path, **faults):
    """Write an executable. Faults: ``lacks`` (flags), ``old`` (no median), ``crash_size`` and ``hang_size``
    (for the model file of that size), ``ms_per_layer`` (report this in place of the clock), and
    ``bad_layers`` (a table and a runtime-info file that make no sense)."""
    path.write_text(f"#!/bin/sh\nFAULTS='{json.dumps(faults)}' exec '{sys.executable}' '{__file__}' \"$@\"\n")
    path.chmod(0o755)
    return path


def say(text, level="INFO"):
    print(f"{level}: {text}", file=sys.stdout if level == "INFO" else sys.stderr, flush=True)


def fail(text):
    say(text, "ERROR")
    say("Benchmarking failed.", "ERROR")
    sys.exit(1)


def read_flags(faults):
    flags, unknown = dict(DEFAULTS), []
    for argument in sys.argv[1:]:
        name, _, value = argument.removeprefix("--").partition("=")
        if name not in DEFAULTS or name in faults.get("lacks", []):
            unknown.append(argument)
        elif isinstance(DEFAULTS[name], bool):
            if value not in ("true", "false", "1", "0"):
                fail(f"Failed to parse flag '{name}' against argv '{argument}'")
            flags[name] = value in ("true", "1")
        else:
            flags[name] = type(DEFAULTS[name])(value)
    if unknown:
        say(f"Unconsumed cmdline flags: {' '.join(unknown)}", "WARN")
    return flags


def split(text, separator):
    """An empty text has no items, so the shape of a single scalar cannot be written."""
    return text.split(separator) if text else []


def check_signature(interpreter, flags, faults):
    keys = list(interpreter.get_signature_list())
    chosen = flags["signature_to_run_for"]
    if "signature_to_run_for" not in faults.get("lacks", []) and (chosen or len(keys) > 1):
        if chosen not in keys:
            fail('Signature not specified or incorrect. Pass one to the flag "--signature_to_run_for"')
        assert interpreter.get_signature_runner(chosen)._subgraph_index == 0, "only the first is simulated"


def read_inputs(interpreter, flags):
    import numpy as np

    names, shapes = split(flags["input_layer"], ","), split(flags["input_layer_shape"], ":")
    if not names:
        return []
    pairs = [pair.split(":") for pair in flags["input_layer_value_files"].split(",")]
    details = interpreter.get_input_details()
    if not len(names) == len(shapes) == len(details) or any(len(pair) != 2 for pair in pairs):
        fail("Inputs mismatch")
    values = []
    for name, text, tensor in zip(names, shapes, details, strict=True):
        shape = [int(size) for size in split(text, ",")]
        interpreter.resize_tensor_input(tensor["index"], shape)
        array = np.fromfile(dict(pairs)[name], tensor["dtype"])
        if array.size != np.prod(shape):
            fail(f"The size of {dict(pairs)[name]} is {array.nbytes} bytes.")
        values.append((tensor["index"], array.reshape(shape)))
    return values


def apply_delegate(flags, operators):
    """The name of the delegate's node, and the operators that it takes."""
    name = "GPU" if flags["use_gpu"] else "NNAPI" if flags["use_nnapi"] else None
    if library := flags["external_delegate_path"]:
        found = Path(os.environ.get("LD_LIBRARY_PATH", "/nowhere"), library).exists()
        if not found:  # the real program goes on, on the CPU
            say(f"Unable to load external delegate from : {library}", "ERROR")
        name = "EXTERNAL" if found else None
    if name is None:
        say("Created TensorFlow Lite XNNPACK delegate for CPU.")
        return "TfLiteXNNPackDelegate", [op for op in operators if op["op_name"] not in REFUSED]
    say(f"{name} delegate created.")
    taken = [op for op in operators if op["op_name"] not in REFUSED]
    if left := len(operators) - len(taken):
        reasons = "".join(f"{key}: {why}\n" for key, why in REFUSED.items())
        counts = f"{len(taken)} operations will run on the GPU, and the remaining {left} on the CPU."
        if name == "GPU":
            say(f"Following operations are not supported by GPU delegate:\n{reasons}{counts}", "ERROR")
    if not taken:
        say(
            f"Though {name} delegate is explicitly applied, "
            "the model graph will not be executed by the delegate."
        )
        return None, []
    say(
        f"Replacing {len(taken)} out of {len(operators)} node(s) with delegate ({NODE_NAMES[name]}) node.",
        "VERBOSE",
    )
    how = (
        "partially executed by the delegate w/ 1 delegate kernels"
        if left
        else "completely executed by the delegate"
    )
    say(f"Explicitly applied {name} delegate, and the model graph will be {how}.")
    return NODE_NAMES[name], taken


def write_runtime_info(path, interpreter, operators, delegate, taken):
    from ai_edge_litert import model_runtime_info_pb2

    details = model_runtime_info_pb2.ModelRuntimeDetails()
    graph = details.subgraphs.add()
    made = {int(i) for op in operators for i in op["outputs"]} | {
        e["index"] for e in interpreter.get_input_details()
    }
    for tensor in interpreter.get_tensor_details():
        kind = "kTfLiteArenaRw" if tensor["index"] in made else "kTfLiteMmapRo"
        graph.edges.add(id=tensor["index"], name=tensor["name"], allocation_type=kind)
    replaced = [op["index"] for op in taken]
    for op in operators:
        node = graph.nodes.add(id=op["index"], name=op["op_name"], inputs=op["inputs"], outputs=op["outputs"])
        if op["index"] in replaced:
            node.delegated_to_node_id = len(operators)
    if taken:
        node = graph.nodes.add(id=len(operators), name=delegate)
        node.delegate_node_details.delegate_name = delegate
        node.delegate_node_details.tflite_node_ids_replaced.extend(replaced)
    Path(path).write_bytes(details.SerializeToString())


def unknown_tensor_info():
    from ai_edge_litert import model_runtime_info_pb2

    details = model_runtime_info_pb2.ModelRuntimeDetails()
    details.subgraphs.add().nodes.add(id=0, name="ADD", outputs=[99])
    return details.SerializeToString()


def print_table(rows):
    print("============================== Run Order ==============================")
    print("\t[node type]\t  [first]\t [avg ms]\t     [%]\t  [cdf%]\t  [mem KB]\t[times called]\t[Name]")
    for kind, ms, name in rows:
        print(f"\t{kind:>24}\t{ms:9.3f}\t{ms:9.3f}\t 10.000%\t 10.000%\t     0.000\t        1\t{name}")
    print(flush=True)


def main():
    from ai_edge_litert.interpreter import Interpreter

    faults = json.loads(os.environ["FAULTS"])
    say("STARTING!")
    say(f"(stand-in) runs on the CPUs {sorted(os.sched_getaffinity(0))}")
    flags = read_flags(faults)
    started = time.perf_counter()
    try:
        interpreter = Interpreter(flags["graph"], num_threads=1)
    except ValueError:
        fail(f"Failed to load model {flags['graph']}")
    check_signature(interpreter, flags, faults)
    inputs = read_inputs(interpreter, flags)
    operators = interpreter._get_ops_details()
    delegate, taken = apply_delegate(flags, operators)
    if flags["export_model_runtime_info"]:
        write_runtime_info(flags["model_runtime_info_output_file"], interpreter, operators, delegate, taken)
        if faults.get("bad_layers"):  # a node whose output is no tensor of the graph
            Path(flags["model_runtime_info_output_file"]).write_bytes(unknown_tensor_info())
    interpreter.allocate_tensors()
    init_us = round((time.perf_counter() - started) * 1e6)
    if os.path.getsize(flags["graph"]) == faults.get("crash_size"):
        os.kill(os.getpid(), signal.SIGSEGV)
    if os.path.getsize(flags["graph"]) == faults.get("hang_size"):
        time.sleep(120)

    def run(count):
        # The time limits are left out, to keep tests short.
        say(f"Running benchmark for at least {count} iterations.")
        times = []
        for number in range(count):
            for index, array in inputs:
                interpreter.set_tensor(index, array)
            before = time.perf_counter()
            interpreter.invoke()
            us = max(1, round((time.perf_counter() - before) * 1e6))
            if "ms_per_layer" in faults:
                us = round(faults["ms_per_layer"] * 1000 * len(operators)) + number % 3 + os.getpid() % 5
            times.append(us * (3 if flags["enable_op_profiling"] else 1))
        line = f"count={count} curr={times[-1]}" if times else "count=0"
        if len(set(times)) > 1:
            line = f"count={count} first={times[0]} curr={times[-1]} min={min(times)} max={max(times)}"
            line += f" avg={statistics.fmean(times):g} std={statistics.pstdev(times):.0f}"
            line += (
                ""
                if faults.get("old")
                else f" p5={min(times)} median={sorted(times)[count // 2]} p95={max(times)}"
            )
        say(line + "\n")
        return times

    warm, timed = run(flags["warmup_runs"]), run(flags["num_runs"])
    say(
        f"Inference timings in us: Init: {init_us}, First inference: {warm[0] if warm else 0}, "
        f"Warmup (avg): {statistics.fmean(warm) if warm else math.nan:g}, "
        f"Inference (avg): {statistics.fmean(timed):g}"
    )
    say("Memory footprint delta from the start of the tool (MB): init=3.5 overall=12.25")
    if flags["enable_op_profiling"]:
        say("Profiling Info for Benchmark Initialization:")
        print_table([("AllocateTensors", 9, "AllocateTensors/0")])
        say("Operator-wise Profiling Info for Regular Benchmark Runs:")
        names = {tensor["index"]: tensor["name"] for tensor in interpreter.get_tensor_details()}
        left = [op for op in operators if op["op_name"] in REFUSED]
        rows = [(op["op_name"], 0.5, f"[{names[op['outputs'][0]]}]:{op['index']}") for op in left]
        if faults.get("bad_layers"):
            rows = [("ADD", 1, "[a]:0"), ("ADD", float("inf"), "[b]:1")]
        elif delegate == NODE_NAMES["GPU"]:  # a row for each kernel, named after the nodes that it fuses
            kernels = [f"{op['op_name'].lower()} {op['index']} -> relu {op['index'] + 1}" for op in taken]
            rows += [(kernel, 1, f"Delegate/{kernel}:{number}") for number, kernel in enumerate(kernels)]
        elif taken:
            rows.append((delegate, len(taken), f"[{names[taken[-1]['outputs'][0]]}]:{len(operators)}"))
        print_table(rows)
    if flags["output_filepath"]:
        outputs = (interpreter.get_tensor(tensor["index"]) for tensor in interpreter.get_output_details())
        Path(flags["output_filepath"]).write_bytes(b"".join(output.tobytes() for output in outputs))


if __name__ == "__main__":
    main()
