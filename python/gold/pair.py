"""A student and a teacher, with everything that is derived from the two."""

from dataclasses import fields
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from gold import models
from gold.align import Aligner
from gold.config import GOLDConfig
from gold.data.batch import Batch
from gold.data.collator import GOLDCollator
from gold.data.rows import ColumnOptions
from gold.heads import Body, head_width
from gold.loss.distillation import DistillationLoss, Result
from gold.rollout.generation import sampling_config

COLLATOR_OPTIONS = (
    "max_length",
    "max_completion_length",
    "truncation_mode",
    "pad_to_multiple_of",
    "completion_only_loss",
    *(entry.name for entry in fields(ColumnOptions)),
)


class Pair:
    def __init__(
        self, student: Any, teacher: Any, tokenizers: tuple[Any, Any], args: GOLDConfig, conversational: bool
    ) -> None:
        self.student, self.teacher = student, teacher
        self._args = args
        widths = head_width(self.student), head_width(self.teacher)
        self.aligner = Aligner(
            *tokenizers,
            student_stop_ids=models.stop_ids(self.student, widths[0]),
            teacher_stop_ids=models.stop_ids(self.teacher, widths[1]),
            student_head_width=widths[0],
            teacher_head_width=widths[1],
            conversational=conversational,
        )
        sampled_tokens = args.max_completion_length if args.can_sample else 0
        max_length = models.usable_length(args.max_length, sampled_tokens, self.student, self.teacher)
        options = {name: getattr(args, name) for name in COLLATOR_OPTIONS}
        self.collator = GOLDCollator(self.aligner, **{**options, "max_length": max_length})
        self.loss = DistillationLoss(self.aligner, args)
        self.context_lengths = {
            "student": models.context_length(self.student),
            "teacher": models.context_length(self.teacher),
        }
        self.sampling: dict[str, GenerationConfig] = {}
        narrowest = min(widths)
        for vocabulary, width in zip((self.aligner.student, self.aligner.teacher), widths, strict=True):
            models.check_fit(vocabulary, width)
            # With one tokenizer the other model reads the sampled ids, so it must have them.
            unreadable = range(narrowest, width) if self.aligner.shares_vocabulary else ()
            self.sampling[vocabulary.role] = sampling_config(
                vocabulary,
                args.max_completion_length,
                unreadable,
                temperature=float(args.temperature),
                top_p=args.top_p,
                top_k=args.top_k,
            )
        # The saved student must stop at the token that it is trained to end with.
        if not set(self.aligner.student.stop_ids[:1]) <= set(models.stop_ids(self.student, widths[0])):
            self.student.generation_config.eos_token_id = list(self.aligner.student.stop_ids)

    @cached_property
    def bodies(self) -> tuple[Body, Body]:
        """Found by running the models, so not before the trainer has placed and sharded them."""
        multiple = self._args.pad_to_multiple_of
        return Body(self.student, "student", multiple), Body(self.teacher, "teacher", multiple)

    def score(self, student: nn.Module, batch: Batch, counts: torch.Tensor | None, sharded: bool) -> Result:
        """Runs both models and the loss. `student` is this pair's student, as the trainer has wrapped it."""
        ours, theirs = self.bodies
        with torch.no_grad():
            ids, mask = (
                batch[key].to(self.teacher.device) for key in ("teacher_input_ids", "teacher_attention_mask")
            )
            teacher_states = theirs.states(self.teacher, ids, mask)

        def score(states: torch.Tensor, head: nn.Module | None) -> Result:
            with theirs.frozen_head() as teacher_head:
                return self.loss._score(states, teacher_states, batch, (head, teacher_head), counts)

        inputs = student, batch["input_ids"], batch["attention_mask"]
        return ours.score_sharded(*inputs, score) if sharded else score(ours.states(*inputs), ours.head)
