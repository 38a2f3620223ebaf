"""What FSDP and DeepSpeed need from gold: which set-ups run, and sharded weights, heads and teachers."""

import copy
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import patch_environment
from torch import Tensor, nn
from transformers import PreTrainedModel

from gold.models.collectives import on_all_processes
from gold.options.models import ModelOptions
from gold.options.refusals import REFUSED
from gold.patches import block_classes, linear_on, outside_zero

# Which of accelerate's distributed set-ups gold trains under.


def asked_sharding(args: ModelOptions) -> list[str]:
    asked = {
        "FSDP": args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true",
        "DEEPSPEED": args.deepspeed_plugin is not None,
    }
    return [name for name, is_asked in asked.items() if is_asked]


def check_setup(accelerator: Accelerator, args: ModelOptions) -> None:
    kind, state = accelerator.distributed_type.value, accelerator.state
    for name in asked_sharding(args):
        if name != kind:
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


# Tells whether weights are split over the processes, and reaches them when they are.


def is_partitioned(weight: Tensor) -> bool:
    """By DeepSpeed's ZeRO-3."""
    return hasattr(weight, "ds_id")


def is_sharded(model: nn.Module) -> bool:
    """Whether every process must join each of the model's forward passes."""
    is_under_fsdp = any(hasattr(module, "unshard") for module in model.modules())
    return is_under_fsdp or any(map(is_partitioned, model.parameters()))


def is_deepspeed_engine(model: nn.Module) -> bool:
    return type(model).__module__.startswith("deepspeed.")


def local_parts(model: nn.Module) -> Iterator[Tensor]:
    """This process's share of each trainable weight."""
    for weight in model.parameters():
        if weight.requires_grad:
            part: Any = getattr(weight, "ds_tensor", weight).detach()
            yield part.to_local() if hasattr(part, "to_local") else part


def gathered(weights: Iterable[Tensor]) -> AbstractContextManager[object]:
    """Makes those of `weights` that ZeRO-3 has partitioned whole, to be read."""
    partitioned = list(filter(is_partitioned, weights))
    if not partitioned:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(partitioned)


def gather_param(tensor: Any) -> Tensor:
    """All processes call it together. The result may be the tensor's own data."""
    if is_partitioned(tensor):
        with gathered([tensor]):
            return tensor.data.clone()
    if hasattr(tensor, "full_tensor"):
        # Offloaded shards lie on the CPU, where NCCL cannot gather them.
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return tensor.data


# Gathers a sharded model for saving, with one weight in memory at a time.


def state_on_disk(model: nn.Module, folder: Path, writes: bool) -> dict[str, Tensor]:
    """The whole state dict, mapped from nameless files in `folder`. It is empty unless this process `writes`.

    All processes call this together. The files go when the tensors do.
    """
    state, mapped = model.state_dict(keep_vars=True), {}
    # Tied weights are one object, and stay one.
    for weight in {id(weight): weight for weight in state.values()}.values():
        gathered = gather_param(weight)
        mapped[id(weight)] = on_all_processes(partial(_in_file, gathered, folder) if writes else lambda: None)
    return {name: tensor for name, weight in state.items() if (tensor := mapped[id(weight)]) is not None}


def _in_file(tensor: Tensor, folder: Path) -> Tensor:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".gathered-") as file:
            file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
    except OSError as error:
        raise OSError(f"cannot gather the student's weights in {folder}: {error}") from error


# Computes the loss inside a sharded output layer, the only time at which its weights are whole.
#
# FSDP and ZeRO-3 prepare a module's backward pass from hooks on its output. So the loss's gradient is
# relayed: from the loss to the model's empty logits, through those hooks, and then into the real graph.


class HasLoss(Protocol):
    loss: Tensor


WithLoss = TypeVar("WithLoss", bound=HasLoss)


class _WithoutHooks(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.layer.forward(hidden_states)


def without_hooks(layer: nn.Module) -> nn.Module:
    """`layer` on the weights that it has now, without the hooks that gather and release them."""
    if type(layer).forward is not nn.Linear.forward:
        return _WithoutHooks(layer)
    return linear_on(layer.weight, layer.bias)  # type: ignore[arg-type]


class _Relay(torch.autograd.Function):
    """Returns `result`, as if computed from `source`. `swap` maps its gradient to that of `source`."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, result: Tensor, swap: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.swap = swap
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.swap(gradient), None, None


def score_inside(
    layer: nn.Module, run_model: Callable[[], Tensor], score: Callable[[Tensor, nn.Module], WithLoss]
) -> WithLoss:
    """Calls `score(hidden_states, layer)` while `run_model`, which returns logits, is at that layer."""
    results: list[WithLoss] = []
    upstream: list[Tensor] = []

    @torch.compiler.disable
    def compute(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        results.append(score(inputs[0], without_hooks(layer)))
        return inputs[0][:, :0], *inputs[1:]

    @torch.compiler.disable
    def attach(layer: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        return _Relay.apply(results[0].loss, logits.detach(), lambda _: upstream.pop())

    with layer.register_forward_pre_hook(compute), layer.register_forward_hook(attach, prepend=True):
        logits = run_model()
    no_gradient = torch.zeros_like(logits)

    def hand_over(gradient: Tensor) -> Tensor:
        upstream.append(gradient)
        return no_gradient

    result = copy.copy(results[0])
    result.loss = _Relay.apply(logits, result.loss.detach(), hand_over)
    return result


# Puts the teacher on the training devices: whole on each, or split between them.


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


def place_teacher(teacher: PreTrainedModel, args: ModelOptions) -> None:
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


def _start_zero(teacher: PreTrainedModel) -> None:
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


def _fully_shard(teacher: PreTrainedModel, device: torch.device) -> None:
    """The head stays whole, since the loss reads it chunk by chunk."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    blocks = block_classes(teacher.requires_grad_(False))
    for module in reversed([part for part in teacher.modules() if type(part).__name__ in blocks]):
        fully_shard(module, mesh=mesh)
    head = teacher.get_output_embeddings().to(device)
    fully_shard(teacher, mesh=mesh, reshard_after_forward=True, ignored_params=set(head.parameters()))
    register_fsdp_forward_method(teacher, "generate")
