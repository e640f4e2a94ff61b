"""A fleet's cells, their baselines and their devices' history."""
