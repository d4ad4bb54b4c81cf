"""The Python state around a trace: what its code could read, and what it changed."""
