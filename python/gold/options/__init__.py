"""Groups of settings, and what is said about them."""
