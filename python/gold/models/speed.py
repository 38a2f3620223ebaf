"""The settings of torch under which a run's models are fastest."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gold.models.causal_rows import without_cudnn_attention
from gold.models.precision.emulation import WideProducts, lacks_bfloat16
from gold.models.products import onednn_products, prefers_onednn


@contextmanager
def tuned(args: Any) -> Iterator[None]:
    """For forward and backward passes both, since gradient checkpointing must repeat the same kernels."""
    with ExitStack() as stack:
        stack.enter_context(without_cudnn_attention())
        if args.device.type == "cpu" and prefers_onednn():
            stack.enter_context(onednn_products())
        if args.torch_compile:
            # The `kernels` package sets a variable in each layer, which would keep checkpointed ones eager.
            stack.enter_context(
                torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
            )
        elif args.device.type == "cpu" and args.bf16 and lacks_bfloat16():
            stack.enter_context(WideProducts())
        yield
