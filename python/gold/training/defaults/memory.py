"""Estimates the most memory that a run will hold, and chooses the batch that fits."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from accelerate.utils import gather_object
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from gold.config import GOLDConfig
from gold.loss.backends import chunk_size_for
from gold.models.precision.dtypes import compute_dtype
from gold.models.precision.weights import frozen_weights
from gold.models.profile import Profile
from gold.models.sharding import asked_sharding
from gold.training.defaults.choices import Choices
from gold.training.distiller import Pairing

_FLOAT32 = 4
# A 4-bit weight has a float32 scale for every 64 entries.
_QUANTISED_BYTES = {"load_in_4bit": 0.5 + _FLOAT32 / 64, "load_in_8bit": 1}
# Beside their logits, the loss's kernels hold about this share of them again.
_LOSS_SCRATCH = 0.25
# For each id and row, a draw holds the logits, their masses, the order of those and their running totals.
_BYTES_TO_DRAW = 40
_SIMULATED_BATCHES = 100


@dataclass(frozen=True)
class _Layers:
    """The widths of a model's decoder layers."""

    count: int
    hidden: int
    queries: int
    keys: int
    inner: int
    """Of the MLP. With experts, of those that one token goes through."""
    inner_tensors: int
    """How many tensors of that width the backward pass needs."""
    is_gated: bool
    """Like Llama's, with RMS norms and three projections for attention. Otherwise like GPT-2's."""

    @classmethod
    def of(cls, model: PreTrainedModel) -> "_Layers":
        config = model.config.get_text_config()

        def first(*names: str, default: int) -> int:
            values = (vars(config).get(config.attribute_map.get(name, name)) for name in names)
            return next((value for value in values if isinstance(value, int) and value), default)

        hidden, heads = config.hidden_size, first("num_attention_heads", default=1)
        head = first("head_dim", default=hidden // heads)
        inner = first("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
        is_gated = any("gate" in name for name, _ in model.named_parameters())
        # GPT-2's activation is written out as several operations, each of which keeps its input.
        is_spelled_out = any(type(part).__name__ == "NewGELUActivation" for part in model.modules())
        return cls(
            count=config.num_hidden_layers,
            hidden=hidden,
            queries=heads * head,
            keys=first("num_key_value_heads", default=heads) * head,
            inner=inner * first("num_experts_per_tok", default=1),
            inner_tensors=2 + 2 * is_gated + 3 * is_spelled_out,
            is_gated=is_gated,
        )

    def saved(self, element: int) -> int:
        """The bytes that one layer keeps of a token for the backward pass."""
        # Each of two norms keeps its input in float32, and an RMS norm its result too.
        norms = (4 if self.is_gated else 2) * self.hidden * _FLOAT32
        # Under autocast, each linear layer keeps a rounded copy of its input.
        inputs = (5 if self.is_gated and element != _FLOAT32 else 2) * self.hidden
        attention = 2 * self.queries + 2 * self.keys
        return norms + (inputs + attention + self.inner_tensors * self.inner) * element

    def passing(self, element: int) -> int:
        """The most bytes that a layer holds of a token when it keeps nothing."""
        return 3 * self.hidden * _FLOAT32 + 3 * self.inner * element


@dataclass(frozen=True)
class Footprint:
    """A run's models, and the `length` of its longest row in tokens. It assumes Adam."""

    student: Any
    pairings: Sequence[Pairing]
    args: GOLDConfig
    length: int
    teacher_writes: bool

    def by_purpose(
        self, batch_size: int, is_checkpointed: bool, tokens: int | None = None, accumulation: int = 1
    ) -> dict[str, float]:
        """Bytes in one process at the peak of a step, before any sharding.

        `tokens` are those of the largest batch. By default, all its rows are the longest. `accumulation` is
        the number of batches in a step, as long as the options do not have one.
        """
        tokens, trained = tokens or batch_size * self.length, self._trained
        accumulation = self.args.gradient_accumulation_steps or accumulation
        # A step's first batch finds no gradients yet.
        earlier = trained * (accumulation > 1)
        moments: list[Mapping[str, float]] = [
            self._at_the_loss(tokens, is_checkpointed) | {"gradients": earlier + self._head_gradient()},
            self._at_the_last_gradient(tokens, is_checkpointed, trained, earlier),
            *(
                {"teacher's activations": size, "gradients": earlier}
                for size in self._teachers_passes(tokens)
            ),
        ]
        # A step's completions are written together, whatever its batches are.
        rows = batch_size * accumulation
        if self.args.can_sample:
            moments.append(
                {"sampling": self._sampling(self.student, rows), "rounded weights": self._rounded_weights()}
            )
        if self.teacher_writes:
            moments += [{"teacher's sampling": self._sampling(model, rows)} for model in self._local_teachers]
        peak = max(moments, key=lambda sizes: sum(sizes.values()))
        return (
            self._weights() | {"optimizer": 2 * trained} | {name: size for name, size in peak.items() if size}
        )

    def answers_at_once(self, prompt: int, answer: int) -> int:
        """How many answers of those lengths a teacher can write together, in the memory of a step."""
        batch_size = self.args.per_device_train_batch_size
        sizes = self.by_purpose(batch_size, bool(self.args.gradient_checkpointing))
        free = sum(sizes.values()) - sum(self._weights().values()) - sizes["optimizer"]
        each = max(
            (self._sampling_one(model, prompt, prompt + answer) for model in self._local_teachers), default=1
        )
        return max(int(free // each), batch_size)

    def total(self, batch_size: int, is_checkpointed: bool, accumulation: int = 1) -> float:
        """Bytes in one process. Sharding splits at least the gradients and the optimizer."""
        sizes = self.by_purpose(batch_size, is_checkpointed, accumulation=accumulation)
        shards = self.args.world_size if asked_sharding(self.args) else 1
        return sum(
            size / shards if name in ("gradients", "optimizer") else size for name, size in sizes.items()
        )

    def least(self) -> tuple[float, float]:
        """The bytes that any batch needs: of the weights, and of the gradients with Adam's state."""
        return sum(self._weights().values()), 3 * self._trained

    @property
    def _trained(self) -> int:
        return sum(weight.nbytes for weight in self.student.parameters() if weight.requires_grad)

    @property
    def _element(self) -> int:
        """The bytes of a number in the student's products."""
        return (compute_dtype(self.args) or self.student.dtype).itemsize

    def _weights(self) -> dict[str, float]:
        args, held = self.args, set[Any]()
        sizes = {"student": _weight_bytes(self.student, args.model_init_kwargs, held)}
        for _, teacher, id in self.pairings:
            shared = held if id or args.teacher_model_kind else set()
            is_absent = teacher.model in (None, self.student)
            size = 0 if is_absent else _weight_bytes(teacher.model, args.teacher_model_init_kwargs, shared)
            sizes["teacher" if id is None else f"teacher {id!r}"] = size
        return sizes

    def _at_the_loss(self, tokens: int, is_checkpointed: bool) -> dict[str, float]:
        layers = _Layers.of(self.student)
        kept = layers.hidden * _FLOAT32 if is_checkpointed else layers.saved(self._element)
        # The last norm, the states that the heads read, and their gradient.
        ends = 6 * layers.hidden * _FLOAT32
        return {
            "activations": tokens * (layers.count * kept + ends),
            "rounded weights": self._rounded_weights() + self._teachers_heads(),
            "logits": self._logits(tokens),
        }

    def _at_the_last_gradient(
        self, tokens: int, is_checkpointed: bool, trained: int, earlier: int
    ) -> dict[str, float]:
        """The embeddings' gradient comes last. It is made whole before it is added to one that exists."""
        layers, embeddings = _Layers.of(self.student), self.student.get_input_embeddings().weight
        is_tied = embeddings is self.student.get_output_embeddings().weight
        extra = embeddings.nbytes * embeddings.requires_grad * (is_tied + bool(earlier))
        one_layer = tokens * (layers.saved(self._element) + layers.passing(self._element))
        return {
            "gradients": trained + extra,
            "activations": one_layer if is_checkpointed or not extra else 0,
            # On the CPU their memory is kept from step to step.
            "logits": self._logits(tokens) * (self.args.device.type == "cpu"),
        }

    @property
    def _local_teachers(self) -> list[Any]:
        return [teacher.model for _, teacher, _ in self.pairings if teacher.model is not None]

    def _teachers_passes(self, tokens: int) -> list[int]:
        return [tokens * _Layers.of(model).passing(self._element) for model in self._local_teachers]

    def _sampling(self, model: PreTrainedModel, rows: int) -> int:
        prompt = max(self.length - self.args.max_completion_length, 1)
        return rows * self._sampling_one(model, prompt, self.length)

    def _sampling_one(self, model: PreTrainedModel, prompt: int, length: int) -> int:
        layers, element = _Layers.of(model), self._element
        cache = 2 * layers.count * layers.keys * element
        # The prompts' keys are float32 at first.
        reading = prompt * (2 * layers.count * layers.keys * _FLOAT32 + layers.passing(element))
        writing = length * cache + Profile.of(model).head_width * _BYTES_TO_DRAW
        return max(reading, writing)

    def _rounded_weights(self) -> int:
        """Autocast keeps a half-precision copy of each trained matrix, and the loss one of the head."""
        if self._element == _FLOAT32:
            return 0
        head, embeddings = self.student.get_output_embeddings(), self.student.get_input_embeddings()
        rounded = {
            weight
            for weight in self.student.parameters()
            if weight.requires_grad and weight.dtype == torch.float32 and weight is not embeddings.weight
        }
        return self._element * sum(weight.numel() for weight in {*rounded, *head.parameters()})

    def _teachers_heads(self) -> int:
        """In half precision, the loss keeps a centred copy of each teacher's head too."""
        if self._element == _FLOAT32:
            return 0
        heads = (model.get_output_embeddings() for model in self._local_teachers)
        return self._element * sum(weight.numel() for head in heads for weight in head.parameters())

    def _head_gradient(self) -> int:
        head: nn.Module = self.student.get_output_embeddings()
        return _FLOAT32 * sum(weight.numel() for weight in head.parameters() if weight.requires_grad)

    def _logits(self, tokens: int) -> float:
        """One chunk of both models'. A top k is filled in to whole rows, and is first cut from them."""
        args, teacher = self.args, max(each.teacher.profile.head_width for each in self.pairings)
        ids = Profile.of(self.student).head_width + teacher
        chunk = min(tokens, chunk_size_for(args.device.type, self.student.dtype, ids))
        # The CPU's kernels read float32 copies.
        element = self._element + _FLOAT32 * (args.device.type == "cpu" and self._element != _FLOAT32)
        is_cut = args.teacher_top_k and self._local_teachers
        return chunk * (ids * element * (1 + _LOSS_SCRATCH) + (teacher * 2 * _FLOAT32 if is_cut else 0))


def largest_batch(lengths: Sequence[int], rows: int) -> int:
    """The most tokens among some random batches. Rows are packed, so they count without padding."""
    return int(np.random.default_rng(0).choice(lengths, (_SIMULATED_BATCHES, rows)).sum(axis=1).max())


def _weight_bytes(model: PreTrainedModel, options: Any, held: set[Any]) -> float:
    """Without the frozen weights of a base that is `held` already, and which this one then joins."""
    frozen = {
        weight: (model.config.name_or_path, name, weight.dtype) for name, weight in frozen_weights(model)
    }
    shared = {weight for weight, key in frozen.items() if key in held and "lora_" not in key[1]}
    held.update(frozen.values())
    quantisation = (options or {}).get("quantization_config") or {}
    settings = quantisation if isinstance(quantisation, dict) else quantisation.to_dict()
    packed = next((size for name, size in _QUANTISED_BYTES.items() if settings.get(name)), None)
    # Embeddings, the head and fused experts are not quantised.
    linear = {part.weight for part in model.modules() if isinstance(part, nn.Linear | Conv1D)}
    linear.discard(model.get_output_embeddings().weight)

    def size(weight: Any) -> float:
        # `gold check` builds a model empty, and so not yet quantised.
        if packed and weight.is_meta and weight in linear and not weight.requires_grad:
            return weight.numel() * packed
        return weight.nbytes * (2 if hasattr(weight, "rounding_error") else 1)

    return sum(size(weight) for weight in model.parameters() if weight not in shared)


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
    if args.per_device_train_batch_size is None:
        size = _largest_size_that_fits(footprint, wanted, _SHARE_TO_FILL * memory)
        accumulation = wanted // size
    else:
        size, accumulation = args.per_device_train_batch_size, 1

    share = _SHARE_TO_FILL if args.device.type == "cuda" else _SHARE_WITHOUT_CHECKPOINTING_ON_CPU
    is_checkpointed = footprint.total(size, False, accumulation) > share * memory
    adapter = getattr(footprint.student, "active_peft_config", None)
    if getattr(adapter, "peft_type", None) == "PREFIX_TUNING":
        # It works through the cache, which checkpointing turns off.
        choices.insist(gradient_checkpointing=False)
    needed = f"{footprint.total(size, is_checkpointed, accumulation) / 1e9:.1f} GB of {memory / 1e9:.0f}"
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


def _largest_size_that_fits(footprint: Footprint, rows: int, room: float) -> int:
    """Of a batch, in a step of `rows`. If none fits in `room`, the one that takes the least.

    That need not be the smallest, since accumulation holds the gradients during the next batch's passes.
    """
    # A divisor, so that accumulation gives exactly the step that was wanted.
    sizes = [size for size in range(rows, 0, -1) if rows % size == 0]
    totals = {size: footprint.total(size, True, rows // size) for size in sizes}
    # Of a sharded run, the estimate does not know the peak well enough to compare.
    least = 1 if asked_sharding(footprint.args) else min(sizes, key=totals.__getitem__)
    return next((size for size in sizes if totals[size] <= room), least)


def advise_on_memory(footprint: Footprint, choices: Choices, has_own_optimizer: bool) -> list[str]:
    """Says what to change if the run is too large for its device with any batch."""
    args = footprint.args
    options = [args.student_options, *(each.teacher_options for each in choices.teachers_args)]
    is_spread = asked_sharding(args) or any("device_map" in each for each in options)
    if is_spread or has_own_optimizer or not args.optim.startswith("adamw_torch"):
        return []
    (weights, training), memory = footprint.least(), device_memory(args)
    if weights + training <= memory:
        return []
    remedies = "Store or serve the teacher, quantise a model, or shard the run over several devices"
    if weights < memory and not hasattr(footprint.student, "peft_config"):
        remedies = "Train an adapter with use_peft, or shard the run over several devices"
    return [
        f"this run is likely to run out of memory: the models take {weights / 1e9:.1f} GB, and the gradients "
        f"and Adam's state {training / 1e9:.1f} GB, where there are {memory / 1e9:.1f}. {remedies}"
    ]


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
