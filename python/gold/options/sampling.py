"""The options that say who writes completions and new prompts, and those of rewards and tools."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real

from gold.options.fields import (
    NonNegative,
    NonNegativeInt,
    PositiveInt,
    PositiveShare,
    Share,
    chosen,
    option,
    refuse_without,
    switch,
)


@dataclass(kw_only=True)
class SamplingOptions:
    lmbda: Share = chosen("The chance that a step trains on the student's own samples. Unset: by the recipe.")
    lmbda_warmup_steps: NonNegative = chosen(
        "Steps at the start that are never on-policy, or their share of all steps if below 1."
    )
    seq_kd: bool | None = switch(
        "On the other steps, train on fresh samples of the teacher's instead of the data's answers. "
        "Unset: the teacher answers, once, only the rows that have no answer."
    )
    teach_empty_reasoning: bool | None = switch(
        "Teach the empty think block that the student's template puts before an answer. Unset: chosen."
    )
    sharpen_teacher: bool | None = switch(
        "Halve the teacher's temperature. Unset: where that suits varied prompts."
    )
    hidden_state_weight: NonNegative = chosen(
        "How much the teacher's last hidden states are learnt. Unset: where that suits varied prompts."
    )
    vary_prompts: Share = chosen(
        "The share of rows whose prompt is varied, and answered anew, in each epoch after the first. "
        "0 turns it off. Unset: most of them, where prompts are few and the teacher gives any answers too."
    )
    top_p: PositiveShare = option(0.95, "Sample from the likeliest tokens that hold this much probability.")
    top_k: NonNegativeInt = option(0, "Sample from this many of the likeliest tokens. 0: no limit.")
    max_completion_length: PositiveInt = chosen(
        "The most tokens to sample for a prompt. Unset: from the data."
    )
    max_new_tokens: int | None = option(None, "GKD's name for max_completion_length.")
    num_generations: PositiveInt = option(
        1, "How many copies of each prompt a step holds, each sampled separately."
    )
    generation_batch_size: PositiveInt | None = option(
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
        if self.lmbda == 0 and self.lmbda_warmup_steps:
            raise ValueError("lmbda_warmup_steps needs lmbda above 0")
        if self.seq_kd and not self.has_off_policy_steps:
            warnings.warn(
                "seq_kd never applies with lmbda=1: the student writes every completion", stacklevel=2
            )
        repeats_rows = self.lmbda is not None and self.teaches_data
        if self.num_generations > 1 and repeats_rows:
            warnings.warn("off-policy steps repeat each row num_generations times", stacklevel=2)


# The options that weigh rewards against each other and against the teacher.


_USUAL_DISTILLATION_WEIGHT = 0.5


@dataclass(kw_only=True)
class RewardOptions:
    reward_weights: list[float] | None = option(None, "One for each of reward_funcs. Unset: 1 each.")
    distillation_weight: Share | None = option(
        None, "With rewards, the teacher's share of the loss. The rest is the policy's. Unset: 0.5."
    )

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


# The options that limit a tool loop.


@dataclass(kw_only=True)
class ToolOptions:
    max_tool_calling_iterations: NonNegativeInt | None = option(
        None, "The most turns of a sample whose calls are run. Unset: as many as fit."
    )
    tool_timeout: NonNegative = option(
        30.0, "Seconds after which a call's result is an error. 0: no limit, and no threads."
    )


MOST_NEW_PROMPTS = 100_000


@dataclass(kw_only=True)
class NewPromptOptions:
    new_prompts: NonNegativeInt = option(0, "How many more prompts a model writes, like those of the data.")
    prompt_writer: str | None = option(None, "The hub name or folder of that model. Unset: the teacher.")
    task_description: str | None = option(None, "Tells that model what the prompts ask for.")

    def check_new_prompt_options(self) -> None:
        if not self.new_prompts:
            refuse_without(self, "new_prompts", ["prompt_writer", "task_description"])
        if "://" in (self.prompt_writer or ""):
            raise ValueError(
                "prompt_writer is a hub name or a folder. For a server to write prompts, make it the teacher"
            )
        if self.new_prompts > MOST_NEW_PROMPTS:
            raise ValueError(f"new_prompts is over the limit of {MOST_NEW_PROMPTS:,}")
