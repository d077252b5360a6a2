"""Whole data sets through an Engine or a server. Only `model` needs lm-evaluation-harness."""
