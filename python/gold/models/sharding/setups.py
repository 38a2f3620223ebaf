"""Which of accelerate's distributed set-ups gold trains under."""

import os
from typing import Any

from gold.options.models import ModelOptions
from gold.options.refusals import REFUSED


def asked_sharding(args: ModelOptions) -> list[str]:
    asked = {
        "FSDP": args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true",
        "DEEPSPEED": args.deepspeed_plugin is not None,
    }
    return [name for name, is_asked in asked.items() if is_asked]


def check_setup(accelerator: Any, args: ModelOptions) -> None:
    kind, state = accelerator.distributed_type.value, accelerator.state
    for name in (name for name in asked_sharding(args) if name != kind):
        raise ValueError(
            f"{name} was asked for, but accelerate runs as {kind}. It shards only over accelerators, "
            "in processes started by `accelerate launch` or `torchrun`"
        )
    if kind == "FSDP" and state.fsdp_plugin.fsdp_version != 2:
        raise ValueError("FSDP version 1 is not supported: set fsdp_version to 2")
    if kind == "FSDP" and args.torch_compile:
        raise ValueError("torch_compile is not supported under FSDP: gold must run the model up to its head")
    if kind != "NO" and getattr(args, "ddp_static_graph", None):
        raise ValueError(
            "ddp_static_graph is not supported: DDP would miss the loss, and leave gradients unshared"
        )
    splits_a_row = kind == "MEGATRON_LM" or any(
        getattr(state.parallelism_config, f"{name}_size", 1) > 1 for name in ("tp", "cp", "sp")
    )
    if kind == "DEEPSPEED":
        config = state.deepspeed_plugin.deepspeed_config
        splits_a_row = splits_a_row or config.get("tensor_parallel", {}).get("autotp_size", 0) > 1
        if state.deepspeed_plugin.zero_stage == 3:
            # Otherwise saving writes no model, but only shards to convert by hand.
            config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    if splits_a_row:
        raise ValueError(f"this accelerate configuration cannot be used: {REFUSED['parallelism_config']}")
