"""The learning rate, from the student's own weights, and the clipping that goes with it.

Adam moves every weight by about the rate at each step. So the rate has to follow the size of the weights,
and to fall with the width, since a wider layer adds up more of those moves.
"""

import json
import math
import os
import statistics
import warnings
from collections.abc import Iterable
from pickle import UnpicklingError
from typing import Any, NamedTuple

from safetensors import SafetensorError
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from gold.models.collectives import on_main_process
from gold.models.derived import Derived
from gold.models.loading import is_name
from gold.models.origin import weights_in
from gold.options.fields import TRL_DEFAULTS
from gold.tokens.adapters import find_file, without_adapter
from gold.training.defaults import healing
from gold.training.defaults.choices import Choices

# rate = _STEP × the weights' size ÷ the width. docs/defaults.md has the measurements behind these three.
_STEP = 2.0
_ADAPTER_FACTOR = 10.0
_OWN_TEACHER_FACTOR = 0.25
# The longest gradient, for each unit of the loss's weights.
_CLIP = 0.25
_USUAL_LORA_ALPHA = 32
_USUAL_WEIGHT_SIZE = 0.02
_HIGHEST_RATE = 1e-2
_ROWS_OF_A_MATRIX = 64


class Student(NamedTuple):
    """What the rate depends on."""

    source: Any
    """The name or the object that the user gave."""
    model: Any
    options: dict[str, Any]
    """Those of `from_pretrained`."""
    adapter: Any
    """The configuration of the adapter that is trained, if any."""
    is_own_teacher: bool
    healed: Derived | None = None
    """How it was derived from its teacher, if it was."""


def choose_rate(choices: Choices, student: Student, optimizer: Any) -> None:
    if optimizer is not None:
        # A schedule that warms up has already set the rate to 0.
        rates = [float(group.get("initial_lr", group["lr"]) or 0) for group in optimizer.param_groups]
        choices.insist(learning_rate=rates[0])
        if choices.args.learning_rate not in rates:
            warnings.warn(
                f"learning_rate does nothing, since the optimizer has its own, {rates[0]:g}", stacklevel=2
            )
    rate, reason = suited_rate(student) if choices.is_open("learning_rate") else (None, "")
    choices.choose("rate", reason, learning_rate=rate)
    _choose_clipping(choices, is_rate_chosen=rate is not None)


def _choose_clipping(choices: Choices, is_rate_chosen: bool) -> None:
    """Clips a plain run's gradients well below their first lengths.

    Adam divides a step by the gradients that it remembers, and a short run never forgets its first. They are
    far longer than those of the last, rare mistakes, which would otherwise hardly move the student.
    """
    args = choices.args
    clip = _CLIP * (args.uld_distillation_weight + args.uld_crossentropy_weight)
    if is_rate_chosen and not args.can_sample and clip < TRL_DEFAULTS["max_grad_norm"]:
        choices.choose("rate", "clipping keeps rare mistakes from being drowned out", max_grad_norm=clip)
    choices.fill(max_grad_norm=TRL_DEFAULTS["max_grad_norm"])


def suited_rate(student: Student) -> tuple[float, str]:
    """The rate for `student`, and the reason in words. All processes call this together."""
    size = on_main_process(lambda: _weight_size(student))
    width = student.model.config.get_text_config().hidden_size
    rate = _STEP * size / width
    reason = f"the student's weights are about {size:.2g} in size and its layers {width:,} wide"
    if student.adapter is not None:
        factor = _ADAPTER_FACTOR * math.sqrt(_USUAL_LORA_ALPHA / _lora_alpha(student.adapter))
        rate *= factor
        reason += f", and an adapter needs {factor:.2g} times a full run's rate"
    if student.is_own_teacher:
        rate *= _OWN_TEACHER_FACTOR
        reason += ", and as its own teacher it starts near its target"
    elif student.healed:
        rate *= healing.rate_factor(student.healed)
        reason += ", and it was derived from its teacher, so it starts near its target"
    if rate > _HIGHEST_RATE:
        return _HIGHEST_RATE, f"{reason}, which calls for the highest rate that gold chooses"
    return float(f"{rate:.2g}"), reason


def _lora_alpha(adapter: Any) -> float:
    """The alpha with which plain LoRA would scale its update as `adapter` does."""
    alpha = getattr(adapter, "lora_alpha", None) or _USUAL_LORA_ALPHA
    return alpha * math.sqrt(adapter.r) if getattr(adapter, "use_rslora", False) else alpha


def _weight_size(student: Student) -> float:
    """The median, over the weight matrices, of their root mean square.

    A named student is read from its files. Those are the same for `gold check`, which loads no weights, and
    for a run that has quantised or sharded them.
    """
    sizes = (
        _sizes_in_files(os.path.expanduser(student.source), student.options)
        if is_name(student.source)
        else []
    )
    sizes = sizes or _sizes(
        weight[:_ROWS_OF_A_MATRIX]
        for name, weight in student.model.named_parameters()
        if weight.ndim == 2 and "lora_" not in name and not hasattr(weight, "quant_state")
    )
    return statistics.median(sizes) if sizes else _USUAL_WEIGHT_SIZE


def _sizes_in_files(name: str, options: dict[str, Any]) -> list[float]:
    """Of a model that is saved in shards, only the middle one is read."""
    name, options = without_adapter(name, options)
    for whole in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        index = find_file(name, f"{whole}.index.json", options)
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else [whole]
        path = find_file(name, shards[len(shards) // 2], options)
        if path is not None:
            try:
                weights = (weight for key, weight in weights_in(path) if key.endswith("weight"))
                return _sizes(weight[:_ROWS_OF_A_MATRIX] for weight in weights if weight.ndim == 2)
            except (SafetensorError, RuntimeError, UnpicklingError) as error:
                raise ValueError(f"the student's weights in {path} cannot be read: {error}") from error
    return []


def _sizes(matrices: Iterable[Tensor]) -> list[float]:
    """Leaves out those that are empty, or packed into bytes."""
    plain = (each for each in matrices if each.is_floating_point() and each.itemsize > 1 and not each.is_meta)
    sizes = (each.detach().float().square().mean().sqrt().item() for each in plain)
    return [size for size in sizes if 0 < size < math.inf]
