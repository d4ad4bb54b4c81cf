"""remotetensor beside plain torch, in one run. See `python -m benchmarks --help`."""
