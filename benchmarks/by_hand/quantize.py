"""quantize.py MODEL CALIBRATION OUTPUT: ONNX Runtime's own quantizer, with the static recipe's settings."""

import sys

import numpy as np
from onnxruntime import quantization

model, calibration, output = sys.argv[1:]


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"pixel_values": image[None]} for image in np.load(calibration)["pixel_values"])

    def get_next(self):
        return next(self.feeds, None)


quantization.quant_pre_process(model, "prepared.onnx", skip_symbolic_shape=True)
quantization.quantize_static(
    "prepared.onnx",
    output,
    Reader(),
    per_channel=True,
    reduce_range=True,
    activation_type=quantization.QuantType.QUInt8,
)
