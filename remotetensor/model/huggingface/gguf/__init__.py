"""GGUF files, whose quantized tensors stay in their blocks."""
