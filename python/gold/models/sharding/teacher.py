"""Puts the teacher on the training devices: whole on each, or split between them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import patch_environment

from gold.models.sharding.weights import is_partitioned, outside_zero
from gold.options.models import ModelOptions


def only_first_process_loads() -> bool:
    """Whether `from_pretrained` leaves the weights out elsewhere, for FSDP to fill in."""
    names = ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING")
    return all(os.environ.get(name, "").lower() in ("true", "1") for name in names)


@contextmanager
def loading(args: ModelOptions) -> Iterator[None]:
    """Keeps `from_pretrained` from treating the teacher as it does the sharded student."""
    zero = outside_zero() if args.shard_teacher is False else nullcontext()
    with zero, patch_environment(fsdp_cpu_ram_efficient_loading="false"):
        yield


def place_teacher(teacher: Any, args: ModelOptions) -> None:
    is_placed = getattr(teacher, "hf_device_map", None) or getattr(teacher, "is_quantized", False)
    if any(map(is_partitioned, teacher.parameters())):
        if args.shard_teacher is False:
            raise ValueError("shard_teacher=False, but ZeRO-3 has split this teacher already: pass its name")
        _start_zero(teacher)
    elif args.shard_teacher and args.world_size > 1:
        if is_placed:
            raise ValueError("shard_teacher cannot split a teacher that is quantised or has a device_map")
        _fully_shard(teacher, args.device)
    elif not getattr(teacher, "hf_device_map", None) and teacher.device != args.device:
        teacher.to(args.device)


def _start_zero(teacher: Any) -> None:
    """The engine hooks into the teacher's modules, which then gather their own weights."""
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3},
        "bf16": {"enabled": teacher.dtype == torch.bfloat16},
        "fp16": {"enabled": teacher.dtype == torch.float16},
    }
    vars(teacher)["_zero_engine"] = deepspeed.initialize(model=teacher.requires_grad_(False), config=config)[
        0
    ]


def _fully_shard(teacher: Any, device: torch.device) -> None:
    """The head stays whole, since the loss reads it chunk by chunk."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    blocks = getattr(teacher.requires_grad_(False), "_no_split_modules", None) or ()
    for module in reversed([part for part in teacher.modules() if type(part).__name__ in blocks]):
        fully_shard(module, mesh=mesh)
    head = teacher.get_output_embeddings().to(device)
    fully_shard(teacher, mesh=mesh, reshard_after_forward=True, ignored_params=set(head.parameters()))
    register_fsdp_forward_method(teacher, "generate")
