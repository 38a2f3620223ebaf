"""What `gold align` shows: spans of tokens, drawn in a terminal or on a page, and a report on a data set."""
