"""INT8 quantization, on the worker or on a device."""
