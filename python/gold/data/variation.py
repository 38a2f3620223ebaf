"""Makes new prompts out of a few real ones, with no knowledge of their task or their language.

A varied prompt may be clumsy, or ask for something else than its original. That does no harm, since the
teacher answers it anew. It must only keep what makes the prompts one task, such as their instruction.
"""

import heapq
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import combinations, groupby
from random import Random
from typing import TYPE_CHECKING, Any

import regex

from gold.data.example import Example
from gold.data.routing import Router
from gold.data.rows import read_row
from gold.options.data import ColumnOptions, PromptRules
from gold.tokens.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# With twice these chances, so many prompts made no sense that most students got worse.
_SPLICE_CHANCE = 0.5
_SWAPS_A_PIECE = 0.15
_LEAST_NUMBER_CHANCE = 0.5
_SIMILAR_WORD_CHANCE, _TRIED_WORD_CHANCE = 0.1, 0.2

# A new number lies outside the range of the real ones by at most this share of it.
_MOST_BEYOND_RANGE = 0.1
# If a smaller share of some numbers are seen only once, another prompt is unlikely to bring a new value.
_LEAST_SEEN_ONCE = 0.15

_RENAMING_CHANCE, _LONGER_NAME_CHANCE = 0.3, 0.2
# A word that a larger share of the prompts have is one of a few set values. In its place, a teacher would not
# copy another word, and would teach its confusion.
_MOST_PROMPTS_WITH_A_NAME = 0.2
# A longer answer is about its prompt's words, and would make no sense with others.
_MOST_ANSWER_TO_RENAME = 4
# A student would learn fewer new names than this by heart too.
_FEWEST_NAMES = 100

_LONGEST_SPAN, _TRIES = 5, 20
# A splice joins two prompts at nearly the same share of their lengths, so that it is about as long as they.
_SPLICE_TOLERANCE = 0.15
# What this share of the prompts have is part of the task. So many pieces in a row are a phrase.
_NEARLY_ALL, _PHRASE = 0.9, 3
# Two words exclude each other if no prompt has both, though chance would have brought them together so often.
_EXPECTED_MEETINGS = 1.5
_MOST_COMPARED_WORDS = 512
_PROMPTS_OF_AN_INSTRUCTION, _MOST_INSTRUCTIONS = 3, 256
_LONGEST_QUESTION = 8000

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_WORD = rf"(?:(?!{_UNSPACED})[\p{{L}}\p{{M}}])+"
_ANY_WORD = regex.compile(rf"{_WORD}|{_UNSPACED}\p{{M}}*")
_LONGEST_UNSPACED_WORD = 3
_CLOSING = r"[\p{Quotation_Mark}\p{Close_Punctuation}]"
_SENTENCE_END = rf"(?<=[\p{{Sentence_Terminal}}:]{_CLOSING}*)\s|(?<=[。！？：]{_CLOSING}*)(?!{_CLOSING})|\n"
_NUMBER = "[0-9]{1,18}"
_EDGE = ""
"""The piece before a prompt's first, and after its last."""

Form = tuple[str, bool, bool, bool]
Pieces = list[str]
"""A prompt as words, numbers and other characters, each with the white space before it."""


def can_vary(example: Example, rules: PromptRules, router: Router) -> bool:
    """Whether a row could be taught with another question, and a new answer to it."""
    if not (0 < len(example.question) <= _LONGEST_QUESTION and example.weight > 0):
        return False
    # A teacher's context is about the row's own question, and a store has scores only for that.
    if example.privileged_context or router.has_store(router.shares(example)):
        return False
    # Earlier answers would go untaught. Of a prompt that is written in a template, no turn is known.
    return not (example.unanswered().has_earlier_answers or rules.is_in_template(example.prompt))


class Tasks:
    """Sorts examples by task, so that none gets a prompt that was made from those of another.

    A task is a teacher's rows that share a system turn and tools. Those that few rows share count as one.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        prompts = Counter(frame for frame, _ in {(_frame(each), each.question) for each in examples})
        self._common = {frame for frame, count in prompts.items() if count >= _PROMPTS_OF_AN_INSTRUCTION}
        by_task = defaultdict(list)
        for example in examples:
            by_task[self.of(example)].append(example)
        self.examples: dict[str, list[Example]] = dict(sorted(by_task.items()))

    def of(self, example: Example) -> str:
        frame = _frame(example)
        return frame if frame in self._common else ascii(example.teacher_id)

    def shares(self, count: int) -> Counter[str]:
        """Divides `count` among the tasks by their sizes. No task gets less of a higher count."""
        shares: Counter[str] = Counter()
        claims = [(0.5 / len(examples), task) for task, examples in self.examples.items()]
        heapq.heapify(claims)
        for _ in range(count if claims else 0):
            task = claims[0][1]
            shares[task] += 1
            heapq.heapreplace(claims, ((shares[task] + 0.5) / len(self.examples[task]), task))
        return shares


def _frame(example: Example) -> str:
    """Returns what sets a row's task, beside its question."""
    turns = [] if isinstance(example.prompt, str) else example.prompt
    system = [turn["content"] for turn in turns if turn["role"] == "system"]
    return json.dumps([example.teacher_id, system, example.template_options], sort_keys=True, default=str)


def plain(question: str) -> str:
    """Without the case and spacing, which make no other prompt of one that is held out."""
    return " ".join(question.casefold().split())


def questions_in(rows: Iterable[Mapping[str, Any]], columns: ColumnOptions) -> set[str]:
    """Returns what the user says in each of the turns of `rows`, in its `plain` form."""
    questions = []
    for row in rows:
        with suppress(ValueError):
            prompt = read_row(row, columns).prompt
            if isinstance(prompt, str):
                questions.append(prompt)
            else:
                questions += [turn["content"] for turn in prompt if turn["role"] == "user"]
    return set(map(plain, questions))


def reserved_texts(tokenizer: "PreTrainedTokenizerBase | None") -> list[str]:
    """The special tokens, which a new prompt must not gain. Some tokenizers also add runs of spaces."""
    added = [token.content.strip() for token in tokenizer.added_tokens_decoder.values()] if tokenizer else []
    return [token for token in added if token and not token.isalnum()]


def is_word(piece: str) -> bool:
    """In a script without spaces, each character counts as a word."""
    return bool(regex.fullmatch(r"\p{L}[\p{L}\p{M}]*", piece.strip()))


def is_unspaced(text: str) -> bool:
    """Whether `text` begins in a script that puts no spaces between its words."""
    return bool(regex.match(_UNSPACED, text))


def may_be_a_name(word: str) -> bool:
    """Shorter words, such as "of" and "am", are too often in an answer by chance."""
    return len(word) > 2 or is_unspaced(word)


def words_in(text: str) -> set[str]:
    return set(_ANY_WORD.findall(text))


def word_ends(text: str) -> list[int]:
    return [word.end() for word in _ANY_WORD.finditer(text)]


def form_of(word: str) -> Form:
    """Returns a word's script, and whether it is in lower case, a title or in upper case."""
    script = unicodedata.name(word[0], "").partition(" ")[0]
    return script, word.islower(), word.istitle(), word.isupper()


@lru_cache(maxsize=1)
def words_by_form(vocabulary: Vocabulary) -> dict[Form, dict[str, int]]:
    """Returns the words that are one token, with their ids."""
    found: dict[Form, dict[str, int]] = defaultdict(dict)
    for id in range(len(vocabulary.core)):
        text = vocabulary.core.token_bytes(id).decode(errors="replace")
        word = text.removeprefix(" ")
        # Where words have spaces, a token without one is only the end of a word.
        if is_word(word) and word == word.strip() and (text != word) != is_unspaced(word):
            found[form_of(word)][word] = id
    return found


def names_by_form(vocabulary: Vocabulary) -> dict[Form, list[str]]:
    """Returns the words that may replace a name, which are one token with or without a space before them.

    A small teacher miscopies a word that its answer has to spell in pieces, and would teach that.
    """
    tokens = {vocabulary.core.token_bytes(id) for id in range(len(vocabulary.core))}
    names = {}
    for form, words in words_by_form(vocabulary).items():
        usable = list(filter(may_be_a_name, words))
        whole = [word for word in usable if word.encode() in tokens]
        names[form] = whole if len(whole) >= _FEWEST_NAMES else usable
    return names


def _is_number(piece: str) -> bool:
    return bool(re.fullmatch(_NUMBER, piece.strip()))


class PromptMixer:
    """Varies a prompt with the help of the others of its task."""

    def __init__(self, prompts: Iterable[str], marks: Collection[str] = ()) -> None:
        """`marks` are texts that are never split, added or removed, such as special tokens.

        A sentence that several prompts have is one too, since a sheet may hold several instructions.
        """
        prompts = list(dict.fromkeys(prompts))
        marks = {*marks, *_repeated_sentences(prompts)}
        whole = "".join(f"{regex.escape(mark)}|" for mark in sorted(marks, key=len, reverse=True))
        self._piece = regex.compile(rf"\s*(?:{whole}{_NUMBER}|{_WORD}|\X|$)")
        self._marks = marks
        split = [self._split(prompt) for prompt in prompts]
        least = _NEARLY_ALL * len(split)
        phrases = Counter(phrase for pieces in split for phrase in set(_phrases(pieces)))
        self._shared_phrases = {phrase for phrase, count in phrases.items() if count >= least}

        self._fixed: set[str] = set()
        """The pieces of which a varied prompt has as many as its original."""
        self._prompts: list[Pieces] = []
        for pieces in split:
            joined, shared = self._join_shared_phrases(pieces)
            self._prompts.append(joined)
            self._fixed |= shared
        texts = {piece.strip() for piece in self._fixed}
        self.instructions = sorted(text for text in texts if all(text in prompt for prompt in prompts))
        """The sentences and phrases that every prompt has."""
        counts = Counter(item for pieces in self._prompts for item in Counter(pieces).items())
        self._fixed |= {piece for (piece, _), prompts_with in counts.items() if prompts_with >= least}

        self._places: dict[str, list[tuple[Pieces, int]]] = defaultdict(list)
        """For each piece, the prompts that have it, and where."""
        self._numbers: dict[tuple[str, str], list[str]] = defaultdict(list)
        """The numbers of all the prompts, by `_setting`."""
        self._numbers_between: dict[tuple[str, str], Pieces] = defaultdict(list)
        """The same, by the pieces before and after them."""
        for pieces in self._prompts:
            for at, piece in enumerate(pieces[:-1]):
                self._places[piece].append((pieces, at))
                if _is_number(piece):
                    self._numbers[_setting(pieces, at)].append(piece.strip())
                    self._numbers_between[pieces[at - 1], pieces[at + 1]].append(piece)
        self._excluded = _exclusions(self._prompts)
        self.similar_words: Mapping[str, Sequence[str]] = {}
        """For some of the `rare_words`, others that may take their place."""
        self.tried_words: Mapping[str, Sequence[str]] = {}
        """For some of those, the ones that made sense to the teacher there. Only these are then used."""
        self._prompts_with = Counter(word for pieces in self._prompts for word in set(map(str.strip, pieces)))

    def rare_words(self) -> list[str]:
        """Returns the words that at most half of the prompts have. The others hold a prompt together."""
        rare = (text for text, count in self._prompts_with.items() if 2 * count <= len(self._prompts))
        return sorted(filter(is_word, rare))

    def with_word(self, prompt: str, old: str, new: str) -> str:
        """Returns `prompt` with the word `new` for `old`, except in an instruction."""
        pieces, _ = self._join_shared_phrases(self._split(prompt))
        return "".join(piece.replace(old, new) if piece.strip() == old else piece for piece in pieces)

    def vary(self, prompt: str, random: Random, kept_word: str | None = None) -> str:
        """Returns a variation of `prompt`, which depends only on the state of `random`."""
        pieces, shared = self._join_shared_phrases(self._split(prompt))
        fixed = self._fixed | shared | {piece for piece in pieces if piece.strip() == kept_word}
        if random.random() < _SPLICE_CHANCE:
            pieces = self._splice(pieces, fixed, random)
        for _ in range(sum(random.random() < _SWAPS_A_PIECE for _ in pieces)):
            pieces = self._swap_span(pieces, fixed, random)
        return "".join(
            piece if piece in fixed else self._substitute(pieces, at, random)
            for at, piece in enumerate(pieces)
        )

    def new_names(
        self, prompt: str, answer: str, pool: Mapping[Form, Sequence[str]], random: Random
    ) -> dict[str, str]:
        """Picks any words of the `pool` for some of those that `answer` copies from `prompt`.

        From a few prompts, a student learns their names by heart. It learns to copy only from many names.
        """
        if len(answer) > _MOST_ANSWER_TO_RENAME * len(prompt):
            return {}
        pieces, shared = self._join_shared_phrases(self._split(prompt))
        fixed = words_in(" ".join((self._fixed | shared).intersection(pieces)))
        names = {}
        most_prompts = max(_MOST_PROMPTS_WITH_A_NAME * len(self._prompts), 1)
        for word in sorted(words_in(prompt) & words_in(answer) - fixed):
            others = pool.get(form_of(word))
            is_name = may_be_a_name(word) and self._prompts_with[word] <= most_prompts
            if others and is_name and random.random() < _RENAMING_CHANCE:
                is_longer = word.istitle() and random.random() < _LONGER_NAME_CHANCE
                names[word] = " ".join(random.choices(others, k=1 + is_longer))
        return names

    def _split(self, prompt: str) -> Pieces:
        return [_EDGE, *filter(None, self._piece.findall(prompt)), _EDGE]

    def _join_shared_phrases(self, pieces: Pieces) -> tuple[Pieces, set[str]]:
        """Makes one piece of each stretch that nearly all prompts have. Also returns those, and the marks."""
        is_shared = [False] * len(pieces)
        for at, phrase in enumerate(_phrases(pieces)):
            if phrase in self._shared_phrases:
                is_shared[at : at + _PHRASE] = [True] * _PHRASE
        joined, shared = [_EDGE], {piece for piece in pieces if piece.strip() in self._marks}
        for is_one, places in groupby(range(1, len(pieces) - 1), is_shared.__getitem__):
            stretch = [pieces[at] for at in places]
            if is_one:
                stretch = ["".join(stretch)]
                shared.update(stretch)
            joined += stretch
        return [*joined, _EDGE], shared

    def _splice(self, pieces: Pieces, fixed: set[str], random: Random) -> Pieces:
        """Returns the start of `pieces` with the end of another prompt, joined at a piece that both have."""
        for _ in range(_TRIES):
            at = random.randrange(len(pieces) - 1)
            other, other_at = self._same_piece_elsewhere(pieces, at, random)
            is_level = abs(at / len(pieces) - other_at / len(other)) < _SPLICE_TOLERANCE
            if (
                at
                and is_level
                and self._may_trade(pieces, slice(at, None), other, slice(other_at, None), fixed)
            ):
                return pieces[:at] + other[other_at:]
        return pieces

    def _swap_span(self, pieces: Pieces, fixed: set[str], random: Random) -> Pieces:
        """Replaces a few pieces by those that another prompt has between the same two neighbours.

        So "from Oslo to" may become "from New York to".
        """
        for _ in range(_TRIES):
            at = random.randrange(len(pieces) - 1)
            other, other_at = self._same_piece_elsewhere(pieces, at, random)
            old, new = _until_they_meet(
                pieces[at + 1 : at + 2 + _LONGEST_SPAN], other[other_at + 1 : other_at + 2 + _LONGEST_SPAN]
            )
            span, other_span = slice(at + 1, at + 1 + len(old)), slice(other_at + 1, other_at + 1 + len(new))
            if old and new and self._may_trade(pieces, span, other, other_span, fixed):
                return pieces[: span.start] + new + pieces[span.stop :]
        return pieces

    def _may_trade(
        self, first: Pieces, span: slice, second: Pieces, other_span: slice, fixed: set[str]
    ) -> bool:
        """Whether two prompts could trade those spans, and both still be like the real ones.

        Only the first is kept. But if it would lose something that it needs, such as its only date, the
        second would have two of them, which is easier to notice.
        """
        old, new = first[span], second[other_span]
        if old == new or sorted(filter(fixed.__contains__, old)) != sorted(filter(fixed.__contains__, new)):
            return False
        return self._fits(new, first, span) and self._fits(old, second, other_span)

    def _fits(self, new: Pieces, pieces: Pieces, span: slice) -> bool:
        """Whether `new`, in the place of that `span`, meets no word that excludes one of its own."""
        rest = pieces.copy()
        del rest[span]
        present = set(rest)
        return all(present.isdisjoint(self._excluded.get(piece, ())) for piece in new)

    def _same_piece_elsewhere(self, pieces: Pieces, at: int, random: Random) -> tuple[Pieces, int]:
        return random.choice(self._places.get(pieces[at]) or [(pieces, at)])

    def _substitute(self, pieces: Pieces, at: int, random: Random) -> str:
        """Returns the piece at `at`, or now and then another number or a similar word."""
        piece = pieces[at]
        text = piece.strip()
        if _is_number(text):
            peers = _of_one_size(text, self._numbers.get(_setting(pieces, at), []))
            if _are_set_values(peers):
                return self._between_same_neighbours(pieces, at, random)
            return piece.replace(text, _other_number(text, peers, random))
        others, chance = self.similar_words.get(text), _SIMILAR_WORD_CHANCE
        if text in self.tried_words:
            others, chance = self.tried_words[text], _TRIED_WORD_CHANCE
        return piece.replace(text, random.choice(others)) if others and random.random() < chance else piece

    def _between_same_neighbours(self, pieces: Pieces, at: int, random: Random) -> str:
        """Returns the number at `at`, or now and then one that a prompt has between the same two pieces."""
        others = self._numbers_between.get((pieces[at - 1], pieces[at + 1]))
        return random.choice(others) if others and random.random() < _LEAST_NUMBER_CHANCE else pieces[at]


def renamed(text: str, names: Mapping[str, str]) -> str:
    return _ANY_WORD.sub(lambda word: names.get(word[0], word[0]), text)


def _repeated_sentences(prompts: Sequence[str]) -> list[str]:
    """Returns the sentences, lines and texts before a colon that several of the `prompts` have."""
    counts: Counter[str] = Counter()
    for prompt in prompts:
        sentences = regex.split(_SENTENCE_END, prompt)
        # A bare word would also be found at the start of longer ones.
        texts = {
            each.strip() for each in sentences if regex.search(r"\p{L}", each) and not _is_bare_word(each)
        }
        counts.update(sorted(texts))
    return [
        text for text, count in counts.most_common(_MOST_INSTRUCTIONS) if count >= _PROMPTS_OF_AN_INSTRUCTION
    ]


def _is_bare_word(text: str) -> bool:
    """In a script without spaces, a whole line may be nothing but letters."""
    text = text.strip()
    return is_word(text) and not (is_unspaced(text) and len(text) > _LONGEST_UNSPACED_WORD)


def _phrases(pieces: Pieces) -> list[tuple[str, ...]]:
    return [tuple(pieces[at : at + _PHRASE]) for at in range(len(pieces) - _PHRASE + 1)]


def _exclusions(prompts: Sequence[Pieces]) -> dict[str, set[str]]:
    """Returns, for each word, those that never stand beside it, as "pub" and "café" for one place.

    A word that no prompt has twice excludes itself.
    """
    having: dict[str, set[int]] = defaultdict(set)
    repeated = set()
    for number, pieces in enumerate(prompts):
        for piece, count in Counter(filter(is_word, pieces)).items():
            having[piece].add(number)
            if count > 1:
                repeated.add(piece)
    excluded = {word: set() if word in repeated else {word} for word in having}
    commonest = sorted(having, key=lambda word: -len(having[word]))[:_MOST_COMPARED_WORDS]
    for first, second in combinations(commonest, 2):
        expected = len(having[first]) * len(having[second]) / len(prompts)
        if expected >= _EXPECTED_MEETINGS and having[first].isdisjoint(having[second]):
            excluded[first].add(second)
            excluded[second].add(first)
    return excluded


def _until_they_meet(first: Pieces, second: Pieces) -> tuple[Pieces, Pieces]:
    """Returns what each has before the nearest piece that both have, or nothing if there is none."""
    meetings = [(at, second.index(piece)) for at, piece in enumerate(first) if piece in second]
    first_end, second_end = min(meetings, key=sum, default=(0, 0))
    return first[:first_end], second[:second_end]


def _setting(pieces: Pieces, at: int) -> tuple[str, str]:
    """Tells a kind of number, such as an hour or a minute, by the signs around it."""

    def kind(piece: str) -> str:
        if _is_number(piece):
            return "0"
        return "a" if piece == _EDGE or is_word(piece) else piece

    return kind(pieces[at - 1]), kind(pieces[at + 1])


def _of_one_size(number: str, peers: Sequence[str]) -> Sequence[str]:
    """Tells days from years. Numbers of two and of three digits are of one kind if no gap parts them."""
    short, long = [each for each in peers if len(each) <= 2], [each for each in peers if len(each) > 2]
    if short and long and min(map(int, long)) <= 2 * max(map(int, short)):
        return peers
    return (short if len(number) <= 2 else long) or [number]


def _are_set_values(numbers: Sequence[str]) -> bool:
    """Whether those are all the values that there are, as with ratings of 1, 3 or 5 out of 5."""
    seen_once = sum(count == 1 for count in Counter(map(int, numbers)).values())
    return seen_once < _LEAST_SEEN_ONCE * len(numbers)


def _other_number(number: str, peers: Sequence[str], random: Random) -> str:
    """Returns `number` or, the more often the more its `peers` differ, one from about their range."""
    values = list(map(int, peers))
    if random.random() >= max((len(set(values)) - 1) / len(values), _LEAST_NUMBER_CHANCE):
        return number
    # A few numbers fall short of their range's ends by about the gap between two of them.
    low, high = min(values), max(values)
    gap = round((high - low) / max(len(values), 1 / _MOST_BEYOND_RANGE))
    drawn = random.randint(max(low - gap, min(low, 1)), high + gap)
    has_leading_zeros = any(each.startswith("0") for each in peers)
    return str(drawn).zfill(min(map(len, peers))) if has_leading_zeros else str(drawn)
