"""Convert an ONNX model to TFLite."""
