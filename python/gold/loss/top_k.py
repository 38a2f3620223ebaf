"""A teacher's predictions as its likeliest ids, and the total of the rest."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gold.models.transfer import to_device

# What is left of a sum of single-precision probabilities is not known more finely.
LEAST_TAIL = 1e-6


@dataclass(frozen=True, eq=False)
class TopK:
    ids: Tensor
    """[tokens, entries]: the realised token, then the likeliest ids in order. Short rows repeat the first."""
    log_probabilities: Tensor
    """At temperature 1."""
    tails: Tensor
    """[tokens]: the probability of all other ids. NaN for a token with no scores, which counts as certain."""
    width: int

    @classmethod
    def of_logits(cls, logits: Tensor, realised: Any, k: int) -> "TopK":
        logs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        first = to_device(realised, logs.device)[:, None]
        ids = torch.cat([first, logs.topk(min(k, logs.shape[1])).indices], dim=1)
        listed = logs.gather(1, ids)
        return cls(ids, listed, 1 - _mass(ids, listed), logs.shape[1])

    @classmethod
    def of_lists(
        cls,
        realised: Sequence[int],
        ids: Sequence[Collection[int]],
        log_probabilities: Sequence[Collection[float]],
        width: int,
        log_tails: Sequence[float] | None = None,
    ) -> "TopK":
        """Each token's entries, in any order, include it unless there are none. Ids past `width` are tail."""
        lengths = np.fromiter(map(len, ids), int)
        flat_ids = np.fromiter(chain.from_iterable(ids), np.int64)
        flat_logs = np.fromiter(chain.from_iterable(log_probabilities), np.float32)
        return cls.of_arrays(realised, lengths, flat_ids, flat_logs, width, log_tails)

    @classmethod
    def of_arrays(
        cls,
        realised: Sequence[int],
        lengths: np.ndarray,
        ids: np.ndarray,
        log_probabilities: np.ndarray,
        width: int,
        log_tails: Sequence[float] | None = None,
    ) -> "TopK":
        """The same, with the entries of all tokens end to end."""
        first = np.asarray(realised, np.int64)[:, None]
        is_entry = np.arange(lengths.max(initial=1)) < lengths[:, None]
        table, logs = np.full(is_entry.shape, width), np.full(is_entry.shape, -np.inf, np.float32)
        table[is_entry], logs[is_entry] = ids, log_probabilities
        if not ((table == first).any(axis=1) | (lengths == 0)).all():
            raise ValueError("the teacher's scores leave out a token of the text")
        own = np.where(table == first, logs, 0).min(axis=1, keepdims=True)
        order = np.argsort(np.where(table < width, -logs, np.inf), axis=1, kind="stable")
        table, logs = np.take_along_axis(table, order, 1), np.take_along_axis(logs, order, 1)
        entries = (
            torch.from_numpy(np.hstack([filler, np.where(table < width, values, filler)]))
            for filler, values in ((first, table), (own, logs))
        )
        listed_ids, listed = entries
        tails = 1 - _mass(listed_ids, listed) if log_tails is None else listed.new_tensor(log_tails).exp()
        return cls(listed_ids, listed, tails.masked_fill(torch.from_numpy(lengths == 0), torch.nan), width)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the logits which it stands for."""
        return len(self.ids), self.width

    @property
    def log_tails(self) -> Tensor:
        return self.tails.nan_to_num(0).clamp(min=LEAST_TAIL).log()

    def logits(self, tokens: slice) -> "TopK":
        return TopK(self.ids[tokens], self.log_probabilities[tokens], self.tails[tokens], self.width)

    def to(self, device: torch.device) -> "TopK":
        ids, logs, tails = (
            to_device(part, device) for part in (self.ids, self.log_probabilities, self.tails)
        )
        return TopK(ids, logs, tails, self.width)

    def narrowed(self, k: int) -> "TopK":
        ids, listed = self.ids[:, : k + 1].contiguous(), self.log_probabilities[:, : k + 1].contiguous()
        dropped = _mass(self.ids, self.log_probabilities) - _mass(ids, listed)
        return TopK(ids, listed, self.tails + dropped, self.width)


def _mass(ids: Tensor, log_probabilities: Tensor) -> Tensor:
    masses = log_probabilities.exp()
    return masses[:, 0] + masses.masked_fill(ids == ids[:, :1], 0).sum(dim=1)
