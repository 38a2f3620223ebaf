"""`gold derive`: makes a student from its teacher, with other tokens or with fewer weights."""
