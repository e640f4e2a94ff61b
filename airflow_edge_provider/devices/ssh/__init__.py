"""A device behind SSH."""
