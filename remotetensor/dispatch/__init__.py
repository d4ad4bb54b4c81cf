"""Sends each call on a RemoteTensor to a kernel, a gradient formula or torch."""
