"""Converting whole checkpoints, one tensor at a time. Only calibration imports PyTorch."""
