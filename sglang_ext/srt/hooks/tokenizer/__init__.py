"""The hooks that run in the tokenizer manager."""
