"""What runs in the tokenizer manager: routes, checks and replies."""
