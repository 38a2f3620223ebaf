"""One model's tokenizer, with the bytes of its tokens and the ids that stop it."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gold import _core
from gold.tokens.adapters import EARLIER, RECORD, find_file, tokenizer_home
from gold.tokens.chat import RAW_MARK
from gold.tokens.markup import Markup
from gold.tokens.turn import probe_turn
from gold.tokens.vision import Vision, is_processor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(source: Any, **options: Any) -> Any:
    """A transformers tokenizer from a tokenizer, a processor, a hub name or a folder.

    An adapter that was saved without a tokenizer gets its base model's.
    """
    # Imported here so that a process pays for transformers only when it needs a tokenizer.
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if isinstance(source, Tokenizer):
        return PreTrainedTokenizerFast(tokenizer_object=source)
    if not isinstance(source, str | os.PathLike):
        return getattr(source, "tokenizer", source)
    name, options = tokenizer_home(source, options)
    try:
        # Where mistral-common is installed, transformers prefers its tokenizer, which has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(name, **options, mistral_format=False)
    # `tokenizers` reports a malformed file as a bare Exception.
    except Exception as error:
        if os.path.exists(os.path.join(name, "gold_store.json")):
            raise ValueError(f"{name} is a store and no model. Give it as the data") from None
        saved = sorted(Path(name).glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))
        if (saved or Path(name, RECORD).exists()) and not find_file(name, "tokenizer_config.json", {}):
            remedy = f"Resume it, or name its checkpoint {saved[-1]}" if saved else "Start it again"
            raise ValueError(
                f"the run in {name} has not finished. {remedy}. Any model that was there before is now in "
                f"{Path(name, EARLIER)}"
            ) from None
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"cannot load a tokenizer from {name!r}: {error}") from error
    # Older vision models keep their template where only a processor looks for it, and prefers it.
    processors_template = find_file(name, "chat_template.json", options)
    if processors_template is not None:
        tokenizer.chat_template = json.loads(processors_template.read_bytes())["chat_template"]
    if str(tokenizer.chat_template).startswith(RAW_MARK):
        tokenizer.chat_template = None
    return tokenizer


class Vocabulary:
    """What gold knows about one side's tokens. `role` is "student" or "teacher"."""

    def __init__(
        self,
        role: str,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Iterable[int],
        head_width: int | None,
        conversational: bool,
    ) -> None:
        self.role, self.conversational = role, conversational
        self.has_rewritten_turns = False
        """Whether it has met turns that its template has no place for. A saved one then rewrites them."""
        self.processor = tokenizer if is_processor(tokenizer) else None
        self.tokenizer = tokenizer = load_tokenizer(tokenizer)
        if self.processor is not None and not tokenizer.chat_template:
            # On copies, since both may be the user's.
            self.processor = copy.copy(self.processor)
            self.tokenizer = self.processor.tokenizer = tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = self.processor.chat_template
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(
                f"the {role} tokenizer must be a hub name, a folder or a tokenizer backed by the "
                f"`tokenizers` library, which tells what each token spells; got {type(tokenizer).__name__}"
            )
        if head_width is not None and head_width < 1:
            raise ValueError(f"{role}_head_width must be positive, got {head_width}")
        try:
            self.turn = probe_turn(tokenizer)
            self._extra_stop_ids = (*stop_ids, self.turn.call_end_id)
            self.stop_ids = self._stops(conversational)
            self.core = _core.Vocabulary(tokenizer.backend_tokenizer.to_str(), self.stop_ids, head_width)
        except ValueError as error:
            raise ValueError(
                f"the {role} tokenizer {tokenizer.name_or_path!r} cannot be used: {error}"
            ) from None

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """By spelling."""
        return {token.content: id for id, token in self.tokenizer.added_tokens_decoder.items()}

    @cached_property
    def line_break_ids(self) -> list[int]:
        """The tokens that have a line break in them."""
        return [id for id in range(len(self.core)) if b"\n" in self.core.token_bytes(id)]

    @cached_property
    def markup(self) -> Markup:
        return Markup(self.tokenizer, self.core)

    @cached_property
    def vision(self) -> Vision | None:
        return None if self.processor is None else Vision(self.processor, self.markup)

    @property
    def renamed_stop(self) -> int | None:
        """The token that a template puts for the stop token in earlier turns, if it stops nothing itself."""
        return (
            None
            if self.turn.earlier_end_id in self.stop_ids or not self.stop_ids
            else self.turn.earlier_end_id
        )

    @property
    def has_whole_indents(self) -> bool:
        """Whether an indent keeps its last space, as in Pythia and Gemma, or gives it to the next word."""
        ids = self.tokenizer("a\n    b", add_special_tokens=False)["input_ids"]
        *_, indent, word = [b"", b"", *map(self.core.token_bytes, ids)]
        return indent.endswith(b"  ") and word == b"b"

    def main_stop_id(self, conversational: bool) -> int | None:
        return next(iter(self._stops(conversational)), None)

    def _stops(self, conversational: bool) -> tuple[int, ...]:
        own = [self.turn.end_id, self.tokenizer.eos_token_id]
        ordered = [*(own if conversational else reversed(own)), *self._extra_stop_ids]
        return tuple(dict.fromkeys(id for id in ordered if id is not None))

    def split_at_stop(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """A sample's text, and its first stop token if it has one."""
        end = next((position for position, id in enumerate(ids) if id in self.stop_ids), len(ids))
        return ids[:end], ids[end : end + 1]

    def without_padding(self, ids: list[int]) -> list[int]:
        """`generate` also pads a row that has ended on no stop token of gold's, as with `stop_strings`."""
        pad_id, end = self.tokenizer.pad_token_id, len(ids)
        while end and ids[end - 1] == pad_id and pad_id not in self.stop_ids:
            end -= 1
        return ids[:end]

    @property
    def must_write_empty_block(self) -> bool:
        """Whether its answers begin with an empty think block, which their prompts lack or leave open."""
        turn = self.turn
        is_in_prompt = turn.prefill and not turn.reasoning.is_open(turn.prefill)
        return self.conversational and bool(turn.block_to_write) and not is_in_prompt

    @property
    def must_close_open_block(self) -> bool:
        """Whether its prompts open a think block, which even a plain answer has to end first."""
        return self.must_write_empty_block and bool(self.turn.prefill)

    def empty_block_length(self, ids: Sequence[int] | NDArray[np.int64]) -> int:
        """Returns how many of a turn's first `ids` are its template's empty think block."""
        # By bytes, since the block's last line breaks may be split in another way before an answer.
        block = self.turn.block_to_write.encode()
        spellings = self.markup.spellings(list(map(int, ids[: len(block)])))
        if not b"".join(spellings).startswith(block):
            return 0
        return sum(end <= len(block) for end in accumulate(map(len, spellings)))

    def lead(self, conversational: bool) -> str:
        return self.turn.lead if conversational else ""

    def text(self, ids: list[int], conversational: bool) -> str:
        """What a completion says, without the spaces that belong to the template."""
        if not conversational:
            return self.core.decode(ids)
        form, text = self.turn.reasoning, self.core.decode(ids)
        if form.is_own and self.markup.has_special(form.end_tag):
            # Without its special tokens, reasoning could not be told from the answer.
            text = b"".join(self.markup.spellings(id for id in ids if id not in self.stop_ids)).decode(
                errors="ignore"
            )
        return text.removeprefix(self.turn.lead).removesuffix(self.turn.trail)
