"""Adapters between SGLang's requests and batches, and the tensors of `srt.layers`."""
