"""Converting whole checkpoints, one tensor at a time."""
