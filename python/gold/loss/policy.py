"""The policy gradient of rewarded samples, as in GRPO.

The policy is the student at the sampling temperature. The kernels take their cross-entropy at temperature 1,
and of the ids that a template would have written, so this term has a gradient of its own.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gold.loss.chunks import Chunk
from gold.models.transfer import to_device


class PolicyTerm(NamedTuple):
    """The sum over a batch's student tokens of `weights` × −ln P(`ids`), with P at `temperature`."""

    ids: NDArray[np.int64]
    weights: NDArray[np.float64]
    temperature: float

    def gradient(self, logits: Tensor, chunk: Chunk) -> Tensor | None:
        """Its gradient for the `logits` of `chunk`, in new memory. None if no token there has a weight."""
        weights = self.weights[chunk.student] / self.temperature
        # The tokens that a chunk only looks back at were counted in the chunk before.
        weights[: chunk.context[1]] = 0
        if not weights.any():
            return None
        # A softmax in place, so that only one more copy of the logits is held.
        gradient = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        gradient.sub_(gradient.amax(dim=1, keepdim=True)).div_(self.temperature).exp_()
        factors = to_device(weights[:, None], gradient.device, gradient.dtype)
        gradient.mul_(factors / gradient.sum(dim=1, keepdim=True))
        return gradient.scatter_add_(1, to_device(self.ids[chunk.student, None], gradient.device), -factors)
