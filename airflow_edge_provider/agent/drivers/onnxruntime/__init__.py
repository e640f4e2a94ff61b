"""ONNX Runtime on the device."""
