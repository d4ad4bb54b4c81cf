"""Models that torch.distributed has sharded, or will. Nothing here communicates."""
