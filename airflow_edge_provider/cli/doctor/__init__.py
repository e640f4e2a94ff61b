"""``edgebench doctor``: what a device has, and whether it works."""
