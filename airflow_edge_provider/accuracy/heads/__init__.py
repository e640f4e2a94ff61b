"""One decoder for each layout of a detector's outputs."""
