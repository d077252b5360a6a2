"""Who computes the logprobs of a request, and how."""
