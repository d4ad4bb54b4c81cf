"""Runs graphs, and decides when one may be run again."""
