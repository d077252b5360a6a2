"""What runs in the scheduler: each feature's state on a request, and its part in a batch."""
