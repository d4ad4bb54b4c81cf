"""Streams the weights that do not fit a device. See docs/offload.md."""
