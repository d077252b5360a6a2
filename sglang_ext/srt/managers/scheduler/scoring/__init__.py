"""How scored items are scheduled."""
