"""Thinking budgets. The tokenizer manager finds the markers, and the device keeps the count."""
