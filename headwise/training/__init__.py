"""A run in progress: its directory, its settings, W&B, and groups of runs."""
