"""Classifier-free guidance. The client's request leads, and a shadow runs the negative prompt."""
