"""Judging: pure functions over samples and outputs."""
