"""Sampling with vLLM, in this process or from a server."""

from typing import Any

from gold.rollout.engine import Engine


def start_engine(student: Any, tokenizer: Any, args: Any, accelerator: Any) -> Engine:
    raise ValueError("gold has no vLLM back end")
