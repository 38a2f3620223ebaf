"""Chooses the batch that fits the memory."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils import gather_object

from gold.config import GOLDConfig
from gold.training.defaults.choices import Choices
from gold.training.footprint import Footprint

# The rest is left for other programs, for the allocator's gaps and for the estimate's error.
_SHARE_TO_FILL = 0.7
# A process that runs out of the host's memory is killed, so there gold saves memory sooner.
_SHARE_WITHOUT_CHECKPOINTING_ON_CPU = 0.4
ROWS_A_STEP = 8
_STEPS_BEFORE_A_LARGER_BATCH = 128
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose_batch(choices: Choices, footprint: Footprint, rows: int | None) -> None:
    """`rows` is the number of training rows, or None for a stream. All processes call this together."""
    args = choices.args
    memory = min(gather_object([device_memory(args)]))
    wanted = _rows_of_a_process(args, rows)
    if args.gradient_accumulation_steps and args.generation_batch_size:
        wanted = max(wanted // args.gradient_accumulation_steps, 1)
    # A divisor, so that accumulation gives exactly the step that was wanted.
    sizes = [size for size in range(wanted, 0, -1) if wanted % size == 0]
    size = next((size for size in sizes if footprint.total(size, True) <= _SHARE_TO_FILL * memory), 1)
    is_own_size = args.per_device_train_batch_size is not None
    accumulation = 1 if is_own_size else wanted // size
    size = args.per_device_train_batch_size or size

    share = _SHARE_TO_FILL if args.device.type == "cuda" else _SHARE_WITHOUT_CHECKPOINTING_ON_CPU
    is_checkpointed = footprint.total(size, False) > share * memory
    adapter = getattr(footprint.student, "active_peft_config", None)
    if getattr(adapter, "peft_type", None) == "PREFIX_TUNING":
        # It works through the cache, which checkpointing turns off.
        choices.insist(gradient_checkpointing=False)
    needed = f"{footprint.total(size, is_checkpointed) / 1e9:.1f} GB of {memory / 1e9:.0f}"
    choices.choose(
        "batch",
        f"the models and rows of {footprint.length:,} tokens need about {needed}",
        per_device_train_batch_size=size,
        gradient_checkpointing=is_checkpointed,
    )
    if accumulation > 1:
        choices.choose("batch", f"a step adds up {wanted} rows", gradient_accumulation_steps=accumulation)
    is_tight = footprint.total(ROWS_A_STEP, True) > _SHARE_TO_FILL * memory
    choices.fill(gradient_accumulation_steps=1, per_device_eval_batch_size=size if is_tight else ROWS_A_STEP)
    choices.insist(generation_batch_size=args._prompts_in_a_step())


def _rows_of_a_process(args: GOLDConfig, rows: int | None) -> int:
    """In one step. With little data the processes share a small step, or else there would be too few."""
    if args.generation_batch_size is not None:
        return args.generation_batch_size * args.num_generations
    is_full = rows is None or args.accelerator_config.split_batches
    affordable = ROWS_A_STEP if is_full else (rows or 0) // (_STEPS_BEFORE_A_LARGER_BATCH * args.world_size)
    wanted = min(max(affordable, math.ceil(ROWS_A_STEP / args.world_size)), ROWS_A_STEP)
    return args.num_generations * math.ceil(wanted / args.num_generations)


def batch_for_same_step(recorded: Mapping[str, Any], processes: int, choices: Choices) -> dict[str, int]:
    """Returns the unset options of the batch that give a resumed run as many rows a step as it had.

    That run had the `recorded` settings and so many `processes`. The result is empty if there is no way.
    """
    args = choices.args
    step = rows_of_a_step(recorded, processes)
    rows, remainder = divmod(step, 1 if args.accelerator_config.split_batches else args.world_size)
    size, accumulation = "per_device_train_batch_size", "gradient_accumulation_steps"
    if size not in choices.replaced:
        sizes = [args.per_device_train_batch_size]
    elif accumulation not in choices.replaced:
        sizes = [rows // args.gradient_accumulation_steps]
    else:
        sizes = list(range(recorded[size], 0, -1))
    fitting = [each for each in sizes if each and rows % each == 0 and not remainder]
    if not fitting:
        return {}
    batch = {size: fitting[0], accumulation: rows // fitting[0]}
    return {name: value for name, value in batch.items() if name in choices.replaced}


def rows_of_a_step(settings: Mapping[str, Any], processes: int) -> int:
    """Returns the rows that all processes take together, by the `settings` of a run's record."""
    is_split = (settings.get("accelerator_config") or {}).get("split_batches")
    rows = settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"]
    return int(rows if is_split else rows * processes)


def device_memory(args: GOLDConfig) -> float:
    """The bytes that one process can count on. It is the total, so that other programs change no choice."""
    if args.device.type == "cuda":
        memory: float = torch.cuda.get_device_properties(args.device).total_memory
    else:
        memory = psutil.virtual_memory().total
        # The file is missing outside a container, and holds "max" in one with no limit.
        with suppress(OSError, ValueError):
            memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
        memory /= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    shares_with_vllm = args.use_vllm and args.vllm_mode == "colocate" and not args.vllm_enable_sleep_mode
    return memory / 2 if shares_with_vllm else memory
