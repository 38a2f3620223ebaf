"""Tokenizes a template's text, in which a special token is one unless it came from the data."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer
from tokenizers.models import BPE

from gold._core import Vocabulary
from gold.tokens.chat import IMAGE

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A Unicode noncharacter. Placed inside a special token's spelling, it marks that spelling as content.
_ESCAPE = "\ufdd0"


class Markup:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, core: Vocabulary) -> None:
        self._tokenizer, self._core = tokenizer, core
        self._special_ids = {
            token.content: id for id, token in self._tokenizer.added_tokens_decoder.items() if token.special
        }
        spellings = sorted(self._special_ids, key=len, reverse=True)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._structural_ids = frozenset(core.special_ids())
        self._special_bytes = {id: spelling.encode() for spelling, id in self._special_ids.items()}

    def __getstate__(self) -> dict[str, Any]:
        # A pickled Tokenizer forgets `encode_special_tokens`.
        return {name: value for name, value in vars(self).items() if name != "_continuation"}

    def spellings(self, ids: Iterable[int]) -> list[bytes]:
        """Each token as a template writes it, special ones too."""
        return [self._special_bytes.get(id) or self._core.token_bytes(id) for id in ids]

    def decode(self, ids: Iterable[int]) -> str:
        """The text that `piecewise` would take for `ids`."""
        return "".join(
            b"".join(self.spellings(run)).decode()
            if is_special
            else self.escape(self._core.decode(list(run)))
            for is_special, run in groupby(ids, self._structural_ids.__contains__)
        )

    def has_special(self, text: str) -> bool:
        return self._special_pattern.search(text) is not None

    def content(self, text: str) -> str:
        """Without special tokens, and with what only looks like one as it was typed."""
        return _unmarked(self._special_pattern.sub("", text))

    def escape(self, value: object) -> Any:
        """Marks every special token's spelling in messages as text."""
        return _each_text(
            value, partial(self._special_pattern.sub, lambda tag: tag[0][0] + _ESCAPE + tag[0][1:])
        )

    def unescape(self, value: object) -> Any:
        return _each_text(value, _unmarked)

    def encode(self, text: str) -> list[int]:
        if _ESCAPE in text:
            return self.piecewise(text)
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=False, verbose=False)[
            "input_ids"
        ]

    def piecewise(self, text: str) -> list[int]:
        """Encodes special tokens as themselves, and escaped ones as text."""
        ids: list[int] = []
        for index, part in enumerate(self._special_pattern.split(text)):
            ids += [self._special_ids[part]] if index % 2 else self.literal(part.replace(_ESCAPE, ""))
        return ids

    def literal(self, text: str) -> list[int]:
        ids = self._continuation.encode(text, add_special_tokens=False).ids
        if self._structural_ids.isdisjoint(ids) or len(text) == 1:
            return ids
        # Unigram lists special tokens among its pieces, and finds them unless they are cut in two.
        match = self._special_pattern.search(text)
        cut = match.start() + 1 if match and match.start() + 1 < len(text) else len(text) // 2
        return self.literal(text[:cut]) + self.literal(text[cut:])

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """The characters of `text` that each of its tokens covers, when it is read as plain text."""
        return self._continuation.encode(text, add_special_tokens=False).offsets

    @cached_property
    def _continuation(self) -> Tokenizer:
        """The tokenizer as it behaves in mid-text: no prefix space, padding or special tokens."""
        whole = self._tokenizer.backend_tokenizer
        # The vocabulary is shared, since copying it through JSON would take seconds.
        stages = Tokenizer(BPE())
        stages.normalizer, stages.pre_tokenizer = whole.normalizer, whole.pre_tokenizer
        pipeline = json.loads(stages.to_str())
        # Where whitespace is split off first (T5), the prefix is the only space that a word gets.
        if "WhitespaceSplit" not in json.dumps(pipeline["pre_tokenizer"]):
            for stage in ("normalizer", "pre_tokenizer"):
                pipeline[stage] = _without_prefix(pipeline[stage])
        tokenizer = Tokenizer.from_str(json.dumps(pipeline))
        tokenizer.model, tokenizer.post_processor = whole.model, whole.post_processor
        tokenizer.add_tokens([token for _, token in sorted(whole.get_added_tokens_decoder().items())])
        tokenizer.encode_special_tokens = True
        return tokenizer


def _unmarked(text: str) -> str:
    return text.replace(_ESCAPE, "").replace(IMAGE, "\ufffd")


def _each_text(value: object, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_each_text(key, change): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _without_prefix(step: dict[str, Any] | None) -> dict[str, Any] | None:
    match step:
        case None | {"type": "Prepend"}:
            return None
        case {"type": "Replace", "pattern": {"Regex": pattern}} if pattern.startswith(("\\A", "^")):
            return None
        case {"type": "Metaspace"}:
            return {**step, "prepend_scheme": "never"}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return {**step, "add_prefix_space": False}
        case {"type": "Sequence"}:
            key = "normalizers" if "normalizers" in step else "pretokenizers"
            return {**step, key: list(filter(None, map(_without_prefix, step[key])))}
    return step
