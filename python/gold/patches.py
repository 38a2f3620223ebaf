"""Every private name of another library that gold uses, and every patch of one, each with its reason.

A patch holds only inside its `with` block, or on one model. The only private names elsewhere are those that
a subclass overrides: Trainer's in `GOLDTrainer`, and one of TrainingArguments' in `GOLDConfig`. Those of
`datasets` are in `gold.data.patches`, since reading rows must not import torch.
"""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils import _python_dispatch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, TrainingArguments

# torch

WRAPPED_NAMES = ("_checkpoint_wrapped_module", "_orig_mod")
"""Activation checkpointing and torch.compile put a module under these, and so into its weights' names."""
GROUPED_PRODUCT = "_grouped_mm"
"""The operation that mixtures of experts multiply with."""
TorchDispatchMode = _python_dispatch.TorchDispatchMode
"""torch documents this class, but exports it from no public module."""


def uncompiled(model: nn.Module) -> nn.Module:
    """Returns the module inside one that torch.compile has made, which has no public name."""
    return getattr(model, "_orig_mod", model)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the hooks that run before and after `module`. torch can add them, but not list them."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def write_count(tensor: Tensor) -> int:
    """Returns a number that grows with each write to `tensor`. Comparing values would wait for a GPU."""
    return tensor._version


def is_graph_retained() -> bool:
    """Whether the backward pass that is running has `retain_graph`, which a Function is not told."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def stop_allocating_to_pool(pool: Any) -> None:
    """Ends what a CUDA graph's failed capture has left open. Later versions of torch do so themselves."""
    with suppress(RuntimeError):
        torch.cuda.memory._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


@contextmanager
def torchs_own_linear() -> Iterator[None]:
    """ZeRO-3 replaces torch's function by one with a backward pass of its own, which no mode can change."""
    replacement, nn.functional.linear = nn.functional.linear, torch._C._nn.linear
    try:
        yield
    finally:
        nn.functional.linear = replacement


def linear_on(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """Returns a layer on those tensors. Assignment takes only a Parameter, which FSDP's may not be."""
    linear = nn.Linear(1, 1, device="meta")
    linear._parameters.update(weight=weight, bias=bias)  # type: ignore[call-overload]
    return linear


def own_state(module: nn.Module) -> dict[str, Tensor]:
    """Returns the tensors that `module` itself saves. `state_dict` would also gather all its children's."""
    return {
        name: tensor
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def own_children(module: nn.Module) -> dict[str, nn.Module]:
    """Returns the children by name. `named_children` leaves out the second name of a shared one."""
    return {name: child for name, child in module._modules.items() if child is not None}


def copy_module(
    module: nn.Module,
    kind: type[nn.Module],
    copy_tensor: Callable[[Tensor], Tensor],
    copy_child: Callable[[nn.Module], nn.Module],
) -> nn.Module:
    """Returns a frozen copy of the class `kind`, with no hooks. `deepcopy` cannot copy a sharded module."""
    twin = object.__new__(kind)
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if type(value) in (dict, list, set) else value
    nn.Module.__init__(twin)
    twin._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    for name, weight in module._parameters.items():
        twin._parameters[name] = None if weight is None else nn.Parameter(copy_tensor(weight), False)
    for name, buffer in module._buffers.items():
        twin._buffers[name] = None if buffer is None else copy_tensor(buffer)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else copy_child(child)
    return twin


def report_rates(scheduler: LRScheduler) -> None:
    """Has `get_last_lr` give the optimizer's rates. Otherwise only taking a step updates it."""
    scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]


def compiling_checkpointed_layers() -> AbstractContextManager[object]:
    """The `kernels` package sets a variable in each layer, which would keep checkpointed ones eager."""
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def has_onednn_linear() -> bool:
    return all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` by oneDNN, which torch ships but offers for float32 only to its own compiler."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def in_onednn_layout(weight: Tensor, rows: int) -> Tensor:
    """Returns a copy of `weight` with which `onednn_linear` is faster, for about that many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


# Another thread may still be in a replacement when it is undone, and would crash if torch freed it then.
_RECENT_KERNELS: deque[object] = deque(maxlen=4096)


@contextmanager
def replaced_cpu_kernels(kernels: Mapping[str, Callable[..., Tensor]]) -> Iterator[None]:
    """Replaces those operators' kernels. Each new one is called with the usual one as its first argument.

    Unlike a dispatch mode, this slows no other operation. torch has no public way to undo it.
    """
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in kernels.items():
                usual = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
                library.impl(name, partial(kernel, usual), "CPU", with_keyset=True)
                _RECENT_KERNELS.append(torch.library.get_kernel(f"aten::{name}", "CPU"))
        yield
    finally:
        library._destroy()


# transformers


def attention_of(config: PreTrainedConfig) -> str:
    """Returns the name of a model's attention, such as "sdpa". It can be set in public, but not read."""
    return str(config._attn_implementation)


@contextmanager
def using_attention(config: PreTrainedConfig, name: str) -> Iterator[None]:
    """The public setter checks the whole model each time, which is too slow to do for every token."""
    usual = config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = usual


def promises_static_decoding(model: PreTrainedModel) -> bool:
    """Whether the model's class says that it takes any attention function and a cache of fixed size."""
    is_stateful = getattr(model, "_is_stateful", False)
    return model._supports_attention_backend and model._can_compile_fullgraph and not is_stateful


def unsaved_weights(model: PreTrainedModel) -> Sequence[str]:
    """Returns the names that `save_pretrained` leaves out on purpose."""
    return model._keys_to_ignore_on_save or ()


def float32_modules(model: PreTrainedModel, dtype: torch.dtype | None = None) -> list[str]:
    """Returns parts of the names of weights that must stay in float32 in a model of that `dtype`."""
    names = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        names += getattr(model, "_keep_in_fp32_modules", None) or ()
    return names


def block_classes(model: PreTrainedModel) -> Sequence[str]:
    """Returns the class names of the model's layers, which are the units to shard."""
    return getattr(model, "_no_split_modules", None) or ()


def mark_as_edited(config: GenerationConfig) -> None:
    """Otherwise transformers would make `config` anew from the model's configuration."""
    config._from_model_config = False


def use_one_gpu(args: TrainingArguments) -> None:
    """Keeps Trainer from wrapping the model in DataParallel, for which it has no option."""
    args._n_gpu = 1


@contextmanager
def outside_zero() -> Iterator[None]:
    """Keeps transformers from partitioning the models that are built meanwhile, as it does under ZeRO-3."""
    from transformers.integrations import deepspeed

    config = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config


@contextmanager
def without_reserving_memory() -> Iterator[None]:
    """Keeps `from_pretrained` from setting aside a GPU's memory for weights that are already there."""
    from transformers import modeling_utils

    usual = modeling_utils.caching_allocator_warmup
    vars(modeling_utils)["caching_allocator_warmup"] = lambda *_: None
    try:
        yield
    finally:
        vars(modeling_utils)["caching_allocator_warmup"] = usual


@contextmanager
def pushing_without(patterns: Callable[[], Iterable[str]]) -> Iterator[None]:
    """Keeps the files that match `patterns()` out of Trainer's uploads. It has no option for that."""
    import transformers.trainer

    usual = vars(transformers.trainer)["hf_api"]

    def api() -> Any:
        client = copy.copy(usual())
        client.upload_folder = upload_folder
        return client

    def upload_folder(ignore_patterns: Iterable[str] = (), **options: Any) -> Any:
        return usual().upload_folder(ignore_patterns=[*ignore_patterns, *patterns()], **options)

    vars(transformers.trainer)["hf_api"] = api
    try:
        yield
    finally:
        vars(transformers.trainer)["hf_api"] = usual


def is_trainers_schedule(trainer: Any) -> bool:
    """Trainer makes its own schedule anew for each `train`, and keeps one that it was given."""
    return trainer._created_lr_scheduler


def keep_schedule(trainer: Any) -> None:
    """After a `train`, Trainer would take one that has been assigned since for its own."""
    trainer._created_lr_scheduler = False


# accelerate, peft and vLLM


def forward_name(layer: nn.Module) -> str:
    """Returns the attribute that computes `layer`. accelerate's hook moves `forward` to another."""
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"


@contextmanager
def replaced_forward(layer: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Has `forward` compute `layer` meanwhile, inside any hooks."""
    name, attributes = forward_name(layer), vars(layer)
    own = attributes.get(name)
    attributes[name] = forward
    try:
        yield
    finally:
        if own is None:
            del attributes[name]
        else:
            attributes[name] = own


def mark_as_unprepared(model: PreTrainedModel) -> None:
    """Has accelerate wrap `model` in DDP, which it leaves out for one that it has prepared to evaluate."""
    model._is_accelerate_prepared = False


@contextmanager
def switched_off(adapters: Sequence[nn.Module]) -> Iterator[None]:
    """peft's public switch for its layers also changes `requires_grad`, which FSDP would take for good."""
    try:
        for adapter in adapters:
            vars(adapter)["_disable_adapters"] = True
        yield
    finally:
        for adapter in adapters:
            vars(adapter)["_disable_adapters"] = False


def cancel_vllm_clean_up(llm: Any) -> None:
    """vLLM's own clean-up would destroy the process group, under the script or under a later trainer."""
    finalizer = getattr(llm.llm_engine.engine_core, "_finalizer", None)
    if finalizer is not None:
        finalizer.detach()


# bitsandbytes


def keep_unpacked(model: nn.Module) -> None:
    """Stops bitsandbytes from repacking 4-bit weights in eval mode, as it does on CPUs with AVX-512 bf16.

    A repacked layer passes no gradient back, and must be a multiple of 64 wide.
    """
    for layer in model.modules():
        if vars(layer).get("support_avx512bf16_for_cpu"):
            vars(layer)["support_avx512bf16_for_cpu"] = False
            # This unpacks a layer that has run already.
            layer.state_dict()
