"""Logprobs of logits that are stored, as those of a decoding step are."""
