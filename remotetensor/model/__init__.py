"""Whole models: accelerating, moving, quantizing, offloading, saving and loading them."""
