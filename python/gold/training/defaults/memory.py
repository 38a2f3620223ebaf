"""A rough estimate of the memory that training needs, from the models' shapes, and the batch that fits."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils import gather_object

from gold.config import GOLDConfig
from gold.loss.backends import chunk_size_for
from gold.models.profile import Profile
from gold.models.sharding.setups import asked_sharding
from gold.models.sharing import frozen_weights
from gold.training.defaults.choices import Choices
from gold.training.distiller import Pairing

# What a transformer layer keeps for its backward pass, in multiples of its input.
_SAVED_BY_A_LAYER = 20
# The estimate is rough, so only these shares of the memory are planned for.
_SHARE_TO_FILL, _SHARE_WITHOUT_CHECKPOINTING = 0.7, 0.4
_ROWS_A_STEP = 8
_STEPS_BEFORE_A_LARGER_BATCH = 128
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Footprint:
    """A run's models, and the `length` of its longest row in tokens."""

    student: Any
    pairings: Sequence[Pairing]
    args: GOLDConfig
    length: int

    def by_purpose(self, batch_size: int, is_checkpointed: bool) -> dict[str, float]:
        """Bytes in one process, before any sharding. Assumes Adam."""
        student, args = self.student, self.args
        config = student.config.get_text_config()
        layers, element = config.num_hidden_layers, 2 if args.bf16 or args.fp16 else 4
        saved = layers + _SAVED_BY_A_LAYER if is_checkpointed else layers * _SAVED_BY_A_LAYER
        tokens = batch_size * self.length
        ids = Profile.of(student).head_width + max(each.teacher.profile.head_width for each in self.pairings)
        chunk = min(tokens, chunk_size_for(args.device.type, student.dtype, ids))
        held: set[Any] = set()
        sizes = {
            "student": _weight_bytes(student, args.model_init_kwargs, held),
            "gradients and optimizer": 3
            * sum(each.nbytes for each in student.parameters() if each.requires_grad),
        }
        for _, teacher, id in self.pairings:
            shared = held if id or args.teacher_model_kind else set()
            is_absent = teacher.model in (None, student)
            size = 0 if is_absent else _weight_bytes(teacher.model, args.teacher_model_init_kwargs, shared)
            sizes["teacher" if id is None else f"teacher {id!r}"] = size
        return sizes | {
            "activations": tokens * config.hidden_size * saved * element,
            "logits": chunk * ids * element,
        }

    def total(self, batch_size: int, is_checkpointed: bool) -> float:
        """Bytes in one process. Sharding splits at least the gradients and the optimizer."""
        sizes = self.by_purpose(batch_size, is_checkpointed)
        if asked_sharding(self.args):
            sizes["gradients and optimizer"] /= self.args.world_size
        return sum(sizes.values())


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

    is_checkpointed = footprint.total(size, False) > _SHARE_WITHOUT_CHECKPOINTING * memory
    adapter = getattr(footprint.student, "active_peft_config", None)
    if getattr(adapter, "peft_type", None) == "PREFIX_TUNING":
        # It works through the cache, which checkpointing turns off.
        choices.insist(gradient_checkpointing=False)
    needed = footprint.total(size, is_checkpointed)
    choices.choose(
        "batch",
        f"rows of {footprint.length:,} tokens need about {needed / 1e9:.1f} GB of {memory / 1e9:.0f}",
        per_device_train_batch_size=size,
        gradient_checkpointing=is_checkpointed,
    )
    if accumulation > 1:
        choices.choose("batch", f"a step adds up {wanted} rows", gradient_accumulation_steps=accumulation)
    is_tight = footprint.total(_ROWS_A_STEP, True) > _SHARE_TO_FILL * memory
    choices.fill(gradient_accumulation_steps=1, per_device_eval_batch_size=size if is_tight else _ROWS_A_STEP)
    choices.insist(generation_batch_size=args._prompts_in_a_step())


def _rows_of_a_process(args: GOLDConfig, rows: int | None) -> int:
    """In one step. With little data the processes share a small step, or else there would be too few."""
    if args.generation_batch_size is not None:
        return args.generation_batch_size * args.num_generations
    is_full = rows is None or args.accelerator_config.split_batches
    affordable = _ROWS_A_STEP if is_full else (rows or 0) // (_STEPS_BEFORE_A_LARGER_BATCH * args.world_size)
    wanted = min(max(affordable, math.ceil(_ROWS_A_STEP / args.world_size)), _ROWS_A_STEP)
    return args.num_generations * math.ceil(wanted / args.num_generations)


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


def _weight_bytes(model: Any, options: Any, held: set[Any]) -> float:
    """Without the frozen weights of a base that is `held` already, and which this one then joins."""
    frozen = {
        weight: (model.config.name_or_path, name, weight.dtype) for name, weight in frozen_weights(model)
    }
    shared = {weight for weight, key in frozen.items() if key in held and "lora_" not in key[1]}
    held.update(frozen.values())
    quantisation = (options or {}).get("quantization_config") or {}
    sizes = {"load_in_4bit": 0.5, "load_in_8bit": 1}
    packed = next((size for name, size in sizes.items() if dict(quantisation).get(name)), None)
    whole = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    return sum(
        weight.numel() * packed if packed and weight.ndim > 1 and weight not in whole else weight.nbytes
        for weight in model.parameters()
        if weight not in shared
    )
