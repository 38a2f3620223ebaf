"""Sampling with vLLM from a copy of the student, in this process or from a server."""
