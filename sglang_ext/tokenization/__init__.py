"""Texts and conversations as tokens. This package needs only a tokenizer."""
