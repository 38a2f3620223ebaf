"""Stops a run whose first steps teach nothing, for causes that its rows alone did not show."""

from torch import Tensor
from transformers import TrainerState

from gold.data.example import Example, read_parts
from gold.models.collectives import on_any_process
from gold.training.parts import RunParts
from gold.training.run.files import RunFiles

_MOST_EMPTY_STEPS = 8
# Rewards may be rare, so a run waits longer for its first.
_MOST_STEPS_WITHOUT_ADVANTAGE = 64


class IdleWatch:
    """Each check ends at the first step that passes it, since looking waits for the device or the processes.

    All processes call them together, once a step.
    """

    def __init__(self, parts: RunParts, files: RunFiles) -> None:
        self._teaching, self._files = parts.teaching, files
        self._empty_steps: int | None = 0
        """How many steps have had no token. None once one has."""
        self._unanswered_steps: int | None = 0 if parts.choices.args.teacher_fills_in else None
        """In how many steps the teacher has given no answer. None once a row has had one."""

    def check_tokens(self, totals: Tensor) -> None:
        """Stops a run whose steps have no token to teach. `totals` are the step's groups and tokens."""
        if self._empty_steps is None:
            return
        self._empty_steps = None if totals.any() else self._empty_steps + 1
        if self._empty_steps == _MOST_EMPTY_STEPS:
            raise ValueError(
                f"the first {_MOST_EMPTY_STEPS} steps had no token to teach. If the answers are cut off in "
                "reasoning that is dropped, raise max_completion_length"
            )

    def check_answers(self, examples: list[Example]) -> None:
        """Stops a run whose teacher says nothing, or never gets past its reasoning."""
        if self._unanswered_steps is None:
            return
        has_answer = any(each.sampled_by != "teacher" or _says_something(each) for each in examples)
        self._unanswered_steps = None if on_any_process(has_answer) else self._unanswered_steps + 1
        if self._unanswered_steps == _MOST_EMPTY_STEPS:
            cause = "Check its chat template, and that it suits these prompts"
            if on_any_process(any(each.is_cut_off for each in examples)):
                cause = (
                    "It was cut off before one began, as in its reasoning. Raise max_completion_length, or "
                    "set seq_kd to teach unfinished samples"
                )
            raise ValueError(f"in {_MOST_EMPTY_STEPS} steps the teacher has given no answer. {cause}")

    def check_rewards(self, examples: list[Example], state: TrainerState) -> None:
        """Stops a run that only rewards could teach, if they have never told a prompt's samples apart."""
        files = self._files
        if files.has_learnt:
            return
        has_advantage = any(example.advantage for example in examples)
        files.has_learnt = not self._teaching.only_rewards_teach or on_any_process(has_advantage)
        count, limit = state.global_step + 1, min(state.max_steps, _MOST_STEPS_WITHOUT_ADVANTAGE)
        if not files.has_learnt and count >= max(limit, _MOST_EMPTY_STEPS):
            raise ValueError(
                f"in {count} steps, every prompt's samples got equal rewards, so nothing was learnt. Check "
                "the reward functions on some samples, or let a teacher help with distillation_weight"
            )


def _says_something(example: Example) -> bool:
    """Whether its last turn has an answer or a call, beside any reasoning."""
    parts = read_parts(example.last_turn or {"content": example.completion or ""})
    return bool(parts.answer.strip() or parts.calls)
