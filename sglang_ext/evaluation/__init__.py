"""The model for lm-evaluation-harness."""
