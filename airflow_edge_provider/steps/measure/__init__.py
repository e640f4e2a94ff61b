"""Profile, compare and invoke."""
