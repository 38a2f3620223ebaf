"""Hashes a row's prompt and turns, so that they are known again in other shapes, files and runs."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gold.data.example import Example, read_parts
from gold.data.images import content_fingerprint, fingerprint
from gold.data.rows import read_row
from gold.data.shapes import ANSWER_COLUMNS
from gold.options.data import ColumnOptions, PromptRules
from gold.tokens.chat import IMAGE, Message

VERSION = 3
"""Of the way that rows are picked. Version 1 counted rows, and knew a prompt only in its exact form.
Version 2 joined the turns of a conversation only where their rows began alike."""

# The "User:" or "### Assistant:" that opens a turn where a conversation is one text.
_SPEAKER = re.compile(r"^[#* ]*\w+(?: \w+)?\**:\**", re.MULTILINE)
# These may be all that tells two sums apart, so they are no punctuation.
_SIGN = "|".join(
    [
        r"(?<= )[*/^×÷] ",  # x * y
        r"(?<=[\w)])[*/^×÷][\d(]",  # x^2
        r"(?<!\w)-\d",  # -3
        r"(?<= )(?<![^\W\d]{2} )- \d",  # n - 3, but no dash after a word
        r"(?<=\d)\S\d",  # 1.5
    ]
)
_PUNCTUATION = re.compile(rf"(?!{_SIGN})[^\w+=<>]")
_MOST_GISTS, _SHORTEST_GIST, _LONGEST_QUESTION = 4096, 12, 8000


class RowHashes(NamedTuple):
    keys: list[str]
    rank: str
    """Orders the rows: those with the lowest are held out."""
    question: str
    """The key that its prompt would have with no system turn."""
    answer: str | None = None
    asked: Sequence[int] = ()
    """For each of the `keys`, a hash of the last turn of the user's before it."""
    example: Example | None = None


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
        ranked = raw or example
        if self.version > 2 and isinstance(ranked.prompt, list):
            # A store gives a weight of 0 to the earlier answers, and must hold out the rows of its source.
            turns = [{key: turn[key] for key in turn.keys() - {"weight"}} for turn in ranked.prompt]
            ranked = replace(ranked, prompt=turns)
        rank = _exact_hash(ranked, images)
        return RowHashes(keys, rank, questions[-1], example.completion, asked, example)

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
        words = _words(text)
        calls = [call["function"] for call in message.get("tool_calls", ())]
        shown = [next(images) for _ in range(message["content"].count(IMAGE))]
        digest.update(
            json.dumps([message["role"], words, calls, shown], sort_keys=True, default=str).encode()
        )
        if message["role"] == "user":
            question = hash((*words, *shown))
    return [*keys, digest.hexdigest()[:16]], [*asked, question]


class Gists:
    """Knows a small sheet's prompts again after their punctuation, or their shared instruction, was edited.

    A prompt has two gists: its text without spaces and punctuation, and the part of that which is its own,
    between what all the prompts begin and end with.
    """

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self.is_complete = True
        """False if there were more prompts than get a gist."""

    def see(self, row: RowHashes) -> None:
        example = row.example
        if example is None or example.images or len(row.keys) != 1:
            return
        if len(self._texts) == _MOST_GISTS:
            self.is_complete = False
        elif 0 < len(example.question) <= _LONGEST_QUESTION:
            self._texts[row.keys[0]] = _PUNCTUATION.sub("", " ".join(_words(example.question)))

    def by_key(self) -> dict[str, set[str]]:
        """Returns the hashes of the gists that are long enough to tell a prompt, and that only one has."""
        texts = list(self._texts.values())
        start, end = _shared_start(texts), _shared_start([text[::-1] for text in texts])
        counts, found = Counter(texts), {}
        for key, text in self._texts.items():
            own = text[start : len(text) - end]
            if counts[text] == 1 and len(own) >= _SHORTEST_GIST:
                found[key] = {
                    hashlib.sha256(gist.encode(errors="replace")).hexdigest()[:16] for gist in (text, own)
                }
        return found


def _shared_start(texts: Sequence[str]) -> int:
    return len(os.path.commonprefix(texts))  # noqa: RUF071 (these are no paths)


class Exchanges(NamedTuple):
    """Hashes of a question with its answer."""

    earlier: int | None = None
    """Of those that a row's last question follows."""
    last: int | None = None


def exchanges_of(row: RowHashes) -> Exchanges:
    """They tell which row a row goes on from, even if the two begin differently."""
    example = row.example
    if example is None or isinstance(example.prompt, str):
        return Exchanges()
    answers = [read_parts(turn).answer for turn in example.prompt if turn["role"] == "assistant"]
    questions = row.asked
    if not (answers or example.images):
        turns = [turn for turn in _SPEAKER.split(example.question) if turn.strip()]
        if len(turns) > 2:
            answers, questions = [turns[-2]], [hash(_words(turns[-3])), hash(_words(turns[-1]))]
        elif turns:
            questions = [hash(_words(turns[-1]))]
    last_answer = read_parts(example.last_turn or {"content": example.completion or ""}).answer
    return Exchanges(
        hash((questions[-2], _words(answers[-1]))) if answers else None,
        hash((questions[-1], _words(last_answer))) if example.completion else None,
    )


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.casefold().split())


def _exact_hash(example: Example, images: Iterable[str]) -> str:
    text = json.dumps(example.prompt or example.completion, sort_keys=True, default=str)
    text += "".join(images)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
