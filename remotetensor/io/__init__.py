"""The files that users name: saved models, and tables of numbers."""
