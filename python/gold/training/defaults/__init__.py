"""Chooses the options that the user has left unset. `preparation` calls each file in its turn."""
