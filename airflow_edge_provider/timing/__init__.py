"""Statistics of timed runs, as pure functions."""
