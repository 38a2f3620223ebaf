"""Runs a teacher once over a data set, and writes its answers and scores to a store."""
