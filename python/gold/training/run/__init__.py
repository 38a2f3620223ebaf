"""A run's life outside the training step: its record, checkpoints, ways to end, and the hub."""
