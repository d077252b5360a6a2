"""Gradients of a head, for autograd and `torch.compile`."""
