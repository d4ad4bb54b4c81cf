"""A simulated device as accelerator code expects a torch device to be."""
