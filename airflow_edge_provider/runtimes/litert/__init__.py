"""LiteRT (TensorFlow Lite), on boards and on phones."""
