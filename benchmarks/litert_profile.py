"""Where a TFLite file's time goes on one thread, by kernel, from the profiler in LiteRT's C library.

    python -m benchmarks.litert_profile FILE...

The file's inputs and outputs must be float32. LiteRT's own kernels have names in capitals, and the others
are XNNPACK's. "Invalid Unary Op" is what XNNPACK calls a table lookup.
"""

import ctypes
import math
import sys
from collections import Counter
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

import ai_edge_litert
import numpy as np
from ai_edge_litert.interpreter import Interpreter

LIBRARY = ctypes.CDLL(str(Path(ai_edge_litert.__file__).with_name("libLiteRt.so")))
CPU = HOST_MEMORY = FLOAT32 = WRITE = 1
OPERATOR_EVENTS = (2, 4, 8)
RUNS = 30
# LiteRT keeps pointers to both.
OPTIONS = ctypes.create_string_buffer(b"enable_profiling = true\n")
NO_DESTRUCTOR = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: None)


class TensorType(ctypes.Structure):
    _fields_ = (("element", c_int), ("rank", c_uint), ("sizes", c_int * 8), ("strides", c_uint * 8))


class Event(ctypes.Structure):
    _fields_ = (
        ("tag", c_char_p),
        ("kind", c_int),
        ("start_us", c_uint64),
        ("elapsed_us", c_uint64),
        ("memory", c_size_t * 6),
        ("metadata", c_uint64 * 2),
        ("source", c_int),
    )


def call(name, *arguments):
    if status := getattr(LIBRARY, f"LiteRt{name}")(*arguments):
        raise RuntimeError(f"LiteRt{name} failed with status {status}")


def handle(name, *arguments):
    call(name, *arguments, byref(made := c_void_p()))
    return made


def random_buffers(environment, tensors):
    """Their count, and the array of them."""
    buffers = []
    for shape in (tensor["shape"] for tensor in tensors):
        values = np.random.default_rng(0).standard_normal(math.prod(shape), np.float32)
        kind = TensorType(FLOAT32, len(shape), (c_int * 8)(*shape))
        size = c_size_t(values.nbytes + 64)  # XNNPACK reads a little past the end
        buffers.append(handle("CreateManagedTensorBuffer", environment, HOST_MEMORY, byref(kind), size))
        call("LockTensorBuffer", buffers[-1], byref(address := c_void_p()), WRITE)
        ctypes.memmove(address, values.ctypes.data, values.nbytes)
        call("UnlockTensorBuffer", buffers[-1])
    return c_size_t(len(buffers)), (c_void_p * len(buffers))(*buffers)


def kernel_times(path):
    """Each kernel's name and microseconds, in order. Other work hardly moves the lower quartile."""
    environment, options = handle("CreateEnvironment", 0, None), handle("CreateOptions")
    call("SetOptionsHardwareAccelerators", options, CPU)
    profiling = handle("CreateOpaqueOptions", b"runtime_options_string", OPTIONS, NO_DESTRUCTOR)
    call("AddOpaqueOptions", options, profiling)
    source = handle("CreateModelFromFile", environment, str(path).encode())
    model = handle("CreateCompiledModel", environment, source, options)
    profiler, interpreter = handle("CompiledModelGetProfiler", model), Interpreter(str(path))
    inputs = random_buffers(environment, interpreter.get_input_details())
    outputs = random_buffers(environment, interpreter.get_output_details())
    times = []
    for _ in range(RUNS):
        call("ResetProfiler", profiler)
        call("StartProfiler", profiler)
        call("RunCompiledModel", model, c_size_t(0), *inputs, *outputs)
        call("GetNumProfilerEvents", profiler, byref(count := c_int()))
        call("GetProfilerEvents", profiler, count, events := (Event * count.value)())
        kernels = [each for each in events if each.kind in OPERATOR_EVENTS and b"Delegate" not in each.tag]
        times.append([each.elapsed_us for each in kernels])
    return zip((each.tag.decode() for each in kernels), np.percentile(times[1:], 25, axis=0), strict=True)


def print_profile(path):
    microseconds, counts = Counter(), Counter()
    for name, time in kernel_times(path):
        microseconds[name] += time
        counts[name] += 1
    print(f"{path}: {microseconds.total() / 1000:.2f} ms")
    for name, time in microseconds.most_common():
        print(f"  {time / microseconds.total():6.1%} {counts[name]:4}  {name}")


if __name__ == "__main__":
    for file in sys.argv[1:]:
        print_profile(file)
