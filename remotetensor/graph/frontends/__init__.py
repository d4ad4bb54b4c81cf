"""The three ways to make a graph: by hand, by tracing, and from torch.compile."""
