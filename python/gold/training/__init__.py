"""The trainer and the public loss, which join the other packages."""
