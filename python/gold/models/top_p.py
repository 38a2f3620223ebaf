"""Draws tokens with a temperature, top-k and top-p. Equally likely ids are kept or cut together."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

NOT_FINITE = "its logits are not finite"
_DRAWING = {"do_sample": False, "temperature": None, "top_k": None, "top_p": None}
_UNRELATED = {"max_new_tokens", "eos_token_id", "pad_token_id", "suppress_tokens", "use_cache"}


def draw(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """[rows, 1] ids. A draw from outside the nucleus rules out all ids no likelier, and is repeated."""
    masses = _masses(logits, temperature, top_k)
    limits = top_p * masses.sum(dim=1, keepdim=True)
    if not limits.isfinite().all():
        raise FloatingPointError(NOT_FINITE)
    ids = torch.empty_like(limits, dtype=torch.long)
    rows = torch.arange(len(masses), device=masses.device)
    while len(rows):
        totals = _running_totals(masses)
        drawn = torch.searchsorted(totals, (1 - torch.rand_like(totals[:, -1:])) * totals[:, -1:])
        ids[rows] = drawn
        if top_p == 1:
            break
        likelier = masses.where(masses > masses.gather(1, drawn), 0)
        (again,) = (likelier.sum(dim=1) >= limits[:, 0]).nonzero(as_tuple=True)
        rows, masses, limits = rows[again], likelier[again], limits[again]
    return ids


def draw_without_waiting(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """The same distribution in a fixed number of calls, for a GPU. A row that is not finite gets -1."""
    masses, order = _masses(logits, temperature, top_k), None
    if top_p < 1:
        masses, order = masses.sort(dim=1, descending=True)
    totals = _running_totals(masses)
    nucleus, last_id = totals[:, -1:], masses.shape[1] - 1
    if top_p < 1:
        least = masses.gather(1, torch.searchsorted(totals, top_p * nucleus).clamp(max=last_id))
        nucleus = totals.gather(1, (masses >= least).sum(dim=1, keepdim=True).clamp(min=1) - 1)
    drawn = torch.searchsorted(totals, (1 - torch.rand_like(nucleus)) * nucleus).clamp(max=last_id)
    return (drawn if order is None else order.gather(1, drawn)).where(totals[:, -1:].isfinite(), -1)


def _masses(logits: Tensor, temperature: float, top_k: int) -> Tensor:
    if 0 < top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    return ((logits - logits.amax(dim=1, keepdim=True)).float() / temperature).exp()


def _running_totals(masses: Tensor) -> Tensor:
    # Single precision would lose the small masses. Apple's GPUs have no other.
    return masses.cumsum(dim=1, dtype=None if masses.is_mps else torch.float64)


class TopPSampler(LogitsProcessor):
    """Leaves greedy search only the token that was drawn."""

    def __init__(self, config: GenerationConfig) -> None:
        self._settings = config.temperature, config.top_k, config.top_p

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter_(1, draw(scores, *self._settings), 0.0)


def is_plain(config: GenerationConfig) -> bool:
    """Whether each token is chosen from its own logits alone, by settings that are all given."""
    if config.do_sample and any(getattr(config, name) is None for name in _DRAWING):
        return False
    return config.to_diff_dict().keys() <= {*_DRAWING, *_UNRELATED, "transformers_version"}


def generate_arguments(config: GenerationConfig) -> dict[str, Any]:
    """What makes `generate` sample as `config` says, with `draw` unless it asks for more."""
    if not (is_plain(config) and config.do_sample):
        return {"generation_config": config}
    greedy = copy.deepcopy(config)
    vars(greedy).update(_DRAWING)
    return {"generation_config": greedy, "logits_processor": LogitsProcessorList([TopPSampler(config)])}
