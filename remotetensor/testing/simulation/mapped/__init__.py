"""One of our mapped devices, such as the NPU, as a torch device."""
