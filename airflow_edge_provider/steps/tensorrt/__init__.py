"""Build a TensorRT engine."""
