"""Fits a BPE tokenizer to some text: adds the merges that shorten it most, or drops what it never needs.

Both work on the JSON of a `tokenizers.Tokenizer`.
"""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import Any

from tokenizers import Tokenizer

Pipeline = dict[str, Any]
Word = tuple[str, ...]
"""The tokens of a stretch of text that no token reaches out of."""

_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
_SPACE = "▁"
# A token that the text has only once would shorten no other text.
_LEAST_USES = 2


def check_is_plain_bpe(pipeline: Pipeline, name: str) -> None:
    model = pipeline["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise ValueError(
            f"tokens can be added and dropped only in plain BPE, and the tokenizer of {name!r} is not that. "
            "Give the model another one too, with --tokenizer"
        )


def add_tokens(pipeline: Pipeline, words: Counter[Word], count: int) -> int:
    """Goes on with BPE's training, for up to `count` more tokens. Returns how many it has added.

    The new merges come after all others, so text that has none of them keeps its ids.
    """
    vocabulary, merges = pipeline["model"]["vocab"], pipeline["model"]["merges"]
    # `tokenizers` would number them anew, after the new tokens.
    vocabulary |= {token["content"]: token["id"] for token in pipeline["added_tokens"]}
    first_id, savings = max(vocabulary.values()) + 1, _Savings(words, vocabulary)
    for added in range(count):
        parts = savings.best()
        if parts is None:
            return added
        vocabulary["".join(parts)] = first_id + added
        if len(parts) == 2:
            merges.append(list(parts))
        savings.apply(parts)
    return count


def count_words(tokenizer: Tokenizer, texts: Iterable[str]) -> Counter[Word]:
    """Returns the words of `texts`. A character that is spelled in fallback bytes stands as itself."""
    added, words = tokenizer.get_added_tokens_decoder(), Counter[Word]()
    for text in texts:
        encoding = tokenizer.encode(text, add_special_tokens=False)
        tokens = zip(encoding.word_ids, encoding.ids, encoding.tokens, strict=True)
        for (_, is_added), run in groupby(tokens, lambda token: (token[0], token[1] in added)):
            if not is_added:
                words.update(_split_at_spaces(_with_whole_characters([token for *_, token in run])))
    return words


def _with_whole_characters(tokens: list[str]) -> Iterator[str]:
    for is_fallback, run in groupby(tokens, lambda token: bool(_FALLBACK_BYTE.fullmatch(token))):
        found = list(run)
        yield from bytes(int(token[3:5], 16) for token in found).decode() if is_fallback else found


def _split_at_spaces(tokens: Iterable[str]) -> Iterator[Word]:
    """SentencePiece takes a whole text as one word, though none of its tokens reaches over a space."""
    word: list[str] = []
    for token in tokens:
        if word and token.startswith(_SPACE):
            yield tuple(word)
            word = []
        word.append(token)
    yield tuple(word)


class _Savings:
    """How many tokens each candidate would save.

    A candidate is a pair of tokens, or a character that the vocabulary lacks, which saves its fallback bytes.
    """

    def __init__(self, words: Counter[Word], vocabulary: dict[str, int]) -> None:
        self._words, self._counts, self._vocabulary = list(words), list(words.values()), vocabulary
        self._uses = Counter[Word]()
        self._places: dict[Word, set[int]] = defaultdict(set)
        """The words that have each candidate, or once had it."""
        self._known: list[list[Word]] = [[] for _ in words]
        """The candidates of each word."""
        self._heap: list[tuple[int, Word]] = []
        """An entry counts only while its saving is still the candidate's."""
        self._recount(range(len(words)))

    def best(self) -> Word | None:
        while self._heap:
            negated, parts = heapq.heappop(self._heap)
            if -negated == self._saving(parts) and "".join(parts) not in self._vocabulary:
                return parts
        return None

    def apply(self, parts: Word) -> None:
        """Call it once the vocabulary has the token that `parts` make."""
        places = self._places.pop(parts)
        if len(parts) == 2:
            for place in places:
                self._words[place] = _merged(self._words[place], parts)
        self._recount(places)

    def _saving(self, parts: Word) -> int:
        return self._uses[parts] * (1 if len(parts) == 2 else len(parts[0].encode()) - 1)

    def _recount(self, places: Iterable[int]) -> None:
        changed: set[Word] = set()
        for place in places:
            word, old = self._words[place], self._known[place]
            new: list[Word] = [(token,) for token in word if token not in self._vocabulary]
            new += [pair for pair in pairwise(word) if all(token in self._vocabulary for token in pair)]
            for parts in old:
                self._uses[parts] -= self._counts[place]
            for parts in new:
                self._uses[parts] += self._counts[place]
                self._places[parts].add(place)
            self._known[place] = new
            changed.update(old, new)
        for parts in changed:
            if self._uses[parts] >= _LEAST_USES and self._saving(parts):
                heapq.heappush(self._heap, (-self._saving(parts), parts))


def _merged(word: Word, pair: Word) -> Word:
    tokens: list[str] = []
    for token in word:
        if tokens and (tokens[-1], token) == pair:
            tokens[-1] += token
        else:
            tokens.append(token)
    return tuple(tokens)


def drop_tokens(pipeline: Pipeline, used_ids: set[int]) -> None:
    """Keeps the used tokens, those that BPE makes on its way to them, and all that any other text needs.

    Text that has only used tokens is split as before. The ids close up, in their old order.
    """
    model, added = pipeline["model"], pipeline["added_tokens"]
    ranks = {tuple(pair): rank for rank, pair in enumerate(model["merges"])}
    kept = {token["content"] for token in added} | {_SPACE, model["unk_token"]}
    for token, id in model["vocab"].items():
        is_alphabet = _FALLBACK_BYTE.fullmatch(token) if model["byte_fallback"] else len(token) == 1
        if is_alphabet:
            kept.add(token)
        elif id in used_ids:
            kept.update(_on_the_way_to(token, ranks))
    old_ids = model["vocab"] | {token["content"]: token["id"] for token in added}
    new_ids = {token: id for id, token in enumerate(sorted(kept & old_ids.keys(), key=old_ids.__getitem__))}
    model["vocab"] = new_ids
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= new_ids.keys()]
    for token in added:
        token["id"] = new_ids[token["content"]]
    _renumber(pipeline["post_processor"], new_ids)
    pipeline["padding"] = None


def _on_the_way_to(token: str, ranks: dict[Word, int]) -> set[str]:
    """Returns `token`, its characters, and all that BPE merges them into."""
    word, found = tuple(token), {token, *token}
    while pairs := [pair for pair in pairwise(word) if pair in ranks]:
        first = min(pairs, key=ranks.__getitem__)
        at = list(pairwise(word)).index(first)
        word = (*word[:at], "".join(first), *word[at + 2 :])
        found.add(word[at])
    return found


def _renumber(processor: Pipeline | None, ids: dict[str, int]) -> None:
    """Gives a post-processor the new ids of the tokens that it adds."""
    if processor is None:
        return
    for inner in processor.get("processors", ()):
        _renumber(inner, ids)
    for special in processor.get("special_tokens", {}).values():
        special["ids"] = [ids[token] for token in special["tokens"]]
    for name in processor.keys() & {"sep", "cls"}:
        processor[name][1] = ids[processor[name][0]]
