"""Timing, pairing and the device's state."""
