"""An export's default opset. It has a module of its own, so that parsing a DAG imports no step."""


class DefaultOpset(int):
    """Equals 17, but can be told from a 17 that the user wrote, which also converts an ONNX file."""


DEFAULT_OPSET: int = DefaultOpset(17)
