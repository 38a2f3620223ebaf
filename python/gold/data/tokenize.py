"""Turns an example into ids for the student and its teachers, cut to the length that they may read."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gold.data import truncation
from gold.data.context import Reading
from gold.data.encoder import Encoder
from gold.data.example import Encoded, EncodedTurn, Example, Turns, shared_turns
from gold.data.images import open_image, without_images
from gold.data.routing import Router
from gold.data.rows import read_row
from gold.data.samples import must_open, transcribe
from gold.data.tensors import IGNORE_INDEX, NumberedRow
from gold.options.data import ColumnOptions, ContextOptions
from gold.tokens.aligner import Aligner

STUDENT, TEACHER = 0, 1
"""The places of the two models in a pair."""
_LEAST_ROOM_AFTER_A_CONTEXT = 64


class Tokenized(NamedTuple):
    """One model's ids for an example."""

    prompt: list[int]
    """What the model would generate from. It leaves room for a completion."""
    turns: Sequence[EncodedTurn]
    """What the model reads for the loss: each supervised completion, after its context."""

    @property
    def ids(self) -> list[int]:
        return [id for context, completion in self.turns for id in context + completion]

    @property
    def labels(self) -> list[int]:
        return [id for context, completion in self.turns for id in [IGNORE_INDEX] * len(context) + completion]

    @property
    def is_supervised(self) -> bool:
        return any(turn.completion for turn in self.turns)

    @property
    def last_turn(self) -> EncodedTurn:
        """The last completion, with all that comes before it as its context."""
        ids, completion = self.ids, self.turns[-1].completion
        return EncodedTurn(ids[: len(ids) - len(completion)], completion)

    def unsupervised(self) -> "Tokenized":
        """Returns the same ids, all as context."""
        return Tokenized(self.prompt, [EncodedTurn(self.ids, [])])


class TokenizedPair(NamedTuple):
    """An example as the student and one teacher read it.

    The flags have the names of `GOLDCollator`'s keys.
    """

    student: Tokenized
    teacher: Tokenized
    has_completion: bool = False
    conversational: bool = False
    on_policy: bool = False
    truncated: bool = False
    prompt_truncated: bool = False
    must_reason: bool = False
    unread_tokens: int = 0


class TokenizedExample(NamedTuple):
    """An example with its ids for every model of a run."""

    example: Example
    shares: Sequence[float]
    """Each teacher's share of the example. They add up to 1."""
    pairs: Sequence[TokenizedPair | None]
    """For each teacher. None if it has no share."""

    @property
    def student(self) -> Tokenized:
        """The student's ids.

        Two teachers may have a long row cut at different places: this is the longest.
        """
        versions = [pair.student for pair in self.pairs if pair is not None]
        if len(versions) == 1:
            return versions[0]
        return max(versions, key=lambda version: (version.is_supervised, len(version.ids)))

    @property
    def has_completion(self) -> bool:
        return any(pair.has_completion for pair in self.pairs if pair is not None)

    def prompt(self, teacher: int | None) -> list[int]:
        """Returns the prompt of the teacher with that index, or with None the student's."""
        if teacher is None:
            return self.student.prompt
        pair = self.pairs[teacher]
        assert pair is not None, "a teacher writes only for rows that it has a share of"
        return pair.teacher.prompt


class TokenizeOptions(ColumnOptions):
    """The options that a `PairTokenizer` reads. `GOLDCollator` has them."""

    max_length: int | None
    max_completion_length: int
    truncation_mode: str
    pad_to_multiple_of: int | None
    completion_only_loss: bool | None
    reasoning: str | None


class RunFacts(NamedTuple):
    """What a tokenizer learns only when it joins a run."""

    context_lengths: Sequence[int | None] = (None, None)
    """The most that each model can read. Images and the teacher's context may take it past `max_length`."""
    add_tools: Callable[[Example], Example] | None = None
    has_checked_images: bool = False
    """Whether the run knows that some model reads them. It may be another of several teachers."""
    needs_examples: bool = False
    """Whether rewards, tools, a store or varied prompts need each row's example, and not only its ids."""
    readable: int | None = None
    """Set if a prompt that fits `max_length` stays whole. Its answer then ends at this length."""


class PairTokenizer:
    """Tokenizes for the student and one teacher.

    Each model's ids are its own, and only their cuts are shared.
    """

    def __init__(self, aligner: Aligner, options: TokenizeOptions) -> None:
        self.aligner, self.options = aligner, options
        self.run = RunFacts()
        drops_reasoning = options.reasoning == "drop"
        self.encoders = [Encoder(side, drops_reasoning) for side in (aligner.student, aligner.teacher)]

    def set_empty_reasoning_apart(self, is_taught: bool) -> None:
        """Keeps an empty think block that the student's prompt lacks from teachers and users' functions.

        If it `is_taught`, it is a part of the student's answers, for its template to dictate.
        """
        student, teacher, drops = self.aligner.student, self.aligner.teacher, self.options.reasoning == "drop"
        self.encoders = [
            Encoder(student, drops, ignores_empty_reasoning=True, teaches_empty_reasoning=is_taught),
            Encoder(teacher, drops, ignores_empty_reasoning=True),
        ]

    def read(self, row: Mapping[str, Any]) -> Example:
        """Returns the example that a row of the data stands for, with its images opened."""
        example = read_row(row, self.options)
        if isinstance(row, NumberedRow):
            example = replace(example, number=row.number)
            if row.excerpt is not None:
                example = row.excerpt.of(example)
        example = self.with_opened_images(example)
        return example if self.run.add_tools is None else self.run.add_tools(example)

    def tokenize(self, example: Example) -> TokenizedPair:
        """Tokenizes the example's text. Of a tool loop, the student keeps the ids that it sampled."""
        readings = self._readings(example)
        loop = example.sample.turns if example.sample and example.sampled_by == "student" else None
        encoded = [loop or readings[STUDENT].encoded, readings[TEACHER].encoded]
        whole = shared_turns(encoded)
        if loop and len(whole) < len(loop.turns):
            warnings.warn(
                "the teacher's template cannot write some turns of a tool loop, which are not taught",
                stacklevel=1,
            )
        kept = self._truncate(whole, readings, loop)
        prompts = whole_prompts = [side.prompt for side in encoded]
        if self.options.max_length is not None and not loop:
            prompts = self._prompts(readings, self.options.max_length)
        is_cut = list(map(tuple, kept)) != list(map(tuple, whole))
        return TokenizedPair(
            student=Tokenized(prompts[STUDENT], [turn[STUDENT] for turn in kept]),
            teacher=Tokenized(prompts[TEACHER], [turn[TEACHER] for turn in kept]),
            has_completion=example.completion is not None or bool(whole[0][STUDENT].completion),
            conversational=example.conversational,
            on_policy=example.sampled_by == "student",
            truncated=is_cut or bool(example.sample and example.sample.is_truncated),
            prompt_truncated=prompts != whole_prompts,
            must_reason=bool(loop) and self._must_reason(whole_prompts),
            unread_tokens=encoded[STUDENT].unread,
        )

    def _prompts(self, readings: Sequence[Reading], max_length: int) -> list[list[int]]:
        prompts = []
        for side, reading in enumerate(readings):
            whole, room = reading.encoded.prompt, self.room_after(reading.encoded.prompt, side)
            is_kept = room is not None and len(whole) < max_length
            if room is not None and self._has_context(side):
                # A teacher's context is cut sooner than its answer would be.
                is_kept = room >= min(_LEAST_ROOM_AFTER_A_CONTEXT, self.completion_room)
            prompts.append(whole if is_kept else reading.prompt(max_length, self.completion_room))
        return prompts

    def _has_context(self, side: int) -> bool:
        return side == TEACHER and self.options.has_teacher_context

    def room_after(self, prompt: Sequence[int], side: int) -> int | None:
        """The tokens that may follow a prompt of that model's. None in a run whose prompts make room."""
        limit = self.run.readable
        if limit is None:
            return None
        if self._has_context(side):
            # It does not count against `max_length`.
            limit = self.run.context_lengths[TEACHER] or limit + len(prompt)
        return limit - len(prompt)

    def append_sampled_ids(
        self, pair: TokenizedPair, ids: list[int], writer: int, reader_max_length: int | None = None
    ) -> TokenizedPair:
        """Returns `pair` with the `ids` that `writer`, STUDENT or TEACHER, sampled after its prompt.

        The writer keeps its ids. The other model reads their text, as far as it has room.
        """
        reader, prompts = 1 - writer, [pair.student.prompt, pair.teacher.prompt]
        turns = transcribe(
            ids, writer, self.encoders, prompts, pair.conversational, self.aligner.shares_vocabulary
        )
        encoder, uncut = self.encoders[reader], turns[reader]
        if reader_max_length is not None:
            turns[reader] = truncation.keep_completion(turns[reader], encoder, reader_max_length)
        limit = self.options.max_length
        if limit is not None:
            has_context = reader == TEACHER and self.options.has_teacher_context
            if has_context or encoder.vocabulary.processor is not None:
                # Neither a teacher's own context nor an image counts against `max_length`.
                limit += len(prompts[reader])
                limit = min(limit, self.run.context_lengths[reader] or limit)
            turns[reader] = truncation.keep_context(turns[reader], encoder, limit)
        _, stop = self.encoders[writer].vocabulary.split_at_stop(ids)
        return pair._replace(
            student=Tokenized(prompts[STUDENT], [turns[STUDENT]]),
            teacher=Tokenized(prompts[TEACHER], [turns[TEACHER]]),
            has_completion=True,
            on_policy=writer == STUDENT,
            truncated=pair.prompt_truncated or not stop or turns[reader] != uncut,
            must_reason=writer == STUDENT and pair.conversational and self._must_reason(prompts),
            unread_tokens=0,
        )

    def first_prompt_length(self, example: Example) -> int:
        """The most tokens that either model reads before the first that is taught, if nothing is cut."""
        plain = without_images(example.shortened(self.options.max_length))
        encoded = [encoder.encode(plain) for encoder in self.encoders]
        return max(len(next((turn.context for turn in each.turns.values()), each.prompt)) for each in encoded)

    def lost_tokens(self, example: Example) -> tuple[int, int]:
        """Counts the assistant's tokens that a template leaves out, and those scored before the context."""
        student, teacher = self._readings(example)
        return student.encoded.unread + teacher.encoded.unread, teacher.tokens_before_context()

    @property
    def completion_room(self) -> int:
        """The tokens that a prompt must leave for its completion."""
        wanted, limit = self.options.max_completion_length, self.options.max_length
        return wanted if limit is None or wanted < limit else limit // 2

    def with_opened_images(self, example: Example) -> Example:
        if not example.images:
            return example
        try:
            images = tuple(open_image(image, self.options) for image in example.images)
        except ValueError as error:
            place = "a row" if example.number is None else f"row {example.number}"
            raise ValueError(f"{place}: {error}") from None
        if not (self.run.has_checked_images or any(side.vocabulary.processor for side in self.encoders)):
            raise ValueError(
                "a row has an image, but neither model reads images. Give the Aligner their processors"
            )
        return replace(example, images=images)

    def _readings(self, example: Example) -> list[Reading]:
        """Returns the student's reading, and the teacher's, which has its own context."""
        example, options = example.shortened(self.options.max_length), self.options
        example = example.with_context_for(self.run.context_lengths[TEACHER])
        sides = zip(self.encoders, (ContextOptions(), options), self.run.context_lengths, strict=True)
        return [
            Reading(encoder, example, context, most, bool(options.completion_only_loss))
            for encoder, context, most in sides
        ]

    def _must_reason(self, prompts: Sequence[list[int]]) -> bool:
        return must_open(self.encoders, prompts, self.options.reasoning in ("keep", "keep_unfinished"))

    def _truncate(self, turns: Turns, readings: Sequence[Reading], loop: Encoded | None) -> Turns:
        """Cuts a row to `max_length`. Images and the teacher's context are set aside meanwhile, and stay."""
        sides, limit = list(zip(*turns, strict=True)), self.options.max_length
        if limit is None or max(map(_length, sides)) <= limit:
            return turns
        asides = [reading.set_aside(side, limit) for reading, side in zip(readings, sides, strict=True)]
        student_turns, teacher_turns = (aside.turns for aside in asides)
        limits = [aside.limit for aside in asides]
        if loop:
            # Every sampled turn is to be scored, however long the teacher's format makes it.
            (context, first), *later = teacher_turns
            context = self.encoders[TEACHER].keep_end(context, max(limits[TEACHER] - self.completion_room, 1))
            teacher_turns, limits[TEACHER] = [EncodedTurn(context, first), *later], asides[TEACHER].most
        shown = list(zip(student_turns, teacher_turns, strict=True))
        keeps_end = self.options.truncation_mode == "keep_end" and not loop
        if keeps_end:
            kept = truncation.keep_end(shown, self.encoders, self.aligner, limits)
        else:
            kept = truncation.keep_start(shown, self.encoders, self.aligner, limits, self.completion_room)
        restored = []
        for aside, side in zip(asides, zip(*kept, strict=True), strict=True):
            if keeps_end:
                dropped = _length(aside.turns) - _length(side)
            else:
                dropped = len(aside.turns[0].context) - len(side[0].context)
            restored.append(aside.restore(side, dropped))
        return list(zip(*restored, strict=True))


def _length(turns: Sequence[EncodedTurn]) -> int:
    return sum(len(turn.context) + len(turn.completion) for turn in turns)


@dataclass(frozen=True)
class ExampleTokenizer:
    """Tokenizes for a run: each example for the student, and for those teachers that have a share of it."""

    pairs: Sequence[PairTokenizer]
    """One for each teacher."""
    router: Router = field(default_factory=Router)

    @property
    def options(self) -> TokenizeOptions:
        """The run's options. The teachers' differ only in their own contexts."""
        return self.pairs[0].options

    def encoder(self, teacher: int | None) -> Encoder:
        """Returns the encoder of the teacher with that index, or with None the student's."""
        return self.pairs[0].encoders[STUDENT] if teacher is None else self.pairs[teacher].encoders[TEACHER]

    def tokenize_rows(self, rows: Sequence[Mapping[str, Any]]) -> list[TokenizedExample]:
        """Reads rows of the data, and tokenizes them."""
        return [self.tokenize(self.pairs[0].read(row)) for row in rows]

    def tokenize_unopened(self, example: Example) -> TokenizedExample:
        """For an example whose images are as the data gives them. Many such can be kept in memory."""
        return self.tokenize(self.pairs[0].with_opened_images(example))

    def tokenize(self, example: Example) -> TokenizedExample:
        shares = self.router.shares(example)
        pairs = [
            each.tokenize(example) if share else None for each, share in zip(self.pairs, shares, strict=True)
        ]
        return TokenizedExample(example, shares, pairs)

    def tokenize_sample(self, row: TokenizedExample, finished: Example) -> TokenizedExample:
        """Returns the ids of `finished`, which is the row's example with a sampled completion."""
        sample = finished.sample
        assert sample is not None
        if finished.is_tool_loop:
            # Several turns need the templates again, and an environment may have changed the prompt.
            return self.tokenize(finished)
        if sample.teacher is None:
            pairs = [
                pair and tokenizer.append_sampled_ids(pair, sample.ids, STUDENT)
                for tokenizer, pair in zip(self.pairs, row.pairs, strict=True)
            ]
        else:
            pairs = self._with_teachers_sample(row, sample.ids, sample.teacher)
        return TokenizedExample(finished, row.shares, pairs)

    def _with_teachers_sample(
        self, row: TokenizedExample, ids: list[int], teacher_index: int
    ) -> list[TokenizedPair | None]:
        """The student reads the writer's text, and the row's other teachers read the student's ids for it."""
        unwritten = row.pairs[teacher_index]
        assert unwritten is not None
        written = self.pairs[teacher_index].append_sampled_ids(unwritten, ids, TEACHER)
        context, completion = written.student.last_turn
        # An empty think block is the student's template's, and none of the writer's text.
        encoder = self.encoder(None)
        block = encoder.vocabulary.empty_block_length(completion) if encoder.teaches_empty_reasoning else 0
        pairs = list(row.pairs)
        for index, pair in enumerate(row.pairs):
            if index == teacher_index:
                pairs[index] = written
            elif pair is not None:
                asked = pair._replace(student=Tokenized(context + completion[:block], []))
                told = self.pairs[index].append_sampled_ids(asked, completion[block:], STUDENT)
                student = Tokenized(pair.student.prompt, [EncodedTurn(context, completion)])
                pairs[index] = told._replace(student=student, on_policy=False, must_reason=False)
        return pairs
