"""What a device gets as the agent's ``drivers/toy``."""
