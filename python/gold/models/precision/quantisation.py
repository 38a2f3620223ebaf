"""What a quantised model needs before gold runs it."""

from torch import nn


def keep_unpacked(model: nn.Module) -> None:
    """Stops bitsandbytes from repacking 4-bit weights in eval mode, as it does on CPUs with AVX-512 bf16.

    A repacked layer passes no gradient back, and must be a multiple of 64 wide.
    """
    for layer in model.modules():
        if vars(layer).get("support_avx512bf16_for_cpu"):
            vars(layer)["support_avx512bf16_for_cpu"] = False
            # This unpacks a layer that has run already.
            layer.state_dict()
