"""The code that runs beside PyTorch or TensorFlow, perhaps in an environment without this package.

It needs Python 3.10, numpy and the framework, and imports its own modules relatively.
"""
