"""The fused head: logprobs of hidden states, with the matmul inside the kernels."""
