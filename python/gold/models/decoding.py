"""Calls `generate` in stretches, so that no work goes to finished rows or to a prompt's copies."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, StoppingCriteria, StoppingCriteriaList
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from gold.models.top_p import generate_arguments

# Starting again has its cost, so it waits until this share of the rows has finished.
_FINISHED_SHARE = 0.2
_FEWEST_SHARED_TOKENS = 64


class _EnoughFinished(StoppingCriteria):
    def __init__(self, stop_ids: Tensor) -> None:
        self._stop_ids = stop_ids

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        # A finished row is padded with a stop token.
        is_finished = (input_ids[:, -1:] == self._stop_ids.to(input_ids.device)).any(dim=1)
        return (is_finished.sum() >= _FINISHED_SHARE * len(input_ids)).expand(len(input_ids))


def can_resume(model: Any) -> bool:
    """Whether all that the model keeps of a row between tokens is plain keys and values."""
    adapter = getattr(model, "active_peft_config", None)
    if any(getattr(adapter, name, None) for name in ("is_prompt_learning", "alora_invocation_tokens")):
        return False
    # The first holds each row's offset, and the second changes every position when one row grows long.
    if any(
        hasattr(part, "rope_deltas") or getattr(part, "rope_type", None) in ("dynamic", "longrope")
        for part in model.modules()
    ):
        return False
    layers = DynamicCache(config=model.config.get_text_config()).layers
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    return is_plain and not getattr(model, "_is_stateful", False)


def decode(model: Any, prompts: Tensor, mask: Tensor, config: GenerationConfig) -> Tensor:
    """What follows each left-padded prompt, with a stop token as padding."""
    stop_ids = prompts.new_tensor([] if config.eos_token_id is None else config.eos_token_id).reshape(-1)
    # So that a row's last token tells whether it has finished.
    stretch = copy.deepcopy(config)
    stretch.pad_token_id = int(stop_ids[0]) if len(stop_ids) else config.pad_token_id
    sampled = prompts.new_full((len(prompts), config.max_new_tokens), stretch.pad_token_id or 0)
    rows, length = torch.arange(len(prompts), device=prompts.device), 0
    ids, caches = prompts, _shared_prefill(model, prompts, mask)
    while len(rows) and length < config.max_new_tokens:
        stretch.max_new_tokens = config.max_new_tokens - length
        output = model.generate(
            input_ids=ids,
            attention_mask=mask,
            stopping_criteria=StoppingCriteriaList([_EnoughFinished(stop_ids)]),
            **caches,
            **_with_cache(generate_arguments(stretch)),
        )
        new = output.sequences[:, ids.shape[1] :].to(prompts.device)
        sampled[rows, length : length + new.shape[1]] = new
        (kept,) = torch.isin(new[:, -1], stop_ids, invert=True).nonzero(as_tuple=True)
        rows, length = rows[kept], length + new.shape[1]
        ids, mask = torch.cat([ids, new], dim=1)[kept], torch.cat([mask, torch.ones_like(new)], dim=1)[kept]
        caches = _select(output, kept)
    return sampled[:, :length]


def _shared_prefill(model: Any, prompts: Tensor, mask: Tensor) -> dict[str, Any]:
    """The cache of all but the prompts' last tokens, if that saves enough by reading each prompt once."""
    distinct, copies = torch.cat([prompts, mask], dim=1).unique(dim=0, return_inverse=True)
    if (len(prompts) - len(distinct)) * prompts.shape[1] < _FEWEST_SHARED_TOKENS or mask.sum(dim=1).min() < 2:
        return {}
    ids, is_real = (part[:, :-1] for part in distinct.chunk(2, dim=1))
    arguments = {"generation_config": GenerationConfig(max_new_tokens=1, pad_token_id=0, use_cache=True)}
    return _select(model.generate(input_ids=ids, attention_mask=is_real, **_with_cache(arguments)), copies)


def _with_cache(arguments: dict[str, Any]) -> dict[str, Any]:
    config = copy.copy(arguments["generation_config"])
    config.return_dict_in_generate = True
    return {**arguments, "generation_config": config}


def _select(output: Any, rows: Tensor) -> dict[str, Any]:
    """The cache of those rows, under whichever name this version of transformers gives it."""
    caches = {name: value for name, value in output.items() if type(value) is DynamicCache}
    for cache in caches.values():
        cache.reorder_cache(rows)
    return caches
