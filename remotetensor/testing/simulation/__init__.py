"""Simulated devices that torch's users take for real ones. See docs/simulation.md.

Torch holds their tensors as the host's. `mode.py` sees every call, and answers for an
`Accelerator`: the GPUs of `cuda/`, or one of our own devices by way of `mapped/`.
"""
