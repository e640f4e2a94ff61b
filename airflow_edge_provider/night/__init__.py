"""A fleet's cells: their evidence, their baselines and their devices' history."""
