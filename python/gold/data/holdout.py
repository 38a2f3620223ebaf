"""Sets rows aside for evaluation, and finds those that are trained on, by their prompts."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from gold.data.prompt_keys import VERSION, Exchanges, Gists, PromptKeys, RowHashes, exchanges_of
from gold.data.stored import SOURCE_COLUMN, has_added_prompt, is_stored, with_source_answer
from gold.options.data import ColumnOptions
from gold.types import RowSource

if TYPE_CHECKING:
    from gold.data.lineage import Seen

ENTANGLED = "some of the store's prompts were made from its others. Judge the student on its test split"

# A prompt after which the user goes on in this many ways is only a greeting or an example.
_CONVERSATIONS_OF_AN_OPENING = 8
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


class Prompts:
    """A data set's rows in families, which are trained on or held out together.

    A family is the rows with one prompt, and those whose conversations go on from it, or branch from one.
    """

    def __init__(self, rows: Iterable[Any], columns: ColumnOptions, version: int = VERSION) -> None:
        self.version, self._keys_of = version, PromptKeys(columns, version)
        self._ranks: dict[str, str] = {}
        """By the key of each distinct prompt."""
        self._questions: dict[str, str] = {}
        """Likewise."""
        self.entangled: set[str] = set()
        """The keys of prompts that others were made from, or that were made so. They would judge unfairly."""
        conversations, has_added, gists = [], False, Gists()
        for row in rows:
            # A later turn's history has the source's answer, and not that of a store's teacher.
            hashes = self._keys_of.hashes(with_source_answer(row) if is_stored(row) else row)
            conversations.append(_Conversation(hashes.keys, hashes.asked, exchanges_of(hashes)))
            if not hashes.keys:
                continue
            gists.see(hashes)
            key = hashes.keys[-1]
            self._questions[key] = hashes.question
            self._ranks[key] = min(hashes.rank, self._ranks.get(key, hashes.rank))
            if is_stored(row) and SOURCE_COLUMN in row:
                self.entangled.add(key)
                has_added |= has_added_prompt(row)
        self._gists = gists.by_key()
        # The column may have been the data's own.
        if not has_added:
            self.entangled.clear()
        self._last_keys = [each.keys[-1] if each.keys else None for each in conversations]
        self.rows = sum(map(bool, self._last_keys))
        self.count = len(self._ranks)
        """Of distinct prompts."""
        openings = _openings(conversations)
        self._own_keys = [[key for key in each.keys if key not in openings] for each in conversations]
        self.families = _families(conversations, openings)
        """The numbers of a family's rows, by the key of its shortest prompt. An opening has no family."""
        if version > 2:
            _join_sequels(self.families, conversations)

    def families_with(self, keys: Collection[str]) -> set[str]:
        """Returns the keys of the families in which some row has or goes on from one of those prompts."""
        wanted = set(keys)
        return {
            key
            for key, numbers in self.families.items()
            if any(not wanted.isdisjoint(self._own_keys[number]) for number in numbers)
        }

    def count_in(self, families: Iterable[str]) -> int:
        """Returns how many distinct prompts the `families` with those keys have."""
        return len({self._last_keys[number] for key in families for number in self.families.get(key, ())})

    def found_among(self, keys: Collection[str]) -> set[str]:
        """Returns those of a run's held-out `keys` that are here. None count if most are missing.

        Then this is other data than that run's, which only happens to share a prompt or two.
        """
        return self.families.keys() & keys if 2 * len(self._ranks.keys() & keys) >= len(keys) else set()

    def asked_in(self, run: Seen) -> set[str]:
        """Returns the keys of the prompts that `run` was trained on, under any system turn or instruction."""
        asked, counts = run.asked, Counter(self._questions.values())
        questions = {each for each in run.asked_questions if names_a_row(counts[each], self.count)}
        found = {key for key, question in self._questions.items() if key in asked or question in questions}
        gists = set(run.gists)
        edited = {key for key, own in self._gists.items() if not gists.isdisjoint(own)} - found
        if 2 * len(edited) > min(len(run.trained), len(self._gists)):
            # Most were edited, so those that have no gist are not known to be new.
            edited |= self._questions.keys() - self._gists.keys()
        return found | edited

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


class _Conversation(NamedTuple):
    """What is kept of a row's `RowHashes` while the families are found."""

    keys: list[str]
    asked: Sequence[int]
    exchanges: Exchanges


def _sequels(conversations: list[_Conversation]) -> dict[str, set[str]]:
    """Returns, for each prompt, those that come next in some conversation."""
    sequels = defaultdict(set)
    for each in conversations:
        for key, sequel in pairwise(each.keys):
            sequels[key].add(sequel)
    return sequels


def _families(conversations: list[_Conversation], openings: set[str]) -> dict[str, list[int]]:
    """Groups the rows by the first prompt in each that is no opening, and that a row ends or branches at."""
    prompts = {each.keys[-1] for each in conversations if each.keys}
    branches = {key for key, found in _sequels(conversations).items() if len(found) > 1}
    roots = (prompts | branches) - openings
    by_root = defaultdict(list)
    for number, each in enumerate(conversations):
        root = next(filter(roots.__contains__, each.keys), None)
        if root:
            by_root[root].append(number)
    families: dict[str, list[int]] = defaultdict(list)
    for root, numbers in by_root.items():
        # Where conversations branch, no row need end at what they share.
        key = root if root in prompts else min(conversations[number].keys[-1] for number in numbers)
        families[key] += numbers
    return families


def _openings(conversations: list[_Conversation]) -> set[str]:
    """Returns the keys of the greetings and examples, from which many conversations go their own ways."""
    rows_through = Counter(key for each in conversations for key in each.keys[:-1])
    follow_ups = defaultdict(set)
    for each in conversations:
        for key, follow_up in zip(each.keys, each.asked[1:], strict=False):
            follow_ups[key].add(follow_up)
    openings = set()
    for key, found in _sequels(conversations).items():
        # Many tries at one question are no opening. But where most rows have it, a tool gives the task.
        ways = found if 2 * rows_through[key] > len(conversations) else follow_ups[key]
        if len(ways) >= _CONVERSATIONS_OF_AN_OPENING:
            openings.add(key)
    return openings


def _join_sequels(families: dict[str, list[int]], conversations: list[_Conversation]) -> None:
    """Joins each row's family to that of the row whose answer it goes on from, though they begin differently.

    They do where a row has only a conversation's last turns, or the time in its system turn.
    """
    going_on, ending = defaultdict(list), defaultdict(list)
    for key, numbers in families.items():
        for number in numbers:
            going_on[conversations[number].exchanges.earlier].append(key)
            ending[conversations[number].exchanges.last].append(key)
    linked, links = defaultdict(set), set()
    for exchange in (going_on.keys() & ending.keys()) - {None}:
        keys = going_on[exchange] + ending[exchange]
        # What many rows have is a greeting or an example.
        if len(keys) < _CONVERSATIONS_OF_AN_OPENING:
            links.add(exchange)
            for key in keys:
                linked[key].update(keys)
    while linked:
        joined, waiting = set(), [next(iter(linked))]
        while waiting:
            joined.add(waiting[-1])
            waiting += linked.pop(waiting.pop(), ())
        numbers = sorted(number for key in joined for number in families[key])
        # Rows with examples that are drawn from each other go round in a circle, and would join up widely.
        earlier = (conversations[number].exchanges.earlier for number in numbers)
        has_beginning = not links.issuperset(earlier)
        if has_beginning and 2 * len(numbers) <= len(conversations):
            for key in joined:
                del families[key]
            families[min(joined)] = numbers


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

    It also counts a conversation that goes on from such a prompt, a question with the same answer under
    another system prompt, and the questions that the earlier runs in `lineage` record as trained on.
    """
    keys_of = PromptKeys(columns)
    index = _JudgedRows(map(keys_of.hashes, rows), {key for run in lineage for key in run.judged})
    found = index.in_training(map(keys_of.hashes, training_rows))
    return found.union(*map(index.in_record, lineage))


class _JudgedRows:
    """The numbers of the rows that are to judge a student, by each way in which training can have them."""

    def __init__(self, rows: Iterable[RowHashes], judged_before: set[str]) -> None:
        """`judged_before` has the keys that earlier runs found fit to judge, despite their questions."""
        self._by_prompt: dict[str, list[int]] = defaultdict(list)
        self._by_earlier_prompt: dict[str, list[int]] = defaultdict(list)
        self._by_question: dict[str, list[int]] = defaultdict(list)
        self._by_exchange: dict[tuple[str, int], list[int]] = defaultdict(list)
        self._questions: dict[str, str] = {}
        """By the key of each prompt."""
        self._asked: Counter[str] = Counter()
        for number, (keys, _, question, answer, *_) in enumerate(rows):
            if not keys:
                continue
            self._questions[keys[-1]] = question
            self._by_prompt[keys[-1]].append(number)
            self._asked[question] += 1
            for key in keys[:-1]:
                self._by_earlier_prompt[key].append(number)
            if keys[-1] not in judged_before:
                self._by_question[question].append(number)
            if answer:
                self._by_exchange[question, hash(answer)].append(number)
        self._total = self._asked.total()

    def in_record(self, run: Seen) -> set[int]:
        """Returns the rows that an earlier `run` records as trained on."""
        found = {number for key in run.asked for number in self._by_prompt.get(key, ())}
        for question in run.asked_questions:
            if names_a_row(self._asked[question], self._total):
                found.update(self._by_question.get(question, ()))
        return found.union(*map(self._going_on_from, run.trained))

    def in_training(self, training_rows: Iterable[RowHashes]) -> set[int]:
        """Call it once. Each match is taken out of the index, since many training rows may repeat it."""
        found: set[int] = set()
        answered_alike: dict[str, list[int]] = defaultdict(list)
        for keys, _, question, answer, *_ in training_rows:
            if not keys:
                continue
            found.update(self._going_on_from(keys[-1]), *(self._by_prompt.pop(key, ()) for key in keys))
            if len(self._questions) < _MOST_COUNTED_PROMPTS:
                self._questions[keys[-1]] = question
            exchange = question, hash(answer)
            if exchange in self._by_exchange and not _is_instruction(self._asked[question], self._total):
                answered_alike[question] += self._by_exchange.pop(exchange)
        stock = stock_questions(self._questions.values())
        return found.union(*(numbers for each, numbers in answered_alike.items() if each not in stock))

    def _going_on_from(self, key: str) -> Sequence[int]:
        numbers = self._by_earlier_prompt.get(key, ())
        # What many rows go on from is a greeting or an example.
        return numbers if len(numbers) < _CONVERSATIONS_OF_AN_OPENING else ()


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
