"""Pads tokenized examples into tensors and back, and `GOLDCollator`, which does so for people's own loops."""

import copy
import pickle
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.data.data_collator import DataCollatorMixin

from gold.data.example import Example
from gold.data.rows import prompt_rules
from gold.data.tensors import (
    IGNORE_INDEX,
    IMAGES,
    PREFIXES,
    RowImages,
    Tensors,
    pad,
    pad_prompts,
    row_numbers,
    unpad_prompts,
    unpad_turns,
)
from gold.data.tokenize import PairTokenizer, Tokenized, TokenizedPair, TokenizeOptions
from gold.options.data import ColumnOptions
from gold.options.fields import (
    Length,
    OneOf,
    PositiveInt,
    Reasoning,
    check_bounds,
)
from gold.tokens.aligner import Aligner

COLLATOR_OPTIONS = (*TokenizeOptions.__annotations__, *(entry.name for entry in fields(ColumnOptions)))
FLAGS = TokenizedPair._fields[2:]
"""The keys that hold one value a row."""
EXAMPLES = "pickled_examples"
"""The key under which examples pass through a user's code, in a run that needs more than their ids."""


class GOLDCollator(TokenizeOptions, DataCollatorMixin):
    """Turns raw rows into tensors for the student and, under `teacher_` keys, for the teacher.

    Each side has `input_ids`, `attention_mask` and `labels`, padded on the right, and `prompts` and
    `prompt_attention_mask`, padded on the left for generation. Each row has a `weight` and the flags
    `has_completion`, `conversational`, `on_policy`, `must_reason`, `truncated` and `prompt_truncated`, and
    a count of the `unread_tokens` that the student's template leaves out of its turns.
    The keyword arguments mean what they do in `GOLDConfig`.

    >>> collator = GOLDCollator(Aligner("EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"))
    >>> batch = collator([{"prompt": "Count:", "completion": " 204"}])
    >>> batch["labels"].tolist(), batch["teacher_labels"].tolist()
    ([[-100, -100, 23133, 0]], [[-100, -100, 216, 34, 32, 36, 2]])
    """

    max_length: Length | None
    max_completion_length: PositiveInt
    truncation_mode: Annotated[str, OneOf("keep_start", "keep_end")]
    pad_to_multiple_of: PositiveInt | None
    reasoning: Reasoning
    return_tensors = "pt"
    _has_met_context = False

    def __init__(
        self,
        aligner: Aligner,
        *,
        max_length: int | None = 1024,
        max_completion_length: int = 128,
        truncation_mode: str = "keep_start",
        pad_to_multiple_of: int | None = None,
        completion_only_loss: bool | None = None,
        dataset_text_field: str = "text",
        dataset_messages_field: str | None = None,
        dataset_prompt_field: str | None = None,
        dataset_completion_field: str | None = None,
        chat_prompts: bool | None = None,
        reasoning: str | None = None,
        use_privileged_context: bool = False,
        privileged_context_column: str = "privileged_context",
        teacher_prompt_template: str | None = None,
        teacher_system_prompt: str | None = None,
        image_folder: str | None = None,
        fetch_images: bool = False,
    ) -> None:
        self.aligner = aligner
        self.max_length = max_length
        self.max_completion_length = max_completion_length
        self.truncation_mode = truncation_mode
        self.pad_to_multiple_of = pad_to_multiple_of
        self.completion_only_loss = completion_only_loss
        self.reasoning = reasoning
        super().__init__(
            dataset_text_field=dataset_text_field,
            dataset_messages_field=dataset_messages_field,
            dataset_prompt_field=dataset_prompt_field,
            dataset_completion_field=dataset_completion_field,
            chat_prompts=chat_prompts,
            use_privileged_context=use_privileged_context,
            privileged_context_column=privileged_context_column,
            teacher_prompt_template=teacher_prompt_template,
            teacher_system_prompt=teacher_system_prompt,
            image_folder=image_folder,
            fetch_images=fetch_images,
        )
        # As the trainer reads rows, except that `prompt` is raw text unless `chat_prompts` is set.
        self.prompt_rules = prompt_rules([])
        self.check_context_options()
        check_bounds(self)
        self.pair_tokenizer = PairTokenizer(aligner, self)

    def __copy__(self) -> "GOLDCollator":
        """The copy's tokenizer must read the copy's options."""
        twin = object.__new__(type(self))
        twin.__dict__ = vars(self) | {"pair_tokenizer": copy.copy(self.pair_tokenizer)}
        twin.pair_tokenizer.options = twin
        return twin

    def __call__(
        self, features: Sequence[Mapping[str, Any]], return_tensors: str | None = None
    ) -> dict[str, Any]:
        if return_tensors not in (None, "pt"):
            raise ValueError(
                f"GOLDCollator returns torch tensors, so return_tensors cannot be {return_tensors!r}"
            )
        if not len(features):
            raise ValueError("a batch needs at least one row")
        batch = self.torch_call(features)
        # A subclass may have made new rows, which do not know their numbers.
        if "row_number" not in batch and len(features) == len(batch["input_ids"]):
            batch.update(row_numbers(features))
        return batch

    def torch_call(self, features: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        tokenizer = self.pair_tokenizer
        examples = [tokenizer.read(row) for row in features]
        pairs = [tokenizer.tokenize(example) for example in examples]
        self._warn_of_untaught_text(examples, pairs)
        batch = Padding(tokenizer).pad(pairs) | example_fields(examples) | row_numbers(features)
        if tokenizer.run.needs_examples:
            batch[EXAMPLES] = pack_examples(examples)
        return batch

    def _warn_of_untaught_text(self, examples: Sequence[Example], pairs: Sequence[TokenizedPair]) -> None:
        """The trainer finds these cases before it starts, and splits such rows. A collator can do neither."""
        has_context = any(example.privileged_context for example in examples)
        self._has_met_context |= has_context
        if self.use_privileged_context and not self._has_met_context:
            warnings.warn(
                f"no row so far has text in a column {self.privileged_context_column!r}, so the teacher "
                "reads no context. Name the column with privileged_context_column",
                stacklevel=4,
            )
        for example, pair in zip(examples, pairs, strict=True):
            is_context_late = example.privileged_context and not self.completion_only_loss
            if example.has_earlier_turns_to_teach and (is_context_late or pair.unread_tokens):
                warnings.warn(
                    "a conversation's earlier answers are taught without the teacher's context, or without "
                    "their reasoning. Give each answer a row of its own, and set completion_only_loss",
                    stacklevel=4,
                )

    def with_completions(
        self,
        batch: Tensors,
        completions: Sequence[Sequence[int] | None],
        *,
        sampled_by: str = "student",
        reader_max_length: int | None = None,
    ) -> dict[str, Any]:
        """A copy of `batch` with sampled completions in place of the data's. Other fields are kept.

        Args:
            completions: For each row, the ids that followed its `prompts`, or None to leave the row as
                it is. Whatever follows the first stop token is dropped, and so is padding at the end.
            sampled_by: "student" or "teacher". That model keeps its ids, and the other reads their text,
                as far as `max_length` allows.
            reader_max_length: The most positions that the other model can read.
        """
        if sampled_by not in PREFIXES:
            raise ValueError(f"sampled_by must be 'student' or 'teacher', got {sampled_by!r}")
        if len(completions) != len(batch["input_ids"]):
            raise ValueError(f"got {len(completions)} completions for {len(batch['input_ids'])} rows")
        pairs, writer = unpad_pairs(batch), list(PREFIXES).index(sampled_by)
        vocabulary = self.pair_tokenizer.encoders[writer].vocabulary
        samples = {
            row: torch.as_tensor(ids).tolist() for row, ids in enumerate(completions) if ids is not None
        }
        _refuse_prompts(samples, batch[PREFIXES[sampled_by] + "prompts"], vocabulary.conversational)
        for row, ids in samples.items():
            pairs[row] = self.pair_tokenizer.append_sampled_ids(
                pairs[row], vocabulary.without_padding(ids), writer, reader_max_length
            )
        padded, device = Padding(self.pair_tokenizer).pad(pairs), batch["input_ids"].device
        return {**batch, **{key: values.to(device) for key, values in padded.items() if "prompt" not in key}}


def _refuse_prompts(samples: Mapping[int, list[int]], prompts: Tensor, is_chat: bool) -> None:
    """Refuses `samples` that all begin with their padded `prompts`, as `generate` returns them."""
    width = prompts.shape[1]
    # One sample may well repeat a raw prompt.
    are_telling = len(samples) > 1 or (is_chat and bool(samples))
    if width and are_telling and all(ids[:width] == prompts[row].tolist() for row, ids in samples.items()):
        raise ValueError(
            f"every completion begins with its prompt. Pass only the new ids, as in output[:, {width}:]"
        )


class Padding:
    """Pads the ids of a student and one teacher. Unlike their tokenizer, it is small enough to send along."""

    def __init__(self, tokenizer: PairTokenizer) -> None:
        self._student_id, self._teacher_id = (encoder.pad_id for encoder in tokenizer.encoders)
        self._multiple = tokenizer.options.pad_to_multiple_of

    def pad(self, pairs: Sequence[TokenizedPair]) -> dict[str, Any]:
        """Returns both models' tensors and the flags, under `GOLDCollator`'s keys."""
        return {
            **self._pad_side([pair.student for pair in pairs], self._student_id, PREFIXES["student"]),
            **self._pad_side([pair.teacher for pair in pairs], self._teacher_id, PREFIXES["teacher"]),
            **{flag: torch.tensor([getattr(pair, flag) for pair in pairs]) for flag in FLAGS},
        }

    def _pad_side(self, rows: Sequence[Tokenized], pad_id: int, prefix: str) -> dict[str, Tensor]:
        # On the right, so that positions are correct without position ids.
        ids, multiple = [row.ids for row in rows], self._multiple
        return {
            f"{prefix}input_ids": pad(ids, pad_id, multiple=multiple),
            f"{prefix}attention_mask": pad([[1] * len(row) for row in ids], 0, multiple=multiple),
            f"{prefix}labels": pad([row.labels for row in rows], IGNORE_INDEX, multiple=multiple),
            **pad_prompts([row.prompt for row in rows], pad_id, prefix),
        }


def unpad_pairs(batch: Tensors) -> list[TokenizedPair]:
    """The reverse of `Padding.pad`. A flag that `batch` lacks is off."""
    students, teachers = (
        list(map(Tokenized, unpad_prompts(batch, prefix), unpad_turns(batch, prefix)))
        for prefix in PREFIXES.values()
    )
    flags = {flag: batch[flag].tolist() for flag in FLAGS if flag in batch}
    return [
        TokenizedPair(student, teacher, **{flag: values[row] for flag, values in flags.items()})
        for row, (student, teacher) in enumerate(zip(students, teachers, strict=True))
    ]


def example_fields(examples: Sequence[Example]) -> dict[str, Any]:
    """Returns the fields of a batch that depend on no model: the rows' weights, and any images."""
    found: dict[str, Any] = {"weight": torch.tensor([example.weight for example in examples])}
    if any(example.images for example in examples):
        found[IMAGES] = RowImages([example.images for example in examples])
    return found


def pack_examples(examples: Sequence[Example]) -> Tensor:
    """Returns a row of bytes for each example, which stays with its ids whatever a user's code does."""
    rows = [torch.frombuffer(bytearray(pickle.dumps(example)), dtype=torch.uint8) for example in examples]
    return pad_sequence(rows, batch_first=True)


def unpack_examples(packed: Tensor) -> list[Example]:
    # pickle stops at the end of an object, and so ignores the padding.
    return [pickle.loads(row.numpy().tobytes()) for row in packed]
