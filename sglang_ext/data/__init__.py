"""Data sets as files: `read` turns them into rows, and `write` stores rows with their results."""
