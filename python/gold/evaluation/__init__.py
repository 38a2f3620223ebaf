"""Models' answers to held-out rows, their scores, and the table and the page that compare them."""
