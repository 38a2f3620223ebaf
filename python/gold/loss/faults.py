"""Tells which model is the cause of a loss that is not finite."""

import numpy as np
import torch
from torch import Tensor

from gold.loss.criterion import Result
from gold.models.transfer import to_device

CAUSES = (
    "The teacher's output is not finite. Check its weights, and use bfloat16 or float32 in place of float16",
    "The student's output is not finite. Try a lower learning rate, or bfloat16 in place of float16",
    "The teacher's logits hold -inf where the student's do not, which beta=1 cannot score. Lower beta",
    "The student's logits hold -inf for a token that it is taught. Mask ids with a finite value",
)
"""The columns of `row_faults`. One can bring about those after it."""
# The kernels of `prefix` read -inf as a vast finite number.
_VAST = 1e9


def row_faults(result: Result, has_cross_entropy: bool) -> Tensor:
    """[rows, len(CAUSES)] of bool, on the device of the loss. Nothing is read back from it."""
    plan, scores = result.plan, result.scores

    def any_in_row(rows: np.ndarray, flags: Tensor) -> Tensor:
        counts = flags.new_zeros(len(plan.row_weights), dtype=torch.long)
        return counts.index_add_(0, to_device(rows, flags.device), flags.long()) > 0

    is_infinite = any_in_row(plan.group_rows, ~(scores.terms.sum(dim=1) < _VAST))
    is_reverse = result.objective.beta == 1
    is_target = to_device(plan.dictated | has_cross_entropy, scores.student.device)
    is_ruled_out = any_in_row(plan.student.rows, scores.student[:, 0].isinf() & is_target)
    faults = (
        any_in_row(plan.teacher.rows, scores.teacher[:, 0].isnan()),
        any_in_row(plan.student.rows, scores.student[:, 0].isnan()),
        is_infinite & is_reverse,
        is_infinite | is_ruled_out,
    )
    return torch.stack(faults, dim=1)
