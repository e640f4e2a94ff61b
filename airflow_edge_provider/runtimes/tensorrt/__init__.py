"""TensorRT, through trtexec: command builders, checks and parsers."""
