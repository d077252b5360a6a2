"""The hooks that run in the scheduler."""
