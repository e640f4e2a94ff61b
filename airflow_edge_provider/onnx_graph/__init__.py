"""Reading, checking and writing ONNX files, for all runtimes."""
