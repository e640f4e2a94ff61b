"""TensorRT, through trtexec."""
