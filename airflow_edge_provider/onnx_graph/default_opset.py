"""The opset of an export where none is asked for. Apart, so that parsing a DAG need not import a step."""


class DefaultOpset(int):
    """Equals 17, but can be told from a 17 that the user wrote, which also converts an ONNX file."""


DEFAULT_OPSET: int = DefaultOpset(17)
