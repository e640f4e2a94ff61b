"""Write a model out of the store, with a manifest."""
