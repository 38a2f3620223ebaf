"""A student and a teacher, with everything that is derived from the two."""

from dataclasses import fields
from typing import Any

from transformers import GenerationConfig

from gold.config import GOLDConfig
from gold.data.collator import GOLDCollator
from gold.data.rows import ColumnOptions
from gold.models import setup
from gold.models.backbone import head_width
from gold.models.generation import sampling_config
from gold.tokens.aligner import Aligner
from gold.training.distillation_loss import DistillationLoss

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
        widths = head_width(self.student), head_width(self.teacher)
        self.aligner = Aligner(
            *tokenizers,
            student_stop_ids=setup.stop_ids(self.student, widths[0]),
            teacher_stop_ids=setup.stop_ids(self.teacher, widths[1]),
            student_head_width=widths[0],
            teacher_head_width=widths[1],
            conversational=conversational,
        )
        sampled_tokens = args.max_completion_length if args.can_sample else 0
        max_length = setup.usable_length(args.max_length, sampled_tokens, self.student, self.teacher)
        options = {name: getattr(args, name) for name in COLLATOR_OPTIONS}
        self.collator = GOLDCollator(self.aligner, **{**options, "max_length": max_length})
        self.loss = DistillationLoss(self.aligner, args)
        self.context_lengths = {
            "student": setup.context_length(self.student),
            "teacher": setup.context_length(self.teacher),
        }
        self.sampling: dict[str, GenerationConfig] = {}
        narrowest = min(widths)
        for vocabulary, width in zip((self.aligner.student, self.aligner.teacher), widths, strict=True):
            setup.check_fit(vocabulary, width)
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
        if not set(self.aligner.student.stop_ids[:1]) <= set(setup.stop_ids(self.student, widths[0])):
            self.student.generation_config.eos_token_id = list(self.aligner.student.stop_ids)
