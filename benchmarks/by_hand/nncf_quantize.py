"""nncf_quantize.py MODEL CALIBRATION OUTPUT: NNCF with its defaults, or its preset for transformers."""

import os
import sys

os.environ.update(NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1")  # no telemetry

import nncf
import numpy as np
import onnx

source, calibration, output = sys.argv[1:]
model, images = onnx.load(source), np.load(calibration)["image"]
has_attention = any(node.op_type == "Softmax" for node in model.graph.node)
quantized = nncf.quantize(
    model,
    nncf.Dataset([{"image": image[None]} for image in images]),
    subset_size=len(images),
    model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
)
onnx.save(quantized, output)
