"""A tiny model on each target of a device, for ``edgebench doctor --try``."""
