"""Builds the batch that both models read."""

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers.data.data_collator import DataCollatorMixin

from gold.data import truncation
from gold.data.batch import (
    PREFIXES,
    Batch,
    NumberedRow,
    pad_prompts,
    pad_turns,
    row_numbers,
    unpad_prompts,
    unpad_turns,
)
from gold.data.context import Reading
from gold.data.encoder import Encoder
from gold.data.episode import Episode
from gold.data.images import open_image
from gold.data.pixels import IMAGES, RowImages
from gold.data.rows import read_row
from gold.data.samples import must_open, transcribe
from gold.data.turns import Encoded, EncodedTurn, Turns, shared_turns
from gold.options.context import ContextOptions
from gold.options.data import ColumnOptions
from gold.options.fields import require_at_least, require_one_of
from gold.tokens.aligner import Aligner


class Run(NamedTuple):
    """What a collator is told by the run that it joins, which may be made later than it."""

    positions: Sequence[int | None] = (None, None)
    """The most that each model can read. Images and the teacher's context may take it past `max_length`."""
    with_tools: Callable[[Episode], Episode] | None = None
    has_checked_images: bool = False
    """Whether the run knows that some model reads them. It may be another of several teachers."""


class GOLDCollator(ColumnOptions, DataCollatorMixin):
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

    return_tensors = "pt"
    _run = Run()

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
        self.check_context_options()
        require_at_least(self, 2, "max_length")
        require_at_least(self, 1, "max_completion_length", "pad_to_multiple_of")
        require_one_of(self, "truncation_mode", "keep_start", "keep_end")
        require_one_of(self, "reasoning", None, "keep", "drop")
        self._encoders = [Encoder(side, reasoning == "drop") for side in (aligner.student, aligner.teacher)]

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
        if len(features) == len(batch["input_ids"]):
            batch.update(row_numbers(features))
        return batch

    def torch_call(self, features: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return self._collate(list(map(self._read, features)))

    def _read(self, row: Mapping[str, Any]) -> Episode:
        episode = read_row(row, self)
        if isinstance(row, NumberedRow) and row.excerpt is not None:
            episode = row.excerpt.of(episode)
        if episode.images:
            try:
                episode = replace(episode, images=tuple(open_image(each, self) for each in episode.images))
            except ValueError as error:
                raise ValueError(
                    f"{f'row {row.number}' if isinstance(row, NumberedRow) else 'a row'}: {error}"
                ) from None
        return episode if self._run.with_tools is None else self._run.with_tools(episode)

    def _collate(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        is_blind = not (
            self._run.has_checked_images or any(side.vocabulary.processor for side in self._encoders)
        )
        if is_blind and any(each.images for each in episodes):
            raise ValueError(
                "a row has an image, but neither model reads images. Give the Aligner their processors"
            )
        return self._encode(episodes) | self._images(episodes)

    def _images(self, episodes: Sequence[Episode]) -> dict[str, RowImages]:
        rows = [episode.images for episode in episodes]
        return {IMAGES: RowImages(rows)} if any(rows) else {}

    def _readings(self, episode: Episode) -> list[Reading]:
        """The student's and the teacher's."""
        sides = zip(self._encoders, (ContextOptions(), self), self._run.positions, strict=True)
        episode = episode.shortened(self.max_length)
        return [
            Reading(encoder, episode, options, most, bool(self.completion_only_loss))
            for encoder, options, most in sides
        ]

    def _lost_tokens(self, episode: Episode) -> tuple[int, int]:
        """Counts the assistant's tokens that a template leaves out, and those scored before the context."""
        student, teacher = self._readings(episode)
        return student.encoded.unread + teacher.encoded.unread, teacher.tokens_before_context()

    def _encode(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        texts = list(map(self._readings, episodes))
        loops = list(map(_sampled_turns, episodes))
        encoded = [
            [loop or student.encoded, teacher.encoded]
            for loop, (student, teacher) in zip(loops, texts, strict=True)
        ]
        prompts, whole = [[side.prompt for side in row] for row in encoded], list(map(shared_turns, encoded))
        for loop, turns in zip(loops, whole, strict=True):
            if loop and len(turns) < len(loop.turns):
                warnings.warn(
                    "the teacher's template cannot write some turns of a tool loop, which are not taught",
                    stacklevel=1,
                )
        rows = list(map(self._truncate, whole, texts, loops))
        kept = [
            pair if loop else self._leave_room(pair, text)
            for loop, pair, text in zip(loops, prompts, texts, strict=True)
        ]
        batch = self._pad([list(zip(*turns, strict=True)) for turns in rows])
        for side, (encoder, prefix) in enumerate(zip(self._encoders, PREFIXES.values(), strict=True)):
            batch |= pad_prompts([row[side] for row in kept], encoder.pad_id, prefix)
        fields = {
            "weight": [episode.weight for episode in episodes],
            "has_completion": [
                episode.completion is not None or bool(turns[0][0].completion)
                for episode, turns in zip(episodes, whole, strict=True)
            ],
            "conversational": [episode.conversational for episode in episodes],
            "on_policy": [episode.sampled_by == "student" for episode in episodes],
            "truncated": [
                list(map(tuple, new)) != list(map(tuple, old))
                or bool(each.sample and each.sample.is_truncated)
                for each, new, old in zip(episodes, rows, whole, strict=True)
            ],
            "prompt_truncated": list(map(operator.ne, kept, prompts)),
            "must_reason": [
                bool(loop) and must_open(self._encoders, pair, self.reasoning == "keep")
                for loop, pair in zip(loops, prompts, strict=True)
            ],
            "unread_tokens": [student.unread for student, _ in encoded],
        }
        return batch | {name: torch.tensor(values) for name, values in fields.items()}

    def with_completions(
        self,
        batch: Batch,
        completions: Sequence[Sequence[int] | None],
        *,
        sampled_by: str = "student",
        reader_max_length: int | None = None,
    ) -> dict[str, Any]:
        """A copy of `batch` with sampled completions in place of the data's. Other fields are kept.

        Args:
            completions: For each row, the ids that followed its `prompts`, or None to leave the row as
                it is. Whatever follows the first stop token is dropped.
            sampled_by: "student" or "teacher". That model keeps its ids, and the other reads their text,
                as far as `max_length` allows.
            reader_max_length: The most positions that the other model can read.
        """
        if sampled_by not in PREFIXES:
            raise ValueError(f"sampled_by must be 'student' or 'teacher', got {sampled_by!r}")
        if len(completions) != len(batch["input_ids"]):
            raise ValueError(f"got {len(completions)} completions for {len(batch['input_ids'])} rows")
        writer = list(PREFIXES).index(sampled_by)
        reader = 1 - writer
        prompts = [unpad_prompts(batch, prefix) for prefix in PREFIXES.values()]
        rows = [list(row) for row in zip(*(unpad_turns(batch, p) for p in PREFIXES.values()), strict=True)]
        flags = {name: batch[name].tolist() for name in ("has_completion", "on_policy", "truncated")}
        for name in ("must_reason", "unread_tokens"):
            flags[name] = batch.get(name, torch.zeros_like(batch["on_policy"])).tolist()
        conversational, prompt_truncated = (
            batch["conversational"].tolist(),
            batch["prompt_truncated"].tolist(),
        )
        for row, ids in enumerate(completions):
            if ids is None:
                continue
            ids, pair = torch.as_tensor(ids).tolist(), [side[row] for side in prompts]
            turn = transcribe(
                ids, writer, self._encoders, pair, conversational[row], self.aligner.shares_vocabulary
            )
            encoder, whole = self._encoders[reader], turn[reader]
            if reader_max_length is not None:
                turn[reader] = truncation.keep_completion(turn[reader], encoder, reader_max_length)
            if (limit := self.max_length) is not None:
                if (reader and self.has_teacher_context) or encoder.vocabulary.processor is not None:
                    limit += len(pair[reader])
                    limit = min(limit, self._run.positions[reader] or limit)
                turn[reader] = truncation.keep_context(turn[reader], encoder, limit)
            rows[row] = [[side] for side in turn]
            stopped = self._encoders[writer].vocabulary.split_at_stop(ids)[1]
            flags["has_completion"][row] = True
            flags["on_policy"][row] = sampled_by == "student"
            flags["must_reason"][row] = (
                not writer
                and conversational[row]
                and must_open(self._encoders, pair, self.reasoning == "keep")
            )
            flags["unread_tokens"][row] = 0
            flags["truncated"][row] = prompt_truncated[row] or not stopped or turn[reader] != whole
        changes = self._pad(rows) | {name: torch.tensor(values) for name, values in flags.items()}
        return {**batch, **{name: values.to(batch["input_ids"].device) for name, values in changes.items()}}

    def _writer(self, name: str) -> tuple[str, Encoder]:
        """The prefix of the keys, and the encoder, of a model that `with_completions` knows by `name`."""
        return PREFIXES[name], self._encoders[list(PREFIXES).index(name)]

    def _choose_writers(self, batch: Batch, role: str) -> list[str | None]:
        """For each row, the name of the model that samples when it is the turn of `role`, if any can."""
        return [role] * len(batch["input_ids"])

    def _truncate(self, turns: Turns, texts: Sequence[Reading], loop: Encoded | None) -> Turns:
        sides = list(zip(*turns, strict=True))
        if (limit := self.max_length) is None or max(map(_length, sides)) <= limit:
            return turns
        asides = [text.set_aside(side, limit) for text, side in zip(texts, sides, strict=True)]
        shown, limits = (
            list(zip(*(aside.turns for aside in asides), strict=True)),
            [aside.limit for aside in asides],
        )
        if loop:
            # Every sampled turn is to be scored, however long the teacher's format makes it.
            (context, first), *later = asides[1].turns
            context = self._encoders[1].keep_end(context, max(limits[1] - self._reserve(limit), 1))
            shown = list(zip(asides[0].turns, [EncodedTurn(context, first), *later], strict=True))
            limits[1] = asides[1].most
        if keeps_end := self.truncation_mode == "keep_end" and not loop:
            kept = truncation.keep_end(shown, self._encoders, self.aligner, limits)
        else:
            kept = truncation.keep_start(shown, self._encoders, self.aligner, limits, self._reserve(limit))
        restored = [
            aside.restore(
                side,
                _length(aside.turns) - _length(side)
                if keeps_end
                else len(aside.turns[0].context) - len(side[0].context),
            )
            for aside, side in zip(asides, zip(*kept, strict=True), strict=True)
        ]
        return list(zip(*restored, strict=True))

    def _leave_room(self, prompts: list[list[int]], texts: Sequence[Reading]) -> list[list[int]]:
        if (limit := self.max_length) is None:
            return prompts
        return [text.prompt(limit, self._reserve(limit)) for text in texts]

    def _reserve(self, max_length: int) -> int:
        """The room that a prompt must leave for its completion."""
        return self.max_completion_length if self.max_completion_length < max_length else max_length // 2

    def _pad(self, rows: Sequence[Sequence[Sequence[EncodedTurn]]]) -> dict[str, torch.Tensor]:
        """Each row holds the student's turns and the teacher's."""
        batch: dict[str, torch.Tensor] = {}
        for side, (encoder, prefix) in enumerate(zip(self._encoders, PREFIXES.values(), strict=True)):
            batch |= pad_turns([row[side] for row in rows], encoder.pad_id, prefix, self.pad_to_multiple_of)
        return batch


def _sampled_turns(episode: Episode) -> Encoded | None:
    return episode.sample.turns if episode.sample and episode.sampled_by == "student" else None


def _length(turns: Sequence[EncodedTurn]) -> int:
    return sum(len(part) for turn in turns for part in turn)
