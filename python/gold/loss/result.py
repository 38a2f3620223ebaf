"""The loss of a batch, with what the metrics read."""

from typing import NamedTuple

from torch import Tensor

from gold.loss.chunks import Scores
from gold.loss.objective import Objective
from gold.loss.plan import Plan


class Result(NamedTuple):
    loss: Tensor
    targets: Plan
    objective: Objective
    scores: Scores
