"""The ``edgebench`` command."""
