"""The objectives: their definition, and the chunked path that training uses."""
