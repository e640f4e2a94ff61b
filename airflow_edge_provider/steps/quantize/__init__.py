"""Quantize an ONNX model to INT8."""
