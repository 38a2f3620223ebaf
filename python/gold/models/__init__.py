"""Loading, running and sampling from one model."""
