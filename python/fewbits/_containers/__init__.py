"""Containers: the keys under which checkpoints keep a weight's parts. One module each."""
