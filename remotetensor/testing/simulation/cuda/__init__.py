"""GPUs whose tensors are host tensors with a mark on their storage, and run in torch."""
