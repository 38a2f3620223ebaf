"""Stops a run whose first steps teach nothing, for causes that its rows alone did not show."""

from itertools import chain

from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerState

from gold.data.example import Example
from gold.data.scan import is_unfinished_thought, says_something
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
        args = parts.choices.args
        self._thoughts: list[list[bool]] | None = [] if args.teacher_fills_in and not args.reasoning else None
        """For each of the first steps, which of the teacher's answers were cut off in their reasoning."""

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
        self._check_thoughts_end(examples)
        if self._unanswered_steps is None:
            return
        has_answer = any(each.sampled_by != "teacher" or says_something(each) for each in examples)
        self._unanswered_steps = None if on_any_process(has_answer) else self._unanswered_steps + 1
        if self._unanswered_steps == _MOST_EMPTY_STEPS:
            cause = "Check its chat template, and that it suits these prompts"
            if on_any_process(any(each.is_cut_off for each in examples)):
                cause = (
                    "It was cut off before one began, as in its reasoning. Raise max_completion_length, or "
                    "set seq_kd to teach unfinished samples"
                )
            raise ValueError(f"in {_MOST_EMPTY_STEPS} steps the teacher has given no answer. {cause}")

    def _check_thoughts_end(self, examples: list[Example]) -> None:
        if self._thoughts is None:
            return
        self._thoughts.append(
            [each.sampled_by == "teacher" and is_unfinished_thought(each) for each in examples]
        )
        if len(self._thoughts) < _MOST_EMPTY_STEPS:
            return
        are_cut, self._thoughts = gather_object(list(chain.from_iterable(self._thoughts))), None
        if len(are_cut) > sum(are_cut) > len(are_cut) / 2:
            raise ValueError(
                f"in {_MOST_EMPTY_STEPS} steps, {sum(are_cut):,} of {len(are_cut):,} answers were cut off in "
                "the teacher's reasoning, so the student would hardly learn to answer. Raise "
                "max_completion_length if the models can read more. To teach them as they are, set "
                "reasoning='keep'"
            )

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
