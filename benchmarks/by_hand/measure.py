"""measure.py MODEL RUNS THREADS: a bare timing loop. Prints the median in milliseconds."""

import statistics
import sys
import time

import numpy as np
import onnxruntime

model, runs, threads = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
session = onnxruntime.InferenceSession(model, options)
feed = {each.name: np.random.rand(1, *each.shape[1:]).astype(np.float32) for each in session.get_inputs()}
samples = []
for _ in range(int(runs) and 5 + int(runs)):
    started = time.perf_counter()
    session.run(None, feed)
    samples.append(time.perf_counter() - started)
print(statistics.median(samples[5:] or [0]) * 1e3)
