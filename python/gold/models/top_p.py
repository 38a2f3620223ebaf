"""Draws tokens with a temperature, top-k and top-p, without sorting the vocabulary."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

_DRAWING = {"do_sample": False, "temperature": None, "top_k": None, "top_p": None}
_UNRELATED = {"max_new_tokens", "eos_token_id", "pad_token_id", "suppress_tokens", "use_cache"}


def draw(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """[rows, 1] ids. A draw from outside the nucleus rules out all ids no likelier, and is repeated."""
    if 0 < top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    masses = ((logits - logits.amax(dim=1, keepdim=True)).float() / temperature).exp()
    limits = top_p * masses.sum(dim=1, keepdim=True)
    if not limits.isfinite().all():
        raise FloatingPointError("its logits are not finite")
    ids = torch.empty_like(limits, dtype=torch.long)
    rows = torch.arange(len(masses), device=masses.device)
    while len(rows):
        # Single precision would lose the small masses in the running total. Apple's GPUs have no other.
        totals = masses.cumsum(dim=1, dtype=None if masses.is_mps else torch.float64)
        drawn = torch.searchsorted(totals, (1 - torch.rand_like(totals[:, -1:])) * totals[:, -1:])
        ids[rows] = drawn
        if top_p == 1:
            break
        likelier = masses.where(masses > masses.gather(1, drawn), 0)
        (again,) = (likelier.sum(dim=1) >= limits[:, 0]).nonzero(as_tuple=True)
        rows, masses, limits = rows[again], likelier[again], limits[again]
    return ids


class TopPSampler(LogitsProcessor):
    """Leaves greedy search only the token that was drawn."""

    def __init__(self, config: GenerationConfig) -> None:
        self._settings = config.temperature, config.top_k, config.top_p

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter_(1, draw(scores, *self._settings), 0.0)


def is_plain(config: GenerationConfig) -> bool:
    """Whether each token is chosen from its own logits alone."""
    return config.to_diff_dict().keys() <= {*_DRAWING, *_UNRELATED, "transformers_version"}


def generate_arguments(config: GenerationConfig) -> dict[str, Any]:
    """What makes `generate` sample as `config` says, with `draw` unless it asks for more."""
    if not (is_plain(config) and config.do_sample) or any(getattr(config, name) is None for name in _DRAWING):
        return {"generation_config": config}
    greedy = copy.deepcopy(config)
    vars(greedy).update(_DRAWING)
    return {"generation_config": greedy, "logits_processor": LogitsProcessorList([TopPSampler(config)])}
