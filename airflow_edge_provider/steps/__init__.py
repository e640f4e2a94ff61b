"""The work itself. Operators and commands are two thin fronts on these steps."""
