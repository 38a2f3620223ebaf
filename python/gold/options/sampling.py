"""The options that say who writes completions, and how."""

import warnings
from dataclasses import dataclass

from gold.options.fields import option, refuse_without, require_at_least, require_positive, require_share


@dataclass
class SamplingOptions:
    lmbda: float = option(0.5, "The chance that a step trains on the student's own samples.")
    lmbda_warmup_steps: float = option(
        0,
        "Steps at the start that are never on-policy, or their share of all steps if below 1.",
        kw_only=True,
    )
    seq_kd: bool = option(False, "On the other steps, train on the teacher's samples instead of the data's.")
    top_p: float = option(0.95, "Sample from the likeliest tokens that hold this much probability.")
    top_k: int = option(0, "Sample from this many of the likeliest tokens. 0: no limit.")
    max_completion_length: int = option(128, "The most tokens to sample for a prompt.")
    num_generations: int = option(1, "How many copies of each prompt a step holds, each sampled separately.")
    generation_batch_size: int | None = option(
        None, "Distinct prompts per process per step. Always batch size x accumulation / num_generations."
    )

    @property
    def can_sample(self) -> bool:
        return self.lmbda > 0 or self.seq_kd

    @property
    def has_off_policy_steps(self) -> bool:
        return self.lmbda < 1 or self.lmbda_warmup_steps > 0

    def check_sampling_options(self) -> None:
        require_share(self, "lmbda", "top_p")
        require_positive(self, "top_p")
        require_at_least(self, 0, "top_k", "lmbda_warmup_steps")
        if self.lmbda == 0:
            refuse_without(self, "lmbda above 0", ["lmbda_warmup_steps"])
        require_at_least(self, 1, "max_completion_length", "num_generations")
        if self.seq_kd and not self.has_off_policy_steps:
            warnings.warn(
                "seq_kd never applies with lmbda=1: the student writes every completion", stacklevel=2
            )
        if self.num_generations > 1 and self.has_off_policy_steps and not self.seq_kd:
            warnings.warn("off-policy steps repeat each row num_generations times", stacklevel=2)
