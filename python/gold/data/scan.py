"""Looks over the data before any model loads, and leaves out the rows that cannot be used."""

import hashlib
import heapq
import warnings
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import compress, islice
from string import ascii_letters
from typing import Any
from uuid import UUID

import numpy as np
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm

from gold.data.example import Example, Excerpt, Parts, read_parts
from gold.data.images import (
    DeadLinkError,
    fingerprint,
    open_image,
    unread_image_columns,
)
from gold.data.layout import (
    MOST_INSTRUCTIONS,
    Layout,
    other_columns,
    split_marks,
    why_a_passage_is_unread,
    why_prompts_lack_their_input,
)
from gold.data.lineage import Seen
from gold.data.messages import RefusedRowError, RejectedAnswerError, typed_rows
from gold.data.rows import TEACHER_ID, downloading_ahead, usable_examples
from gold.data.stored import SCORE_COLUMNS, TEACHER_COLUMN, has_added_prompt
from gold.data.validators import RowValidator
from gold.data.variation import can_vary
from gold.options.data import COLUMN_FIELDS, ColumnOptions, ContextOptions
from gold.types import RowSource

STREAM_PREVIEW = 256
_VALUES = (str, int, float, date, time, timedelta, Decimal, UUID, bytes, np.generic, np.ndarray)
# Checkpoints hold the fingerprint, so these two lists are fixed.
_FINGERPRINTED_VALUES = (str, int, float)
_FINGERPRINTED = (
    "prompt",
    "completion",
    "last_turn",
    "prompt_turns",
    "template_options",
    "weight",
    "columns",
)
_CONTEXT_COLUMN = ContextOptions.privileged_context_column
_SHOWN = 10
_LONGEST = 8
_WORD_BYTES, _NON_ASCII_BYTES = f"{ascii_letters} ".encode(), bytes(range(128, 256))
_MOST_OTHER_COLUMNS = 64
_COUNTED_PROMPTS = 1024


class LongestRows:
    """The few rows that may have the most tokens, found without a tokenizer.

    Bytes would miss a row of numbers, and the guess at tokens a row of prose beside ruled tables.
    """

    def __init__(self) -> None:
        self._by_bytes: list[tuple[int, int]] = []
        self._by_tokens: list[tuple[int, int]] = []

    def see(self, text: bytes, index: int) -> None:
        for heap, size in ((self._by_bytes, len(text)), (self._by_tokens, _likely_tokens(text))):
            heapq.heappush(heap, (size, index))
            if len(heap) > _LONGEST:
                heapq.heappop(heap)

    @property
    def indices(self) -> set[int]:
        return {index for _, index in self._by_bytes + self._by_tokens}


def _likely_tokens(text: bytes) -> int:
    """Four bytes of English words make a token, two of other scripts, and one of digits and signs."""
    rest = text.translate(None, _WORD_BYTES)
    signs = len(rest.translate(None, _NON_ASCII_BYTES))
    return (len(text) - len(rest)) // 4 + (len(rest) - signs) // 2 + signs


@dataclass
class Scan:
    """What a data set holds. For a stream, what its first rows hold."""

    name: str
    usable: Sequence[int] = field(default_factory=lambda: array("q"))
    unusable: int = 0
    held_out: int = 0
    faults: list[str] = field(default_factory=list)
    """The places and causes of the first unusable rows."""
    conversations: int = 0
    texts: int = 0
    completions: int = 0
    last_answers: int = 0
    """Those of the `completions` that end on an answer, and not on a further question."""
    raw_prompts: int = 0
    stored_raw_prompts: int = 0
    reasoned: int = 0
    """Rows in which the assistant reasons."""
    scored: int = 0
    """Rows that come with a store's scores."""
    stored: int = 0
    """Rows of a store, with or without scores."""
    unfinished_thoughts: int = 0
    """Those of them that were cut off in their reasoning, before any answer."""
    source_columns: dict[str, str] = field(default_factory=dict)
    """The options that named the columns of a store's source."""
    added: int = 0
    """A store's rows whose prompt was written or varied, and which lack the data's other columns."""
    own_answers: int = 0
    """Rows with a prompt and an answer that no teacher is known to have written."""
    variable: int = 0
    """Rows whose prompt could be varied."""
    variable_prompts: set[int] = field(default_factory=set)
    """The checksums of the first distinct prompts of those."""
    weighted: int = 0
    """Rows with a weight above 0."""
    instructive: int = 0
    """Those of them whose answer is not empty."""
    longest_prompts: LongestRows = field(default_factory=LongestRows)
    longest_answers: LongestRows = field(default_factory=LongestRows)
    """Documents are in neither."""
    first_prompts: set[int] = field(default_factory=set)
    """The hashes of distinct prompts, until there are too many to be mere instructions."""
    rejected: int = 0
    """The unusable rows that the data itself marks as bad."""
    longest_document: int = 0
    """In bytes."""
    several_answers: "array[int]" = field(default_factory=lambda: array("q"))
    """The conversations with turns to teach before their last."""
    excerpts: dict[int, Sequence[Excerpt]] | None = None
    """By index, for each row that is taught in parts. None until they have been looked for."""
    fitting: Sequence[int] | None = None
    """The usable rows, without those whose prompt the models cannot read. None until they are sought."""
    seen: Seen | None = None
    """What the run's record keeps of the rows. None until that is first made."""
    unread: set[str] = field(default_factory=set)
    """Columns that gold knows, but that this run does not read."""
    unread_images: set[str] = field(default_factory=set)
    other_columns: set[str] = field(default_factory=set)
    """Those that gave a row no text."""
    other_columns_fingerprint: str = ""
    """Of the values in all rows' columns that gave no text, which rewards and environments may read."""
    split_marks: set[str] = field(default_factory=set)
    """The splits that a column `split` names. A row that names none counts as a training row."""
    turned_prompts: int = 0
    """Rows whose `prompt` column became a conversation."""
    has_rewritten_turns: bool = False
    """Whether the student's template has no place for some turns, such as those of tools."""
    num_image_rows: int = 0
    """Rows with images."""
    uncaptioned: Counter[str | None] = field(default_factory=Counter)
    """Those of them with no privileged context, by the id of each teacher that they learn from."""
    unassigned: int = 0
    """Rows with no `teacher_id`."""
    contexts: int = 0
    """Rows with a privileged context."""
    by_teacher: dict[str | None, "array[int]"] = field(default_factory=dict)
    """The usable rows that each teacher has a share of, by its id."""
    has_unread_rows: bool = False
    """Whether the rows are a stream that may go on after those that were scanned."""
    fingerprint: str = ""
    """Of the usable rows, with only the number of their images, since those may be moved."""
    images_fingerprint: str = ""
    """Of the content of their images."""
    fingerprint_with_paths: str = ""
    """Of the rows and their images' paths, by which the first release knew a run's data."""

    @property
    def unanswered(self) -> int:
        return self.conversations + self.texts - self.completions

    @property
    def has_few_prompts(self) -> bool:
        """Whether the prompts may be so few that they are only instructions. A store's were checked."""
        return len(self.first_prompts) <= MOST_INSTRUCTIONS and not self.stored

    def measure(self, example: Example, index: int) -> None:
        """Notes the row if it is among the longest, or has one of the first prompts."""
        answer = stable_text(example.last_turn or example.completion).encode(errors="replace")
        if example.is_document:
            self.longest_document = max(self.longest_document, len(answer))
            return
        prompt = stable_text([example.prompt, example.template_options]).encode(errors="replace")
        self.longest_prompts.see(prompt, index)
        self.longest_answers.see(answer, index)
        if len(self.first_prompts) <= MOST_INSTRUCTIONS:
            self.first_prompts.add(hash(prompt))

    def report(self) -> str:
        more = (
            f"\n  and {self.unusable - len(self.faults):,} more" if self.unusable > len(self.faults) else ""
        )
        count = f"{self.unusable:,} of {self.unusable + len(self.usable):,} rows of {self.name}"
        return f"{count} cannot be used:\n  " + "\n  ".join(self.faults) + more


def place(dataset: RowSource, name: str, index: int) -> str:
    return f"{name}[{index}]" + (f" ({dataset.place(index)})" if hasattr(dataset, "place") else "")


def scan_dataset(
    dataset: RowSource,
    name: str,
    validate: RowValidator,
    own_collator: bool,
    quiet: bool,
    held_out: Collection[int] = (),
) -> Scan:
    """With `own_collator` every row is kept, since that collator may read columns that gold does not know."""
    usable = array("q")
    digest, paths_digest, images_digest, others_digest = (hashlib.sha256() for _ in range(4))
    found, size = (
        Scan(name, usable, held_out=len(held_out)),
        len(dataset) if hasattr(dataset, "__len__") else None,
    )
    layout = Layout(validate.special_tokens, validate.columns)
    rows, dead_links = downloading_ahead(preview(dataset, name), validate.columns), 0
    for index, row in enumerate(tqdm(rows, f"Checking {name}", delay=2, total=size, disable=quiet)):
        if index in held_out:
            continue
        try:
            example = validate(row)
        except ValueError as error:
            if own_collator:
                usable.append(index)
                found.instructive += 1
                for each in (digest, paths_digest):
                    each.update(_fingerprinted(row))
                continue
            if isinstance(error, RefusedRowError):
                raise ValueError(f"{place(dataset, name, index)}: {error}") from None
            found.unusable += 1
            found.rejected += isinstance(error, RejectedAnswerError)
            dead_links += isinstance(error, DeadLinkError)
            if len(found.faults) < _SHOWN:
                found.faults.append(f"{place(dataset, name, index)}: {error}")
            continue
        usable.append(index)
        read = {name: getattr(example, name) for name in _FINGERPRINTED}
        if example.privileged_context:
            read["privileged_context"] = example.privileged_context
            found.contexts += 1
        if example.images:
            read["images"] = len(example.images)
            found.num_image_rows += 1
        for image in example.images:
            # An address has just been downloaded, so it too is known by its picture.
            images_digest.update(fingerprint(open_image(image, validate.columns)).encode())
        found.unread_images.update(unread_image_columns(example))
        if example.teacher_id and not validate.router.reads_teacher_id:
            found.unread.add(TEACHER_ID)
        is_context_unread = not validate.columns.use_privileged_context and _CONTEXT_COLUMN in example.row
        if is_context_unread and (isinstance(context := example.row[_CONTEXT_COLUMN], np.ndarray) or context):
            found.unread.add(_CONTEXT_COLUMN)
        if validate.router.reads_teacher_id:
            read["teacher_id"] = example.teacher_id
            found.unassigned += example.teacher_id is None
        teachers = list(compress(validate.router.ids, validate.router.shares(example)))
        for id in teachers:
            found.by_teacher.setdefault(id, array("q")).append(index)
        if example.images and not example.privileged_context:
            found.uncaptioned.update(teachers)
        if example.has_earlier_turns_to_teach:
            found.several_answers.append(index)
        text = _fingerprinted(read)
        digest.update(text)
        if example.images:
            text = _fingerprinted(read | {"images": list(map(fingerprint, example.images))})
        paths_digest.update(text)
        found.conversations += example.conversational
        found.texts += not example.conversational
        found.completions += example.completion is not None or example.has_earlier_answers
        found.last_answers += example.completion is not None
        found.raw_prompts += not (example.conversational or example.stored) and bool(example.prompt)
        found.stored_raw_prompts += bool(example.stored and example.prompt) and not example.conversational
        found.reasoned += has_reasoning(example)
        is_answered = example.completion is not None or example.has_earlier_answers
        found.own_answers += is_answered and not (example.is_document or example.is_by_teacher)
        found.scored += bool(example.stored and example.stored.teacher.top_k)
        found.stored += bool(example.stored)
        found.unfinished_thoughts += bool(example.stored) and is_unfinished_thought(example)
        if example.stored and example.stored.teacher.columns:
            named = example.stored.teacher.columns
            found.source_columns |= {name: str(named[name]) for name in COLUMN_FIELDS if name in named}
        found.added += has_added_prompt(example.row)
        if can_vary(example, validate.columns.prompt_rules, validate.router):
            found.variable += 1
            if len(found.variable_prompts) < _COUNTED_PROMPTS:
                found.variable_prompts.add(zlib.crc32(example.question.encode(errors="replace")))
        found.weighted += example.weight > 0
        is_empty = example.completion == "" and not example.last_turn
        found.instructive += own_collator or (example.weight > 0 and not is_empty)
        layout.see(example, index)
        found.turned_prompts += example.conversational and "prompt" in example.columns
        found.measure(example, index)
        others = other_columns(example)
        found.split_marks |= split_marks(others)
        if validate.reads_other_columns:
            others_digest.update(stable_text(others).encode(errors="replace"))
        if len(found.other_columns) < _MOST_OTHER_COLUMNS:
            found.other_columns.update(others)
    count = len(usable) + found.unusable + found.held_out
    found.has_unread_rows = isinstance(dataset, IterableDataset) and count == STREAM_PREVIEW
    found.has_rewritten_turns = validate.has_rewritten_turns
    found.other_columns_fingerprint = others_digest.hexdigest()[:16]
    found.fingerprint, found.images_fingerprint = digest.hexdigest()[:16], images_digest.hexdigest()[:16]
    found.fingerprint_with_paths = paths_digest.hexdigest()[:16]
    if not usable:
        raise ValueError(found.report() if found.unusable else f"{name} has no rows")
    if len(usable) > 1 and validate.columns.prompt_rules.is_strict:
        layout.check(name, partial(place, dataset, name))
    if dead_links > len(usable):
        raise ValueError(f"{found.report()}\nMost images did not download. Try again, or remove those rows")
    for column in sorted(found.unread_images):
        warnings.warn(
            f"no model sees the images in the column {column!r}. For that, name it `image`", stacklevel=2
        )
    # A stream reports its rows as they come.
    if found.unusable and not isinstance(dataset, IterableDataset):
        warnings.warn(found.report(), stacklevel=2)
    return found


def _fingerprinted(row: object) -> bytes:
    return stable_text(row, _FINGERPRINTED_VALUES).encode(errors="replace")


def refuse_prompts_without_input(
    rows: Iterable[Any], options: ColumnOptions, known: Collection[str] = ()
) -> None:
    """Refuses rows whose prompts are about a column that goes unread. Those in `known` have another use."""
    if options.use_privileged_context or options.dataset_prompt_field:
        return
    examples = usable_examples(islice(rows, STREAM_PREVIEW), options)
    fault = why_prompts_lack_their_input(examples, known)
    if fault:
        raise ValueError(f"{fault}. Otherwise set --dataset_prompt_field")
    fault = None if options.dataset_messages_field else why_a_passage_is_unread(examples, known)
    if fault:
        flag = "dataset_messages_field" if "messages" in examples[0].columns else "dataset_prompt_field"
        raise ValueError(f"{fault}. Otherwise set --{flag}")


def check_completion_field(options: ColumnOptions, has_completions: bool, columns: Iterable[str]) -> None:
    """Refuses a named column of answers that no row has. `columns` are those that the rows do have."""
    # Naming `completion` is also the way to have no other column read as the answer.
    if options.dataset_completion_field not in (None, "completion") and not has_completions:
        raise ValueError(
            f"no row has a completion in {options.dataset_completion_field!r}. Check "
            f"dataset_completion_field against the data's other columns: {sorted(columns)}"
        )


def check_contexts(scan: Scan, options: ContextOptions) -> None:
    rows = scan.conversations + scan.texts
    if not options.use_privileged_context or not rows:
        return
    column = options.privileged_context_column
    if not scan.contexts:
        raise ValueError(
            f"use_privileged_context is set, but no row of {scan.name} has text in a column {column!r}. "
            "Name the column with privileged_context_column"
        )
    if scan.contexts < rows:
        warnings.warn(
            f"{rows - scan.contexts:,} of {rows:,} rows of {scan.name} have nothing in {column!r}, so the "
            "teacher reads only their prompts",
            stacklevel=2,
        )


def says_something(example: Example) -> bool:
    """Whether its last turn has an answer or a call, beside any reasoning."""
    parts = _last_parts(example)
    return bool(parts.answer.strip() or parts.calls)


def is_unfinished_thought(example: Example) -> bool:
    """Whether the answer was cut off in its reasoning."""
    if not example.is_cut_off or isinstance(example.prompt, str):
        return False
    return bool(_last_parts(example).reasoning) and not says_something(example)


def _last_parts(example: Example) -> Parts:
    return read_parts(example.last_turn or {"content": example.completion or ""})


def has_reasoning(example: Example) -> bool:
    if isinstance(example.prompt, str):
        return False
    last = example.last_turn or {"role": "assistant", "content": example.completion or ""}
    return any(turn["role"] == "assistant" and read_parts(turn).reasoning for turn in [*example.prompt, last])


def preview(dataset: RowSource, name: str, of_a_stream: int = STREAM_PREVIEW) -> Iterator[Any]:
    """Every row, without a store's scores. Of a stream, only so many."""
    index = -1
    # `datasets` opens a row's images as it hands the row over.
    try:
        for index, row in enumerate(_rows(dataset, name, of_a_stream)):  # noqa: B007
            yield row
    except OSError as error:
        raise ValueError(f"{name}[{index + 1}] cannot be read: {error}") from error


def _rows(dataset: RowSource, name: str, of_a_stream: int) -> Iterable[Any]:
    if isinstance(dataset, IterableDataset):
        return islice(typed_rows(dataset), of_a_stream)
    if hasattr(dataset, "iloc"):
        raise TypeError(f"{name} is a DataFrame, whose items are columns. Pass its to_dict('records')")
    if isinstance(dataset, Mapping | str) or not hasattr(dataset, "__len__"):
        hint = f"; pick one of its splits {list(dataset)}" if isinstance(dataset, Mapping) else ""
        raise TypeError(f"{name} must be a data set or a list of rows, got {type(dataset).__name__}{hint}")
    names = getattr(dataset, "column_names", ())
    if TEACHER_COLUMN in names and hasattr(dataset, "remove_columns"):
        # A store's scores are most of it, and checking needs none of them.
        dataset = dataset.remove_columns([name for name in SCORE_COLUMNS if name in names])
    return (
        typed_rows(dataset)
        if isinstance(dataset, Iterable)
        else map(dataset.__getitem__, range(len(dataset)))
    )


def stable_text(value: object, kinds: tuple[type, ...] = _VALUES) -> str:
    """Writes out the values of those `kinds` alike in every process and on every day, as `repr` does not."""
    if isinstance(value, Mapping):
        entries = (f"{key}:{stable_text(value[key], kinds)}" for key in sorted(value, key=str))
        return "{" + ",".join(entries) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(stable_text(each, kinds) for each in value) + "]"
    if not isinstance(value, kinds):
        return ""
    text = str(value.tolist() if isinstance(value, np.ndarray) else value)
    return f"{len(text)}:{text}"


def usable_in_stream(
    rows: Iterable[Any], name: str, validate: Callable[[Any], object] | None
) -> Iterator[tuple[int, Any]]:
    """Each usable row with its number. Without `validate`, every row."""
    unusable = faulty = 0
    for index, row in enumerate(rows):
        try:
            if validate is not None:
                validate(row)
        except RefusedRowError as error:
            raise ValueError(f"{name}[{index}]: {error}") from None
        except ValueError as error:
            unusable += 1
            faulty += not isinstance(error, RejectedAnswerError)
            if faulty > max(index + 1 - unusable, STREAM_PREVIEW):
                raise ValueError(
                    f"most rows of {name} cannot be used, such as {name}[{index}]: {error}"
                ) from None
            # The first ones, and then ever more rarely.
            if unusable <= _SHOWN or unusable.bit_count() == 1:
                warnings.warn(f"{name}[{index}] cannot be used ({unusable:,} so far): {error}", stacklevel=2)
        else:
            yield index, row
