"""Weights of 8 or 4 bits, in blocks of 32 that each have a scale."""
