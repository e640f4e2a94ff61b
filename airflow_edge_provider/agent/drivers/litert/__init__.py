"""LiteRT, through its Python package or benchmark_model."""
