"""Judges a model that is loaded by its name, with no training run."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from gold.data.collator import GOLDCollator
from gold.data.excerpts import Splitter
from gold.data.order import UsableRows
from gold.data.rows import read_row
from gold.data.tensors import IGNORE_INDEX, PREFIXES, Tensors, pixels_of
from gold.data.tokenize import ExampleTokenizer, RunFacts
from gold.evaluation.answers import Answer, Place, find_disagreements, write_answers
from gold.generation.base import as_greedy, sampling_config
from gold.generation.local import ModelGenerator
from gold.loss.criterion import Criterion
from gold.loss.plan import Tokens
from gold.loss.projections import HeadDistributions, LogitBuffer, project
from gold.models.backbone import Backbone, Backbones
from gold.models.loading import load_model
from gold.models.profile import Profile, usable_length
from gold.models.vision import find_processor
from gold.options.data import ColumnOptions
from gold.options.loss import LossOptions
from gold.rollout.answers import Row
from gold.rollout.rollout import Writer
from gold.teachers.local import LocalTeacher
from gold.tokens.adapters import record_of
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary, load_tokenizer
from gold.training.defaults.lengths import MOST_TOKENS, Longest, completion_room, readable_length, row_room
from gold.training.distiller import Distiller, Pairing
from gold.training.metrics import text_sizes
from gold.training.run.record import Record

_TOKENS_AT_A_TIME = 256


class Loaded:
    def __init__(
        self, name: str, args: Any, rows: Sequence[Row], will_answer: bool, has_images: bool
    ) -> None:
        """Lengths that `args` leaves unset are chosen for `rows`, as in training."""
        options, self._args = {"trust_remote_code": args.trust_remote_code}, args
        self.tokenizer = load_tokenizer(name, **options)
        self.processor = find_processor(name, None, self.tokenizer, options, None) if has_images else None
        if self.processor is not None:
            self.tokenizer.chat_template = self.processor.chat_template or self.tokenizer.chat_template
        elif has_images:
            warnings.warn(f"{name} reads only text, so it is scored without the images", stacklevel=1)
        self.model = (
            load_model(name, "model", {"dtype": args.dtype, **options}, use_vision=has_images)
            .to(PartialState().device)
            .eval()
        )
        self.profile = Profile.of(self.model)
        self._max_length, self._answer_tokens = self._choose_lengths(rows, record_of(name, {}))
        self._reserved = self._answer_tokens * will_answer
        self.collator = self._collator(self)

    def _choose_lengths(self, rows: Sequence[Row], record: Record) -> tuple[int, int]:
        """`max_length` and `max_completion_length`."""
        args = self._args
        if args.max_length and args.max_completion_length:
            return args.max_length, args.max_completion_length
        collator = self._collator_with(self, MOST_TOKENS, 1)
        asked = [row for row in rows if not read_row(row, args).is_document]
        longest = Longest.of(asked, ExampleTokenizer([collator.pair_tokenizer]))
        readable = readable_length([self.model], [self.profile.context_length])
        ceiling = min(args.max_length or readable, readable)
        # A right answer may be just a number, where the model first writes out its working.
        reasons = collator.aligner.student.turn.reasoning.is_own
        answer_tokens = args.max_completion_length or completion_room(longest, ceiling, True, reasons)
        in_run = _room_in_run(record)
        if in_run and not args.max_completion_length and all(read_row(row, args).completion for row in asked):
            # An answer that never ends is then cut, and so scored, as in the run's own table.
            answer_tokens = min(answer_tokens, max(in_run, completion_room(longest, ceiling, False, reasons)))
        return args.max_length or row_room(longest, answer_tokens, ceiling), answer_tokens

    def _collator(self, teacher: "Loaded") -> GOLDCollator:
        max_length = usable_length(self._max_length, self._reserved, self.profile, teacher.profile)
        return self._collator_with(teacher, max_length, self._answer_tokens)

    def _collator_with(self, teacher: "Loaded", max_length: int | None, answer_tokens: int) -> GOLDCollator:
        aligner = Aligner(
            self.processor or self.tokenizer,
            teacher.processor or teacher.tokenizer,
            student_stop_ids=self.profile.stop_ids,
            teacher_stop_ids=teacher.profile.stop_ids,
            student_head_width=self.profile.head_width,
            teacher_head_width=teacher.profile.head_width,
        )
        collator = GOLDCollator(
            aligner,
            max_length=max_length,
            max_completion_length=answer_tokens,
            reasoning=self._args.reasoning,
            completion_only_loss=self._args.completion_only_loss,
            **{entry.name: getattr(self._args, entry.name) for entry in fields(ColumnOptions)},
        )
        collator.prompt_rules = self._args.prompt_rules
        collator.pair_tokenizer.run = RunFacts(
            (self.profile.context_length, teacher.profile.context_length), has_checked_images=True
        )
        return collator

    def in_windows(self, rows: Sequence[Row]) -> list[Row]:
        """`rows`, with each long document split as in training."""
        split = Splitter(
            self.collator, [self.collator.aligner.student], self.collator.max_length or MOST_TOKENS
        )
        usable = UsableRows(rows, range(len(rows)), dict(enumerate(map(split, rows))))
        return [usable[position] for position in range(len(usable))]

    def answer(self, name: str, rows: Sequence[Row], role: str) -> list[Answer]:
        greedy = as_greedy(sampling_config(self.collator.aligner.student, self._answer_tokens))
        writer = Writer(
            ExampleTokenizer([self.collator.pair_tokenizer]),
            0 if role == "teacher" else None,
            ModelGenerator(self.model),
            greedy,
        )
        return write_answers(name, writer, rows, self._args.batch_size)

    def disagreements(
        self, teacher: "Loaded", rows: Sequence[Row], answers: Sequence[Answer]
    ) -> list[list[Place]]:
        collator, backbones = self._collator(teacher), Backbones()
        criterion = Criterion(collator.aligner, LossOptions.of(None, objective="prefix"))
        distiller = Distiller(
            [Pairing(criterion, LocalTeacher(teacher.model, backbones, LogitBuffer()))], backbones
        )
        return find_disagreements(
            distiller,
            self.model,
            ExampleTokenizer([collator.pair_tokenizer]),
            rows,
            answers,
            self._args.batch_size,
        )


def _room_in_run(record: Record) -> int | None:
    """The `max_completion_length` of the run with that `record`, if gold chose it from the data."""
    is_chosen = (
        "max_completion_length" in record.get("chosen", ()) and record["settings"]["defaults"] != "trl"
    )
    return record["settings"]["max_completion_length"] if is_chosen else None


@torch.no_grad()
def text_metrics(
    model: PreTrainedModel,
    collator: Callable[[list[Any]], Tensors],
    vocabulary: Vocabulary,
    rows: list[Any],
    batch_size: int,
    role: str = "student",
) -> dict[str, float]:
    """As training reports them. The teacher reads its own context too."""
    backbone, buffer, totals = Backbone(model, "model"), LogitBuffer(), np.zeros(4)
    for start in range(0, len(rows), batch_size):
        batch = collator(rows[start : start + batch_size])
        prefix = PREFIXES[role]
        tokens = Tokens.from_labels(batch[f"{prefix}labels"])
        hidden_states = backbone.hidden_states(
            model,
            batch[f"{prefix}input_ids"],
            batch[f"{prefix}attention_mask"],
            pixels_of(batch, vocabulary, f"{prefix}input_ids", f"{prefix}attention_mask"),
        )
        predictions = HeadDistributions(
            hidden_states, tokens.positions, project(backbone.head, buffer, False)
        )
        is_text, sizes = text_sizes(vocabulary, tokens, batch["conversational"].numpy())
        labels = torch.as_tensor(np.where(is_text, tokens.ids, IGNORE_INDEX))
        for first in range(0, len(labels), _TOKENS_AT_A_TIME):
            chunk = slice(first, first + _TOKENS_AT_A_TIME)
            logits = predictions.logits(chunk).float()
            totals[0] += cross_entropy(logits, labels[chunk].to(logits.device), reduction="sum").item()
        filled = np.diff(tokens.bounds) > 0
        totals[1:] += sizes.sum(), batch["truncated"].numpy()[filled].sum(), filled.sum()
    ratios = {"bits_per_byte": (totals[0] / np.log(2), totals[1]), "truncation_rate": (totals[2], totals[3])}
    return {name: float(above / below) for name, (above, below) in ratios.items() if below}
