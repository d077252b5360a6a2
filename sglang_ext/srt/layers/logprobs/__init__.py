"""Logprobs from hidden states or stored logits: Triton kernels and their PyTorch twins."""
