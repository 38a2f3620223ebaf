"""The options that weigh rewards against each other and against the teacher."""

import math
from dataclasses import dataclass
from numbers import Real

from gold.options.fields import option, require_share

_USUAL_DISTILLATION_WEIGHT = 0.5


@dataclass
class RewardOptions:
    reward_weights: list[float] | None = option(
        None, "One for each of reward_funcs. Unset: 1 each.", kw_only=True
    )
    distillation_weight: float | None = option(
        None,
        "With rewards, the teacher's share of the loss. The rest is the policy's. Unset: 0.5.",
        kw_only=True,
    )

    def check_reward_options(self) -> None:
        require_share(self, "distillation_weight")
        check_weights(self.reward_weights)

    @property
    def teachers_share(self) -> float:
        """In a run with rewards."""
        return _USUAL_DISTILLATION_WEIGHT if self.distillation_weight is None else self.distillation_weight


def check_weights(weights: object) -> None:
    is_list = isinstance(weights, list | tuple) and all(
        isinstance(w, Real) and math.isfinite(w) for w in weights
    )
    if not (weights is None or is_list):
        raise ValueError(f"reward_weights must be a list of finite numbers, got {weights!r:.80}")
