"""Trains the rows of a derived student's new tokens: at a higher rate, and also beside an adapter."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState

from gold.config import GOLDConfig

# A row's gradient is far above this size in a step that has its token, and far below it in any other.
_GRADIENT_OF_A_USED_ROW = 1e-5


class FasterNewRows(TrainerCallback):
    """Lengthens the optimizer's step in those rows, since an optimizer has one rate for a whole matrix.

    Adam makes a full step of the faintest gradient. So a row gets the higher rate only in steps that have
    its token, or the thousands that never come up would drift.
    """

    def __init__(self, new_ids: Sequence[int]) -> None:
        self._new_ids = new_ids
        self._pending: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
        """For each matrix: itself, the indices of its new rows, their values, and their extra step."""

    @torch.no_grad()
    def on_pre_optimizer_step(
        self, args: GOLDConfig, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if args.new_token_rate_factor in (None, 1):
            return
        for weight, rows in _new_rows(parts["model"], self._new_ids):
            if weight.grad is not None:
                size = weight.grad[rows].square().mean(dim=1, keepdim=True).sqrt()
                # A step that float16 skips has gradients that are not finite.
                use = (size / (size + _GRADIENT_OF_A_USED_ROW)).nan_to_num()
                self._pending.append((weight, rows, weight[rows], (args.new_token_rate_factor - 1) * use))

    @torch.no_grad()
    def on_optimizer_step(self, *_: object, **__: object) -> None:
        for weight, rows, before, more in self._pending:
            weight.index_add_(0, rows, more * (weight[rows] - before))
        self._pending = []


def _new_rows(model: PreTrainedModel, new_ids: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each matrix that has rows for the tokens `new_ids`, with the indices of those rows."""
    ends = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    for weight, name in {weight: name for end in ends for name, weight in end.named_parameters()}.items():
        if "trainable_tokens_delta" in name:
            yield weight, torch.arange(len(weight), device=weight.device)
        elif weight.ndim == 2 and name.endswith("weight") and "lora_" not in name:
            yield weight, torch.tensor(new_ids, device=weight.device)


def with_trainable_tokens(peft_config: Any, student: PreTrainedModel, new_ids: list[int]) -> Any:
    """Returns a LoRA config that also trains the new tokens' rows, at each end that it has no plan for."""
    if (
        getattr(peft_config, "peft_type", None) != "LORA"
        or not new_ids
        or peft_config.trainable_token_indices
    ):
        return peft_config
    embeddings, head = student.get_input_embeddings(), student.get_output_embeddings()
    names = [name for name, module in student.named_modules() if module in (embeddings, head)]
    targets = peft_config.target_modules
    named = [
        *(peft_config.modules_to_save or ()),
        *([targets] if isinstance(targets, str) else targets or ()),
    ]
    untrained = [name for name in names if not any(map(name.endswith, named))]
    is_tied = embeddings.weight is head.weight
    peft_config = copy.copy(peft_config)
    if untrained == names:
        peft_config.trainable_token_indices = new_ids if is_tied else dict.fromkeys(names, new_ids)
    elif untrained and not is_tied:
        peft_config.trainable_token_indices = dict.fromkeys(untrained, new_ids)
    elif untrained and not getattr(peft_config, "ensure_weight_tying", False):
        # peft trains single rows of tied weights only at both ends, so this end is trained whole.
        peft_config.modules_to_save = [*(peft_config.modules_to_save or ()), *untrained]
    return peft_config
