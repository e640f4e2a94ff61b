"""timm_export.py NAME OUTPUT: a pretrained classifier, from ``image`` to ``logits``."""

import sys

import timm
import torch

name, output = sys.argv[1:]
torch.onnx.export(
    timm.create_model(name, pretrained=True).eval(),
    (torch.zeros(2, 3, 224, 224),),
    output,
    input_names=["image"],
    output_names=["logits"],
    dynamic_shapes=({0: "batch"},),
    opset_version=18,
    external_data=False,
    verbose=False,
)
