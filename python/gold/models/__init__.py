"""Loading, running and saving one model."""
