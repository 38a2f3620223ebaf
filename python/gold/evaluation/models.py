"""Judges a model that is loaded by its name, with no training run."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from torch.nn.functional import cross_entropy
from transformers import GenerationConfig, PreTrainedModel

from gold.data.collator import GOLDCollator
from gold.data.excerpts import Splitter
from gold.data.order import UsableRows
from gold.data.rows import read_row
from gold.data.tensors import IGNORE_INDEX, PREFIXES, Tensors, pixels_of
from gold.data.tokenize import ExampleTokenizer, RunFacts
from gold.evaluation.answers import Answer, Place, find_disagreements, in_batches, write_answers
from gold.evaluation.costs import size_of, speed_of
from gold.generate.spare import Spare
from gold.generate.tasks import checksum
from gold.generation.base import Generations, Generator, as_greedy, sampling_config
from gold.generation.local import ModelGenerator
from gold.loss.criterion import Criterion
from gold.loss.plan import Tokens
from gold.loss.projections import HeadDistributions, LogitBuffer, project
from gold.models.backbone import Backbone, Backbones
from gold.models.loading import load_model
from gold.models.origin import weights_fingerprint
from gold.models.profile import Profile, trained_length, usable_length
from gold.models.setup import frozen_dtype
from gold.models.vision import find_processor
from gold.options.data import ColumnOptions
from gold.options.fields import OptionalDtype, PositiveInt, Reasoning, chosen, option
from gold.options.loss import LossOptions
from gold.rollout.answers import Row
from gold.rollout.rollout import Writer
from gold.rollout.teacher_answers import answer_key
from gold.teachers.local import LocalTeacher
from gold.tokens.adapters import record_of
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary, load_tokenizer
from gold.training.defaults.lengths import MOST_TOKENS, Longest, completion_room, row_room
from gold.training.distiller import Distiller, Pairing
from gold.training.metrics import text_sizes
from gold.training.run.record import Record
from gold.types import RowSource

_TOKENS_AT_A_TIME = 256


class TextScores(NamedTuple):
    metrics: dict[str, float]
    bits: list[list[float]]
    """Each row's bits and bytes."""


@dataclass(kw_only=True)
class ReadingOptions(ColumnOptions):
    """How a model is loaded, and how it reads the rows."""

    max_length: int = chosen(
        "The most tokens of prompt and completion that a model reads. Unset: from the data."
    )
    max_completion_length: int = chosen("The most tokens to generate. Unset: from the data.")
    reasoning: Reasoning = option(None, "keep or drop the reasoning in the rows. Unset: as in training.")
    completion_only_loss: bool | None = option(
        None, "bits_per_byte leaves out the answers inside a row's prompt. Unset: as in training."
    )
    batch_size: PositiveInt = option(8, "Rows at a time.")
    dtype: OptionalDtype = option(
        None, "auto, float32, bfloat16 or float16. Unset: float32, or a teacher's own on a GPU."
    )
    trust_remote_code: bool = option(False, "Let the models and their tokenizers run their own code.")

    has_one_student = True
    leaves_block_open = tuple[str, ...]()
    """The models whose plain answers are scored inside the think block that their prompt opens."""


@dataclass(frozen=True)
class _Resumable(Generator):
    """Saves each batch of answers, so that an evaluation that was stopped does not write them again."""

    generator: Generator
    model: str
    """A checksum of all that decides the model's answers."""
    spare: Spare

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        key = checksum([answer_key(self.model, prompt, config) for prompt in prompts])
        ids = self.spare.reply_or_fetch(key, key, lambda: self.generator.generate(prompts, config).ids)
        return Generations(ids)


class Loaded:
    def __init__(
        self,
        name: str,
        args: ReadingOptions,
        rows: Sequence[Row],
        will_answer: bool,
        has_images: bool,
        processor_kwargs: dict[str, Any] | None = None,
        is_teacher: bool = False,
    ) -> None:
        """Lengths that `args` leaves unset are chosen for `rows`, as in training."""
        options, self._args = {"trust_remote_code": args.trust_remote_code}, args
        self._name, self.tokenizer = name, load_tokenizer(name, **options)
        self.processor = (
            find_processor(name, None, self.tokenizer, options, processor_kwargs) if has_images else None
        )
        if self.processor is not None:
            self.tokenizer.chat_template = self.processor.chat_template or self.tokenizer.chat_template
        elif has_images:
            warnings.warn(f"{name} reads only text, so it is scored without the images", stacklevel=1)
        device = PartialState().device
        # A teacher that a run had room for would often not fit in float32.
        dtype = args.dtype or (frozen_dtype(device, name, options) if is_teacher else "float32")
        model = load_model(name, "model", {"dtype": dtype, **options}, use_vision=has_images)
        self.model = model.to(device).eval()
        self.profile = Profile.of(self.model)
        self._keeps_prompts = not has_images and args.max_length in (None, trained_length(self.model))
        self._max_length, self._answer_tokens = self._choose_lengths(rows, record_of(name, {}))
        self._reserved = self._answer_tokens * will_answer
        self.collator = self._collator(self)
        self.vocabulary = self.collator.aligner.student

    def _choose_lengths(self, rows: Sequence[Row], record: Record) -> tuple[int, int]:
        """`max_length` and `max_completion_length`."""
        args = self._args
        if args.max_length and args.max_completion_length:
            return args.max_length, args.max_completion_length
        readable = trained_length(self.model)
        collator = self._collator_with(self, max(readable, MOST_TOKENS), 1)
        asked = [row for row in rows if not read_row(row, args).is_document]
        longest = Longest.of(asked, ExampleTokenizer([collator.pair_tokenizer]))
        ceiling = min(args.max_length or readable, readable)
        # A right answer may be just a number, where the model first writes out its working.
        reasons = collator.aligner.student.turn.reasoning.is_own
        room = partial(completion_room, longest, ceiling, reasons=reasons, keeps_prompts=self._keeps_prompts)
        answer_tokens = args.max_completion_length or room(is_open=True)
        # Models that are compared get the same room, or one that never stops would win by being cut sooner.
        in_run = _room_in_run(record) if args.has_one_student else None
        if in_run and not args.max_completion_length and all(read_row(row, args).completion for row in asked):
            # An answer that never ends is then cut, and so scored, as in the run's own table.
            answer_tokens = min(answer_tokens, max(in_run, room(is_open=False)))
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
        if aligner.student.must_close_open_block and self._name not in self._args.leaves_block_open:
            # A plain answer is scored after the prompt that the model is served, as it was taught.
            collator.pair_tokenizer.set_empty_reasoning_apart(is_taught=True)
        collator.pair_tokenizer.run = RunFacts(
            (self.profile.context_length, teacher.profile.context_length),
            has_checked_images=True,
            readable=trained_length(self.model) if self._keeps_prompts else None,
        )
        return collator

    def read(self, rows: Sequence[Row], role: str) -> TextScores:
        """Returns how well the model predicts the completions of `rows`, and long documents in windows."""
        vocabulary = self.vocabulary
        split = Splitter(self.collator, [vocabulary], self.collator.max_length or MOST_TOKENS)
        excerpts = dict(enumerate(map(split, rows)))
        windows = UsableRows(rows, range(len(rows)), excerpts)
        found = text_scores(self.model, self.collator, vocabulary, windows, self._args.batch_size, role)
        # Each model has its own windows, and models are compared row by row.
        starts = np.cumsum([0, *(len(each) or 1 for each in excerpts.values())])[:-1]
        return found._replace(bits=np.add.reduceat(found.bits, starts).tolist()) if rows else found

    def _writer(self, generator: Generator, role: str) -> Writer:
        greedy = as_greedy(sampling_config(self.vocabulary, self._answer_tokens))
        tokenizer = ExampleTokenizer([self.collator.pair_tokenizer])
        return Writer(tokenizer, 0 if role == "teacher" else None, generator, greedy)

    def answer(self, name: str, rows: Sequence[Row], folder: Path, role: str = "student") -> list[Answer]:
        """The answers are kept in `folder` as they come."""
        model = self.model
        identity = [self._name, weights_fingerprint(model.parameters()), model.config.to_dict(), model.dtype]
        generator = _Resumable(ModelGenerator(model), checksum(ascii(identity)), Spare(folder, self._args))
        return write_answers(name, self._writer(generator, role), rows, self._args.batch_size)

    def teachers_prompt(self, row: Row) -> list[int]:
        """Returns the ids that the model has before it when it answers `row` as the teacher."""
        return ExampleTokenizer([self.collator.pair_tokenizer]).tokenize_rows([row])[0].prompt(0)

    def costs(self, rows: Sequence[Row], role: str) -> dict[str, float]:
        return size_of(self.model) | speed_of(self._writer(ModelGenerator(self.model), role), rows)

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
def text_scores(
    model: PreTrainedModel,
    collator: Callable[[list[Any]], Tensors],
    vocabulary: Vocabulary,
    rows: RowSource,
    batch_size: int,
    role: str = "student",
) -> TextScores:
    """As training reports them. The teacher reads its own context too. All processes call this together."""
    backbone, buffer, prefix = Backbone(model, "model"), LogitBuffer(), PREFIXES[role]

    def read(numbers: list[int]) -> list[tuple[float, float, bool, bool]]:
        batch = collator([rows[number] for number in numbers])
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
        labels, nats = torch.as_tensor(np.where(is_text, tokens.ids, IGNORE_INDEX)), np.zeros(len(sizes))
        for first in range(0, len(labels), _TOKENS_AT_A_TIME):
            chunk = slice(first, first + _TOKENS_AT_A_TIME)
            logits = predictions.logits(chunk).float()
            nats[chunk] = cross_entropy(logits, labels[chunk].to(logits.device), reduction="none").tolist()
        bits, size = (np.bincount(tokens.rows, each, len(numbers)) for each in (nats / np.log(2), sizes))
        filled = np.diff(tokens.bounds) > 0
        return list(zip(bits, size, batch["truncated"].numpy() * filled, filled, strict=True))

    table = np.array(in_batches("Reading the completions", read, range(len(rows)), batch_size), float)
    bits, size, truncated, filled = table.reshape(-1, 4).sum(axis=0)
    ratios = {"bits_per_byte": (bits, size), "truncation_rate": (truncated, filled)}
    metrics = {name: float(above / below) for name, (above, below) in ratios.items() if below}
    return TextScores(metrics, table.reshape(-1, 4)[:, :2].tolist())
