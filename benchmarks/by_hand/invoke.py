"""invoke.py MODEL INPUTS OUTPUT"""

import sys

import numpy as np
import onnxruntime

model, inputs, output = sys.argv[1:]
np.save(output, onnxruntime.InferenceSession(model).run(None, dict(np.load(inputs)))[0])
