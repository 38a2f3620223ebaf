"""Sampling with vLLM, in this process or from a server."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gold.rollout.engine import Engine


def start_engine(student: Any, tokenizer: Any, args: Any, accelerator: Any) -> "Engine":
    """All processes call it together."""
    # The config imports this package for its options, and must not pay for the engines.
    from gold.vllm.colocate import ColocatedEngine
    from gold.vllm.server import ServerEngine

    if args.lmbda == 0:
        raise ValueError("use_vllm does nothing with lmbda=0: vLLM samples only from the student")
    engine = ServerEngine if args.vllm_mode == "server" else ColocatedEngine
    return engine(student, tokenizer, args, accelerator)
