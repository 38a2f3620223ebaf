"""The options that say who writes completions, and how."""

import warnings
from dataclasses import dataclass

from gold.options.fields import chosen, option, require_at_least, require_positive, require_share, switch


@dataclass
class SamplingOptions:
    lmbda: float = chosen("The chance that a step trains on the student's own samples. Unset: by the recipe.")
    lmbda_warmup_steps: float = chosen(
        "Steps at the start that are never on-policy, or their share of all steps if below 1.", kw_only=True
    )
    seq_kd: bool | None = switch(
        "On the other steps, train on fresh samples of the teacher's instead of the data's answers. "
        "Unset: the teacher answers, once, only the rows that have no answer."
    )
    top_p: float = option(0.95, "Sample from the likeliest tokens that hold this much probability.")
    top_k: int = option(0, "Sample from this many of the likeliest tokens. 0: no limit.")
    max_completion_length: int = chosen("The most tokens to sample for a prompt. Unset: from the data.")
    max_new_tokens: int | None = option(None, "GKD's name for max_completion_length.", kw_only=True)
    num_generations: int = option(1, "How many copies of each prompt a step holds, each sampled separately.")
    generation_batch_size: int | None = option(
        None, "Distinct prompts per process per step. Always batch size x accumulation / num_generations."
    )

    @property
    def can_sample(self) -> bool:
        """Whether some steps replace the data's answers with samples."""
        return bool(self.lmbda or self.seq_kd)

    @property
    def teacher_fills_in(self) -> bool:
        """Whether the teacher answers the rows that have no answer, and those answers are kept."""
        return self.seq_kd is None

    @property
    def has_off_policy_steps(self) -> bool:
        return self.lmbda != 1 or bool(self.lmbda_warmup_steps)

    @property
    def teaches_data(self) -> bool:
        """Whether some steps train on the answers that the data has."""
        return self.has_off_policy_steps and not self.seq_kd

    def check_sampling_options(self) -> None:
        require_share(self, "lmbda", "top_p")
        require_positive(self, "top_p")
        require_at_least(self, 0, "top_k", "lmbda_warmup_steps")
        if self.lmbda == 0 and self.lmbda_warmup_steps:
            raise ValueError("lmbda_warmup_steps needs lmbda above 0")
        require_at_least(self, 1, "max_completion_length", "num_generations", "generation_batch_size")
        if self.seq_kd and not self.has_off_policy_steps:
            warnings.warn(
                "seq_kd never applies with lmbda=1: the student writes every completion", stacklevel=2
            )
        repeats_rows = self.lmbda is not None and self.teaches_data
        if self.num_generations > 1 and repeats_rows:
            warnings.warn("off-policy steps repeat each row num_generations times", stacklevel=2)
