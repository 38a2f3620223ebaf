"""Who writes a step's completions, with tool loops and reward functions."""
