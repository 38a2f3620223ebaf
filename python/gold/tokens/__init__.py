"""What tokens spell, and which spell the same text. Needs no torch."""
