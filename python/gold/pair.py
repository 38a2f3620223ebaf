"""A student and a teacher, with everything that is derived from the two."""

from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, set_seed

from gold import models
from gold.align import Aligner
from gold.config import GOLDConfig
from gold.data.batch import Batch
from gold.data.collator import GOLDCollator
from gold.heads import Body
from gold.loss.distillation import DistillationLoss, Result
from gold.rollout.generation import sampling_config

COLLATOR_OPTIONS = (
    "max_length",
    "max_completion_length",
    "truncation_mode",
    "pad_to_multiple_of",
    "dataset_text_field",
)


class Pair:
    def __init__(
        self,
        student: Any,
        teacher: Any,
        tokenizer: Any,
        peft_config: Any,
        args: GOLDConfig,
        conversational: bool,
    ) -> None:
        teacher = models.choose_teacher(student, teacher, args)
        tokenizer = models.student_tokenizer(student, tokenizer, args, conversational)
        teacher_tokenizer = models.teacher_tokenizer(student, teacher, tokenizer, args)
        # Adapters and new heads are initialised before Trainer seeds anything.
        set_seed(args.seed)
        self.student, self.teacher = models.load_models(student, teacher, peft_config, args)
        self._bodies = (
            Body(self.student, "student", args.pad_to_multiple_of),
            Body(self.teacher, "teacher", args.pad_to_multiple_of),
        )
        self.aligner = Aligner(
            tokenizer,
            teacher_tokenizer,
            student_stop_ids=models.stop_ids(self.student, self._bodies[0].width),
            teacher_stop_ids=models.stop_ids(self.teacher, self._bodies[1].width),
            student_head_width=self._bodies[0].width,
            teacher_head_width=self._bodies[1].width,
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
        narrowest = min(body.width for body in self._bodies)
        for vocabulary, body in zip((self.aligner.student, self.aligner.teacher), self._bodies, strict=True):
            models.check_fit(vocabulary, body.width)
            # With one tokenizer the other model reads the sampled ids, so it must have them.
            unreadable = range(narrowest, body.width) if self.aligner.shares_vocabulary else ()
            self.sampling[vocabulary.role] = sampling_config(
                vocabulary,
                args.max_completion_length,
                unreadable,
                temperature=float(args.temperature),
                top_p=args.top_p,
                top_k=args.top_k,
            )
        # The saved student must stop at the token that it is trained to end with.
        if not set(self.aligner.student.stop_ids[:1]) <= set(
            models.stop_ids(self.student, self._bodies[0].width)
        ):
            self.student.generation_config.eos_token_id = list(self.aligner.student.stop_ids)

    def score(self, student: nn.Module, batch: Batch, counts: torch.Tensor | None) -> Result:
        """Runs both models and the loss. `student` is this pair's student, as the trainer has wrapped it."""
        ours, theirs = self._bodies
        with torch.no_grad():
            ids, mask = (
                batch[key].to(self.teacher.device) for key in ("teacher_input_ids", "teacher_attention_mask")
            )
            teacher_states = theirs.states(self.teacher, ids, mask)
        student_states = ours.states(student, batch["input_ids"], batch["attention_mask"])
        return self.loss._score(student_states, teacher_states, batch, (ours.head, theirs.head), counts)
