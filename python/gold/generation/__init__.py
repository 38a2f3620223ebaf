"""Everything that writes completions. Each back end is a `Generator`."""
