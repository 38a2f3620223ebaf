"""How much of the device a colocated engine takes, unless the user has said."""

from typing import Any

import torch

from gold.models.sharding.setups import asked_sharding

# A gradient and Adam's two moments, in float32.
_TRAINING_BYTES_A_WEIGHT = 12
LARGEST_SHARE = 0.9


def spare_share(student: Any, dtype: torch.dtype, args: Any) -> float:
    """Of what training will leave free, activations need about half, unless the engine sleeps meanwhile."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(args.device)
    sizes = {weight: getattr(weight, "ds_numel", weight.numel()) for weight in student.parameters()}
    to_come = sum(
        size * (_TRAINING_BYTES_A_WEIGHT * weight.requires_grad + weight.element_size() * weight.is_cpu)
        for weight, size in sizes.items()
    )
    spare = free - to_come / (args.world_size if asked_sharding(args) else 1)
    given = spare * (0.8 if args.vllm_enable_sleep_mode else 0.5)
    if given <= (needed := sum(sizes.values()) * dtype.itemsize / args.vllm_tensor_parallel_size):
        raise ValueError(
            f"vLLM's copy of the student needs {needed / 1e9:.1f} GB, but the device can spare only "
            f"{max(given, 0) / 1e9:.1f} GB beside training. Use vllm_mode='server', a served teacher or "
            "an adapter, or set vllm_gpu_memory_utilization yourself"
        )
    return min(given / total, LARGEST_SHARE)
