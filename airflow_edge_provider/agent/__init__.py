"""The code that runs on a device, shipped there as one archive named ``edgebench_agent``.

It needs Python 3.8 and the standard library, and imports its own modules relatively. Only the
worker processes of a runtime's driver import that runtime and its numpy.
"""
