"""From rows of a data set to batches that both models can read."""
