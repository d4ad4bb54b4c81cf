"""What lies beneath `torch.cuda`."""
