"""RemoteTensor, the storage under it, and its factories."""
