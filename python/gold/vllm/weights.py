"""The student as the checkpoint that vLLM expects: whole, dequantised, merged and streamed from memory."""

import copy
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from gold.models.loading import base_of, is_adapter_layer
from gold.models.sharding import gather_param
from gold.patches import WRAPPED_NAMES, copy_module, float32_modules, own_children, own_state

# A student's tensors as a plain model would hold them: whole, dequantised and with adapters merged.


def plain_tensors(module: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The state dict, one layer at a time. All processes must read it to the end, since it gathers shards.

    `module` is never written to. The tensors may be its own, so copy them before changing them.
    """
    if is_adapter_layer(module):
        module = _merged(_private_copy(module))
    elif _is_quantised(module):
        module = _dequantised(module)
    for name, tensor in own_state(module).items():
        yield prefix + name, gather_param(tensor)
    for name, child in own_children(module).items():
        yield from plain_tensors(child, prefix if name in WRAPPED_NAMES else f"{prefix}{name}.")


def _is_quantised(module: nn.Module) -> bool:
    bnb = sys.modules.get("bitsandbytes")
    return bnb is not None and isinstance(module, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)


def _private_copy(module: Any) -> Any:
    """A copy with whole tensors of its own and no hooks."""
    if _is_quantised(module):
        return _dequantised(module)
    kind = type(module)
    if kind.__module__ == "peft.tuners.lora.bnb":
        # These would quantise the merged weight again, and round most of the adapter away.
        from peft.tuners.lora import Linear

        kind = Linear
    return copy_module(module, kind, lambda tensor: gather_param(tensor).clone(), _private_copy)


@torch.no_grad()
def _merged(adapter: Any) -> nn.Module:
    if hasattr(adapter, "unload_and_optionally_merge_module"):
        return adapter.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    if not adapter.merged:
        adapter.merge()
    return adapter.get_base_layer()


def _dequantised(layer: Any) -> nn.Linear:
    import bitsandbytes as bnb

    weight = gather_param(layer.weight)
    if isinstance(layer, bnb.nn.Linear4bit):
        # Sharding replaces the parameter, and leaves the scales only on the layer.
        state = getattr(layer.weight, "quant_state", None) or layer.quant_state
        weight = bnb.functional.dequantize_4bit(weight, state)
    else:
        # The first forward pass moves the scales from the parameter to the layer.
        scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        weight = bnb.functional.int8_vectorwise_dequant(weight, scales.to(weight.device))
    linear = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    linear.weight = _frozen(weight.float())
    if layer.bias is not None:
        linear.bias = _frozen(gather_param(layer.bias).clone())
    return linear


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


# The student as the checkpoint that vLLM expects, streamed from memory.


Weights = Iterator[tuple[str, Tensor]]

_BUCKET_BYTES = 2**29


class WeightExporter:
    """Describes the plain model that computes what `student` does."""

    def __init__(self, student: PreTrainedModel) -> None:
        _check_exportable(student)
        model = _without_wrappers(student)
        # FSDP swaps in a subclass, and both transformers and vLLM go by the class's name.
        kind = next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))
        self.config = copy.deepcopy(model.config)
        self.config.architectures = [kind.__name__]
        vars(self.config).pop("quantization_config", None)
        embedding, head = (
            {id(weight) for weight in module.parameters()}
            for module in (model.get_input_embeddings(), model.get_output_embeddings())
        )
        self.is_tied = embedding == head
        """An adapter on only one of the embeddings and the head unties them."""
        self.config.tie_word_embeddings = self.config.get_text_config().tie_word_embeddings = self.is_tied
        with torch.device("meta"):
            self._skeleton = kind(copy.deepcopy(self.config))
        self._shapes = {name: tensor.shape for name, tensor in self._skeleton.state_dict().items()}
        self.embedding_width = self._skeleton.get_input_embeddings().weight.shape[1]
        head = self._skeleton.get_output_embeddings()
        self._head = next(f"{name}.weight" for name, part in self._skeleton.named_modules() if part is head)

    @contextmanager
    def weights(self, student: PreTrainedModel, dtype: torch.dtype, with_head: bool) -> Iterator[Weights]:
        """Copies of the weights. All processes enter together, whether or not they read them."""
        tensors = self._checked(plain_tensors(_without_wrappers(student)))
        try:
            yield self._converted((pair for pair in tensors if with_head or pair[0] != self._head), dtype)
        except Exception:
            _finish_gathers(tensors)
            raise
        _finish_gathers(tensors)

    def _checked(self, tensors: Weights) -> Weights:
        """vLLM only warns of a weight that never comes, and would sample with the old one."""
        missing = dict(self._shapes)
        for name, tensor in tensors:
            if missing.pop(name, None) != tensor.shape:
                raise ValueError(
                    f"vLLM cannot run this student: its config describes no {name} of shape {[*tensor.shape]}"
                )
            yield name, tensor
        if missing:
            raise ValueError(f"vLLM cannot run this student: it lacks {next(iter(missing))}")

    def _converted(self, tensors: Weights, dtype: torch.dtype) -> Weights:
        precise = float32_modules(self._skeleton)

        def copied(name: str, tensor: Tensor) -> Tensor:
            keeps_dtype = not tensor.is_floating_point() or any(part in name for part in precise)
            return tensor.to(tensor.dtype if keeps_dtype else dtype, copy=True)

        # transformers renames, splits and fuses tensors as it loads them, but only within a layer.
        for _, layer in groupby(tensors, key=lambda pair: re.split(r"(?<=\d)\.", pair[0])[0]):
            state = {name: copied(name, tensor) for name, tensor in layer}
            for name, tensor in revert_weight_conversion(self._skeleton, state).items():
                yield name, tensor.contiguous()


def in_buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Few enough tensors at a time to fit beside a sharded student."""
    bucket, size = {}, 0
    for name, tensor in weights:
        bucket[name] = tensor
        size += tensor.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket


def _finish_gathers(tensors: Weights) -> None:
    """The other processes wait for this one in each gather, even after it has failed."""
    for _ in tensors:
        pass


def _without_wrappers(student: PreTrainedModel) -> Any:
    return base_of(extract_model_from_parallel(student, keep_torch_compile=False))


def _check_exportable(student: PreTrainedModel) -> None:
    adapter = getattr(student, "active_peft_config", None)
    if adapter is not None and (
        adapter.is_prompt_learning
        or adapter.is_adaption_prompt
        or getattr(adapter, "alora_invocation_tokens", None)
    ):
        raise ValueError("use_vllm needs an adapter that merges into the weights, such as plain LoRA or DoRA")
    if getattr(adapter, "lora_bias", False):
        layers = filter(is_adapter_layer, student.modules())
        if any(getattr(layer.get_base_layer(), "bias", True) is None for layer in layers):
            raise ValueError("use_vllm cannot merge lora_bias into layers that have no bias. Leave it out")
    quantiser = getattr(_without_wrappers(student), "hf_quantizer", None)
    if quantiser:
        is_lora = adapter is None or adapter.peft_type == "LORA"
        if quantiser.quantization_config.quant_method != "bitsandbytes" or not is_lora:
            raise ValueError("use_vllm supports a quantised student only with bitsandbytes and LoRA or DoRA")
