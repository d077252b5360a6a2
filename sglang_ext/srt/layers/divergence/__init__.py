"""KL divergence between two heads: Triton kernels and their PyTorch twins."""
