"""Sampling: who writes a step's completions, and the engines that write them."""
