"""The accuracy gate: what a model's outputs mean, and whether they match another's."""
