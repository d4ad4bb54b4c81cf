"""Runs a model to find how large the inputs of each of its weights are."""
