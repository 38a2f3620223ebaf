"""The main quality benchmark: pretrained students learn tasks that have a right answer."""
