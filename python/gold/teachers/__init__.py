"""Teachers, one kind a file. `resolve.py` picks the kind."""
