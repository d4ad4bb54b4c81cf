"""Checkpoints that GPTQ, AWQ and compressed-tensors wrote, read without those libraries."""
