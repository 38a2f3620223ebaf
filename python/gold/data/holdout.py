"""Sets rows aside for evaluation, and finds those that are trained on, by their prompts."""

from __future__ import annotations

import copy
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from gold.data.example import Example, read_parts
from gold.data.images import content_fingerprint, fingerprint
from gold.data.rows import read_row
from gold.data.shapes import ANSWER_COLUMNS
from gold.data.stored import SOURCE_COLUMN, has_added_prompt, is_stored
from gold.options.data import ColumnOptions, PromptRules
from gold.tokens.chat import IMAGE, Message
from gold.types import RowSource

if TYPE_CHECKING:
    from gold.data.lineage import Seen

VERSION = 3
"""Of the way that rows are picked. Version 1 counted rows, and knew a prompt only in its exact form.
Version 2 joined the turns of a conversation only where their rows began alike."""

ENTANGLED = "some of the store's prompts were made from its others. Judge the student on its test split"

# A prompt after which the user goes on in this many ways is only a greeting or an example.
_CONVERSATIONS_OF_AN_OPENING = 8
_MOST_JOINED_ROWS = 32
# A question that is asked under more is a stock one.
_MOST_SYSTEM_TURNS = 3
_LEAST_SHARE_OF_A_STOCK_QUESTION, _MOST_COUNTED_PROMPTS = 0.05, 100_000


class Subset:
    def __init__(self, rows: RowSource, numbers: Sequence[int]) -> None:
        self._rows, self._numbers = rows, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Any:
        return self._rows[self._numbers[index]]

    def __iter__(self) -> Iterator[Any]:
        return map(self._rows.__getitem__, self._numbers)

    def place(self, index: int) -> str:
        number = self._numbers[index]
        return self._rows.place(number) if hasattr(self._rows, "place") else f"row {number} of the data"


class RowHashes(NamedTuple):
    keys: list[str]
    rank: str
    """Orders the rows: those with the lowest are held out."""
    question: str
    """The key that its prompt would have with no system turn."""
    answer: str | None = None
    asked: Sequence[int] = ()
    """For each of the `keys`, a hash of the last turn of the user's before it."""
    exchanges: tuple[int | None, int | None] = (None, None)
    """Hashes of the question and the answer before its last ones, and of those last ones."""


class PromptKeys:
    """Hashes the prompts of rows, in the same way whichever models read them."""

    def __init__(self, columns: ColumnOptions, version: int = VERSION) -> None:
        self.version = version
        self._raw = ColumnOptions.columns_of(columns, PromptRules())
        rules = PromptRules(True, answer_columns=ANSWER_COLUMNS)
        self._chat = ColumnOptions.columns_of(columns, rules._replace(is_strict=True))
        self._lenient = ColumnOptions.columns_of(columns, rules)
        self._has_raw_prompts = getattr(columns, "defaults", None) == "trl"

    def __call__(self, row: Mapping[str, Any]) -> list[str]:
        """Returns a key for each question of the row, with all that came before it. The last is its prompt's.

        A row that cannot be read has none.
        """
        return self.hashes(row).keys

    def hashes(self, row: Mapping[str, Any]) -> RowHashes:
        try:
            raw = read_row(row, self._raw) if self.version == 1 or self._has_raw_prompts else None
            if raw and self.version == 1:
                key = _exact_hash(raw, map(fingerprint, raw.images))
                return RowHashes([key], key, key, asked=[0])
            example = self._as_chat(row)
        except ValueError:
            return RowHashes([], "", "")
        if example.prompt and isinstance(example.prompt, str):
            # A store may hold the same words as a user's turn.
            example = replace(example, prompt=[{"role": "user", "content": example.prompt}])
        images = [content_fingerprint(image, self._chat) for image in example.images]
        keys, asked = _keys(example, iter(images))
        questions = keys
        if isinstance(example.prompt, list) and example.prompt[0]["role"] == "system":
            later_images = images[example.prompt[0]["content"].count(IMAGE) :]
            questions, _ = _keys(replace(example, prompt=example.prompt[1:]), iter(later_images))
        rank, exchanges = _exact_hash(raw or example, images), _last_exchanges(example, asked)
        return RowHashes(keys, rank, questions[-1], example.completion, asked, exchanges)

    def _as_chat(self, row: Mapping[str, Any]) -> Example:
        try:
            return read_row(row, self._chat)
        except ValueError:
            # A run with TRL's defaults trains on rows that gold's refuse.
            return read_row(row, self._lenient)


def _keys(example: Example, images: Iterator[str]) -> tuple[list[str], list[int]]:
    """Returns the `keys` and the `asked` of `RowHashes`, to which case and spacing make no difference.

    `images` are the fingerprints of the example's.
    """
    document: Message = {"role": "user", "content": example.completion or ""}
    messages = [document] if isinstance(example.prompt, str) else example.prompt
    digest, keys, asked, question = hashlib.sha256(), [], [], 0
    for message in messages:
        if message["role"] == "assistant":
            keys.append(digest.hexdigest()[:16])
            asked.append(question)
        # A store may have dropped the reasoning of earlier answers.
        text = read_parts(message).answer if message["role"] == "assistant" else message["content"]
        words = text.casefold().split()
        calls = [call["function"] for call in message.get("tool_calls", ())]
        shown = [next(images) for _ in range(message["content"].count(IMAGE))]
        digest.update(
            json.dumps([message["role"], words, calls, shown], sort_keys=True, default=str).encode()
        )
        if message["role"] == "user":
            question = hash((*words, *shown))
    return [*keys, digest.hexdigest()[:16]], [*asked, question]


def _last_exchanges(example: Example, asked: Sequence[int]) -> tuple[int | None, int | None]:
    """Returns the `exchanges` of `RowHashes`."""

    def exchange(question: int, answer: Message) -> int:
        return hash((question, *read_parts(answer).answer.casefold().split()))

    if isinstance(example.prompt, str):
        return None, None
    earlier = [turn for turn in example.prompt if turn["role"] == "assistant"]
    last = example.last_turn or {"content": example.completion}
    return (
        exchange(asked[-2], earlier[-1]) if earlier else None,
        exchange(asked[-1], last) if example.completion else None,
    )


def _exact_hash(example: Example, images: Iterable[str]) -> str:
    text = json.dumps(example.prompt or example.completion, sort_keys=True, default=str)
    text += "".join(images)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Prompts:
    """A data set's rows in families, which are trained on or held out together.

    A family is the rows with one prompt, and those whose conversations go on from it, or branch from one.
    """

    def __init__(self, rows: Iterable[Any], columns: ColumnOptions, version: int = VERSION) -> None:
        self.version, self._keys_of = version, PromptKeys(columns, version)
        keys_by_row: list[list[str]] = []
        exchanges: list[tuple[int | None, int | None]] = []
        self._ranks: dict[str, str] = {}
        """By the key of each distinct prompt."""
        self._questions: dict[str, str] = {}
        """Likewise."""
        self.entangled: set[str] = set()
        """The keys of prompts that others were made from, or that were made so. They would judge unfairly."""
        has_added = False
        follow_ups: dict[str, set[int]] = defaultdict(set)
        for row in rows:
            keys, rank, question, _, asked, last_two = self._keys_of.hashes(row)
            keys_by_row.append(keys)
            exchanges.append(last_two)
            for key, follow_up in zip(keys, asked[1:], strict=False):
                follow_ups[key].add(follow_up)
            if keys and is_stored(row) and SOURCE_COLUMN in row:
                self.entangled.add(keys[-1])
                has_added |= has_added_prompt(row)
            if keys:
                self._questions[keys[-1]] = question
                self._ranks[keys[-1]] = min(rank, self._ranks.get(keys[-1], rank))
        # The column may have been the data's own.
        if not has_added:
            self.entangled.clear()
        sequels: dict[str, set[str]] = defaultdict(set)
        for keys in keys_by_row:
            for key, sequel in pairwise(keys):
                sequels[key].add(sequel)
        rows_through = Counter(key for keys in keys_by_row for key in keys[:-1])
        openings = set()
        for key, found in sequels.items():
            # Many tries at one question are no opening. But where most rows have it, a tool gives the task.
            ways = found if 2 * rows_through[key] > len(keys_by_row) else follow_ups[key]
            if len(ways) >= _CONVERSATIONS_OF_AN_OPENING:
                openings.add(key)
        self.families: dict[str, list[int]] = defaultdict(list)
        """The numbers of a family's rows, by the key of its shortest prompt. An opening has no family."""
        by_root: dict[str, list[int]] = defaultdict(list)
        for number, keys in enumerate(keys_by_row):
            shared = (key for key in keys if key in self._ranks or len(sequels[key]) > 1)
            root = next((key for key in shared if key not in openings), None)
            if root:
                by_root[root].append(number)
        for root, numbers in by_root.items():
            # Where conversations branch, no row need end at what they share.
            key = root if root in self._ranks else min(keys_by_row[number][-1] for number in numbers)
            self.families[key] += numbers
        self.rows = sum(map(bool, keys_by_row))
        if version > 2:
            self._join_sequels(exchanges)
        self.count = len(self._ranks)
        """Of distinct prompts."""
        self._last_keys = [keys[-1] if keys else None for keys in keys_by_row]

    def _join_sequels(self, exchanges: list[tuple[int | None, int | None]]) -> None:
        """Joins each row to the one whose answer it goes on from, though their beginnings differ.

        They do where a row has only a conversation's last turns, or the time in its system turn.
        """
        family_of = {number: key for key, numbers in self.families.items() for number in numbers}
        going_on, ending = defaultdict(list), defaultdict(list)
        for number in sorted(family_of, key=family_of.__getitem__):
            going_on[exchanges[number][0]].append(number)
            ending[exchanges[number][1]].append(number)
        for exchange, sequels in going_on.items():
            numbers = sequels + ending.get(exchange, [])
            # What many rows have is a greeting or an example.
            if exchange is None or exchange not in ending or len(numbers) >= _CONVERSATIONS_OF_AN_OPENING:
                continue
            first, *others = sorted({family_of[number] for number in numbers})
            # Examples that are drawn from the other rows would make one family of all.
            if sum(len(self.families[key]) for key in (first, *others)) <= min(
                self.rows / 4, _MOST_JOINED_ROWS
            ):
                for key in others:
                    family_of.update(dict.fromkeys(self.families[key], first))
                    self.families[first] += self.families.pop(key)

    def found_among(self, keys: Collection[str]) -> set[str]:
        """Returns those of a run's held-out `keys` that are here. None count if most are missing.

        Then this is other data than that run's, which only happens to share a prompt or two.
        """
        return self.families.keys() & keys if 2 * len(self._ranks.keys() & keys) >= len(keys) else set()

    def asked_in(self, run: Seen) -> set[str]:
        """Returns the keys of the prompts that `run` was trained on, under whatever system turn."""
        asked, counts = run.asked, Counter(self._questions.values())
        questions = {each for each in run.asked_questions if names_a_row(counts[each], self.count)}
        return {key for key, question in self._questions.items() if key in asked or question in questions}

    def hold_out(self, size: float, unseen: Collection[str] = ()) -> HeldOut:
        """Returns at least `size` distinct prompts with all their rows, or that share of the prompts.

        The families with the keys in `unseen` are taken first.
        """
        free = [key for key in self.families if key not in self.entangled]
        if self.entangled and not free:
            raise ValueError(f"dataset_test_size cannot hold rows out, since {ENTANGLED}")
        order = sorted(free, key=lambda key: (key not in unseen, self._turn_to_be_held(key)))
        held = self._take(size, order)
        if self.rows and len(held.numbers) == self.rows:
            cause = ", since they all have one prompt. Give a test split" * (self.count == 1 < self.rows)
            raise ValueError(
                f"dataset_test_size={size:g} leaves none of the {self.rows:,} rows to train on{cause}"
            )
        return held

    def pick(self, size: float, among: Collection[str]) -> HeldOut:
        """As `hold_out`, from only the families with those keys. It may find fewer than `size`."""
        return self._take(size, sorted(self.families.keys() & among, key=self._turn_to_be_held))

    def wanted(self, size: float) -> int:
        """Returns how many prompts a `dataset_test_size` asks for."""
        total = self.rows if self.version == 1 else self.count
        return max(round(size if size >= 1 else size * total), 1)

    def _take(self, size: float, order: list[str]) -> HeldOut:
        counts_rows, wanted = self.version == 1, self.wanted(size)
        held, found = HeldOut(set(), set(), set(), self._keys_of), 0
        for question, keys in self._by_question(order).items():
            if found >= wanted:
                break
            numbers = [number for key in keys for number in self.families[key]]
            # In other data, such as a store's source, a later prompt may be the one that stands for a family.
            held.keys.update(keys, filter(None, map(self._last_keys.__getitem__, numbers)))
            held.numbers.update(numbers)
            held.questions.add(question)
            found += len(numbers) if counts_rows else len({self._last_keys[number] for number in numbers})
        return held

    def _by_question(self, order: list[str]) -> dict[str, list[str]]:
        """Joins the families that ask one question under several system prompts, at the first one's place.

        A family whose question is only an instruction stays alone.
        """
        rows_asking: Counter[str] = Counter()
        for key, numbers in self.families.items():
            rows_asking[self._questions[key]] += len(numbers)
        groups: dict[str, list[str]] = defaultdict(list)
        stock = stock_questions(self._questions.values())
        for key in order:
            question = self._questions[key]
            is_instruction = question in stock or _is_instruction(rows_asking[question], self.rows)
            groups[f"only {key}" if is_instruction else question].append(key)
        return groups

    def _turn_to_be_held(self, key: str) -> tuple[bool, str]:
        """Sorts by rank. A family with a quarter of the rows is too large to spare, and comes last."""
        is_large = self.version > 1 and len(self.families[key]) > self.rows / 4
        return is_large, self._ranks[key]


class HeldOut(NamedTuple):
    numbers: set[int]
    keys: set[str]
    """Of those rows' prompts."""
    questions: set[str]
    """The keys of the questions that are held out under any system prompt."""
    keys_of: PromptKeys
    may_be_trained_on: bool = False
    """Whether an earlier run of the student may have trained on some of them."""

    def has_prompt_of(self, row: Mapping[str, Any]) -> bool:
        hashes = self.keys_of.hashes(row)
        return not self.keys.isdisjoint(hashes.keys) or hashes.question in self.questions

    def numbers_in(self, rows: Iterable[Any]) -> set[int]:
        """Returns where the held-out prompts are among other `rows` than those that they were picked from."""
        return {number for number, row in enumerate(rows) if self.has_prompt_of(row)}

    def as_json(self) -> dict[str, Any]:
        """For the run's record, from which `gold eval` learns what the student has never seen."""
        return {"version": self.keys_of.version, "keys": sorted(self.keys)}

    def of(self, rows: RowSource) -> Subset:
        # The list is the user's, who may reorder it later.
        return Subset(copy.copy(rows) if isinstance(rows, list) else rows, sorted(self.numbers))


def trained_on(
    rows: Iterable[Any], training_rows: Iterable[Any], columns: ColumnOptions, lineage: Sequence[Seen] = ()
) -> set[int]:
    """Returns the numbers of those `rows` whose prompt is asked in a training row, as any of its turns.

    It also counts a question with the same answer under another system prompt, and the questions that the
    earlier runs in `lineage` record as trained on.
    """
    keys_of = PromptKeys(columns)
    numbers_by_key: dict[str, list[int]] = defaultdict(list)
    by_exchange: dict[tuple[str, int], list[int]] = defaultdict(list)
    asked: Counter[str] = Counter()
    by_question: dict[str, list[int]] = defaultdict(list)
    judged = {key for run in lineage for key in run.judged}
    questions: dict[str, str] = {}
    for number, (keys, _, question, answer, *_) in enumerate(map(keys_of.hashes, rows)):
        if keys:
            questions[keys[-1]] = question
            numbers_by_key[keys[-1]].append(number)
            asked[question] += 1
        if keys and keys[-1] not in judged:
            by_question[question].append(number)
        if answer:
            by_exchange[question, hash(answer)].append(number)
    total = asked.total()
    found: set[int] = set()
    for key in chain.from_iterable(run.asked for run in lineage):
        found.update(numbers_by_key.pop(key, ()))
    for question in chain.from_iterable(run.asked_questions for run in lineage):
        if names_a_row(asked[question], total):
            found.update(by_question.pop(question, ()))
    answered_alike: dict[str, list[int]] = defaultdict(list)
    for keys, _, question, answer, *_ in map(keys_of.hashes, training_rows):
        for key in keys:
            found.update(numbers_by_key.pop(key, ()))
        if keys and len(questions) < _MOST_COUNTED_PROMPTS:
            questions[keys[-1]] = question
        if (question, hash(answer)) in by_exchange and not _is_instruction(asked[question], total):
            answered_alike[question] += by_exchange.pop((question, hash(answer)))
    stock = stock_questions(questions.values())
    return found.union(*(numbers for question, numbers in answered_alike.items() if question not in stock))


def stock_questions(questions: Collection[str]) -> set[str]:
    """Returns those that are asked about many documents in system turns. `questions` has one for each prompt.

    Documents clearly outnumber the questions about them, whereas a few personas each get many.
    """
    counts = {each: count for each, count in Counter(questions).items() if count > 1}
    most = max(_MOST_SYSTEM_TURNS, 1.5 * len(counts), len(questions) * _LEAST_SHARE_OF_A_STOCK_QUESTION)
    return {each for each, count in counts.items() if count > most}


def _is_instruction(rows_asking: int, rows: int) -> bool:
    """Where many rows ask one question, as "Summarise this", their system turns are what tells them apart."""
    return rows_asking > max(rows / 4, 1)


def names_a_row(prompts_asking: int, prompts: int) -> bool:
    """Whether a question alone tells its row, unlike a stock one about a document in the system turn."""
    return prompts_asking <= _MOST_SYSTEM_TURNS and not _is_instruction(prompts_asking, prompts)
