"""The CUDA device beside torch eager, in one run. See `python -m benchmarks.gpu --help`."""
