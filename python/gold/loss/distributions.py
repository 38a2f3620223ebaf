"""A model's predictions for a batch's completion tokens, to be read a chunk at a time."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gold.loss.projections import Projection
from gold.loss.top_k import TopK
from gold.models.transfer import to_device


class Distributions(Protocol):
    def logits(self, tokens: slice) -> Tensor | TopK:
        """[tokens, ids], contiguous. Row i predicts token i, and the next call may reuse the memory."""


class HeadDistributions:
    """From [rows, length, features] and a head. `positions` index the flattened rows."""

    def __init__(self, hidden_states: Tensor, positions: NDArray[np.int64], projection: Projection) -> None:
        index = to_device(positions, hidden_states.device)
        self.hidden_states, self.projection = hidden_states.flatten(0, 1).index_select(0, index), projection
        self.positions, self._detached = positions, self.hidden_states.detach()

    def logits(self, tokens: slice | Tensor) -> Tensor:
        return self.projection.forward(self._detached[tokens])
