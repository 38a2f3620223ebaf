"""Stops a run whose first steps teach nothing, for causes that its rows alone did not show."""

from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerState

from gold.data.example import Example
from gold.data.scan import is_unfinished_thought, says_something
from gold.models.collectives import on_any_process
from gold.training.parts import RunParts
from gold.training.run.files import RunFiles
from gold.training.unfinished_reasoning import check_written_answers

_FIRST_STEPS = 8
# Rewards may be rare, so a run waits longer for its first.
_MOST_STEPS_WITHOUT_ADVANTAGE = 64


class IdleWatch:
    """Looks only at a run's first steps, since looking waits for the device or the processes.

    All processes call its checks together, once a step.
    """

    def __init__(self, parts: RunParts, files: RunFiles) -> None:
        args = parts.choices.args
        self._teaching, self._files, self._args = parts.teaching, files, args
        self._steps = 0
        """How many have been watched."""
        self._lacks_tokens = True
        self._lacks_answers = args.teacher_fills_in
        self._are_cut: list[bool] = []
        """For each answer so far, whether the teacher was cut off in its reasoning."""

    def check_step(self, totals: Tensor, examples: list[Example], state: TrainerState) -> None:
        """Stops a run that has no token to teach, or whose teacher does not get to an answer.

        `totals` are the step's groups and tokens. The verdict falls once, so a run that is resumed after it
        is not judged again on other rows.
        """
        if self._steps == _FIRST_STEPS or (not self._steps and state.global_step >= _FIRST_STEPS):
            return
        self._steps += 1
        self._lacks_tokens = self._lacks_tokens and not totals.any()
        if self._lacks_answers:
            self._lacks_answers = not on_any_process(any(map(self._has_answer, examples)))
        self._are_cut += [each.sampled_by == "teacher" and is_unfinished_thought(each) for each in examples]
        if self._steps == _FIRST_STEPS or state.global_step + 1 == state.max_steps:
            self._judge(examples)

    def _has_answer(self, example: Example) -> bool:
        # Unfinished reasoning is judged apart, since a user may ask to teach it.
        return example.sampled_by != "teacher" or says_something(example) or is_unfinished_thought(example)

    def _judge(self, last_examples: list[Example]) -> None:
        are_cut, self._are_cut = self._are_cut, []
        if self._lacks_tokens:
            raise ValueError(
                f"the first {self._steps} steps had no token to teach. If the answers are cut off in "
                "reasoning that is dropped, raise max_completion_length"
            )
        if self._args.teacher_fills_in:
            check_written_answers(gather_object(are_cut), self._args)
        if self._lacks_answers:
            cause = "Check its chat template, and that it suits these prompts"
            if on_any_process(any(each.is_cut_off for each in last_examples)):
                cause = (
                    "It was cut off before one began, as in its reasoning. Raise max_completion_length, or "
                    "set seq_kd to teach unfinished samples"
                )
            raise ValueError(f"in {self._steps} steps the teacher has given no answer. {cause}")

    def check_rewards(self, examples: list[Example], state: TrainerState) -> None:
        """Stops a run that only rewards could teach, if they have never told a prompt's samples apart."""
        files = self._files
        if files.has_learnt:
            return
        has_advantage = any(example.advantage for example in examples)
        files.has_learnt = not self._teaching.only_rewards_teach or on_any_process(has_advantage)
        count, limit = state.global_step + 1, min(state.max_steps, _MOST_STEPS_WITHOUT_ADVANTAGE)
        if not files.has_learnt and count >= max(limit, _FIRST_STEPS):
            raise ValueError(
                f"in {count} steps, every prompt's samples got equal rewards, so nothing was learnt. Check "
                "the reward functions on some samples, or let a teacher help with distillation_weight"
            )
