"""Turns an episode into one model's ids, which never depend on another model."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from gold.data.episode import Episode
from gold.data.template import Span, Template
from gold.data.turns import Encoded, EncodedTurn
from gold.tokens.chat import leading_bos_id
from gold.tokens.vocabulary import Vocabulary

# A Unicode noncharacter. Placed inside a special token's spelling, it marks that spelling as content.
_ESCAPE = "\ufdd0"


class Encoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._tokenizer = tokenizer = vocabulary.tokenizer
        self._bos_id = leading_bos_id(tokenizer)
        self._special_ids = {
            token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        spellings = sorted(self._special_ids, key=len, reverse=True)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._structural_ids = frozenset(vocabulary.core.special_ids())
        self._template = Template(tokenizer)
        added = tokenizer.added_tokens_decoder
        self._stops = {added[id].content: id for id in vocabulary.stop_ids if id in added}
        pads = (tokenizer.pad_token_id, *vocabulary.stop_ids, 0)
        self.pad_id: int = next(id for id in pads if id is not None)

    def __getstate__(self) -> dict[str, Any]:
        # A pickled Tokenizer forgets `encode_special_tokens`.
        return {name: value for name, value in vars(self).items() if name != "_continuation"}

    def encode(self, episode: Episode, completion_only: bool = False) -> Encoded:
        """With `completion_only`, no turn that the data calls part of the prompt is supervised."""
        episode = replace(episode, template_options=self._escape(episode.template_options))
        prompt, last = self._prompt(episode), len(episode.prompt)
        has_turns = episode.completion is not None or episode.has_earlier_answers
        earlier, context = (has_turns and self._earlier_turns(episode, completion_only)) or ({}, prompt)
        if episode.completion is None:
            return Encoded(prompt, earlier or {last: EncodedTurn(prompt, [])})
        written = None if episode.last_turn is None else self._written_answer(episode)
        if written is None:
            turn = self.answer(context, episode.completion, episode.conversational, episode.is_cut_off)
        else:
            turn = EncodedTurn(
                self._context(context, written, True), self._piecewise(written) + self.stop(True)
            )
        return Encoded(prompt, {**earlier, last: turn})

    def answer(self, prompt: list[int], text: str, conversational: bool, is_cut_off: bool) -> EncodedTurn:
        body = self._literal(self.vocabulary.lead(conversational) + text) if text else []
        stop = [] if is_cut_off else self.stop(conversational)
        return EncodedTurn(self._context(prompt, text, conversational), body + stop)

    def _prompt(self, episode: Episode) -> list[int]:
        if isinstance(episode.prompt, str):
            ids = self._tokenizer(episode.prompt, verbose=False)["input_ids"]
        else:
            ids = self._markup(self._template.write(self._escape(episode.prompt), episode.template_options))
        return ids or self._document_start()

    def _earlier_turns(
        self, episode: Episode, completion_only: bool
    ) -> tuple[dict[int, EncodedTurn], list[int]] | None:
        """The assistant's turns in the prompt, and the ids of the text that follows the last."""
        messages, first = episode.prompt, episode.prompt_turns if completion_only else 0
        if (
            isinstance(messages, str)
            or episode.sampled_by
            or all(turn["role"] != "assistant" for turn in messages[first:])
        ):
            return None
        text, spans = self._template.find_turns(
            self._escape(messages), episode.template_options, list(self._stops)
        )
        turns, last = {}, Span(0, 0, 0)
        for index, span in spans.items():
            if index >= first and messages[index].get("weight") != 0:
                stop = [self._stops[spelling]] if (spelling := text[span.end : span.stop_end]) else []
                body = self._piecewise(text[span.start : span.end])
                turns[index], last = EncodedTurn(self._after(text, last, span.start), body + stop), span
        return turns, self._after(text, last, len(text))

    def _after(self, text: str, turn: Span, end: int) -> list[int]:
        if not turn.stop_end:
            return self._markup(text[:end]) or self._document_start()
        if turn.end == turn.stop_end:
            return self._piecewise(text[turn.end : end])
        # With the stop token in front, since some tokenizers add a space after one.
        return self._markup(text[turn.end : end])[1:]

    def _written_answer(self, episode: Episode) -> str | None:
        """The last turn as the template writes it, with its tool calls or its reasoning."""
        messages = self._escape([*episode.prompt, episode.last_turn])
        text, spans = self._template.find_turns(
            messages, episode.template_options, list(self._stops), is_prompt=False
        )
        span = spans.get(len(messages) - 1)
        return None if span is None else text[span.start : span.end]

    def _context(self, prompt: list[int], completion: str, conversational: bool) -> list[int]:
        """The prompt and the template's preamble, unless the prompt or the completion has one already."""
        ids = self._piecewise(self.vocabulary.turn.preamble) if conversational else []
        opening = self.vocabulary.core.decode(ids[:1]).strip()
        has_own = prompt[-len(ids) :] == ids or (opening and completion.lstrip().startswith(opening))
        return prompt if has_own else prompt + ids

    def stop(self, conversational: bool) -> list[int]:
        stop_id = self.vocabulary.main_stop_id(conversational)
        return [] if stop_id is None else [stop_id]

    def keep_end(self, prompt: list[int], length: int) -> list[int]:
        """At most `length` of the last ids, still opening with BOS if the model expects one."""
        if len(prompt) <= length:
            return prompt
        if prompt[0] == self._bos_id and length > 1:
            return [prompt[0], *prompt[1 - length :]]
        return prompt[-length:]

    def _document_start(self) -> list[int]:
        for id in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if id is not None:
                return [id]
        raise ValueError(
            f"the prompt is empty, and the {self.vocabulary.role} has no BOS or EOS to start from"
        )

    def _escape(self, value: Any) -> Any:
        """Marks every special token's spelling in messages as text."""
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if not isinstance(value, str):
            return list(map(self._escape, value)) if isinstance(value, list) else value
        return self._special_pattern.sub(lambda match: match[0][0] + _ESCAPE + match[0][1:], value)

    def _markup(self, text: str) -> list[int]:
        if _ESCAPE in text:
            return self._piecewise(text)
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=False, verbose=False)[
            "input_ids"
        ]

    def _piecewise(self, text: str) -> list[int]:
        """Encodes special tokens as themselves, and escaped ones as text."""
        ids: list[int] = []
        for index, part in enumerate(self._special_pattern.split(text)):
            ids += [self._special_ids[part]] if index % 2 else self._literal(part.replace(_ESCAPE, ""))
        return ids

    def _literal(self, text: str) -> list[int]:
        ids = self._continuation.encode(text, add_special_tokens=False).ids
        if self._structural_ids.isdisjoint(ids) or len(text) == 1:
            return ids
        # Unigram lists special tokens among its pieces, and finds them unless they are cut in two.
        match = self._special_pattern.search(text)
        cut = match.start() + 1 if match and match.start() + 1 < len(text) else len(text) // 2
        return self._literal(text[:cut]) + self._literal(text[cut:])

    @cached_property
    def _continuation(self) -> Tokenizer:
        """The tokenizer as it behaves in mid-text: no prefix space, padding or special tokens."""
        pipeline = json.loads(self._tokenizer.backend_tokenizer.to_str())
        pipeline.update(padding=None, truncation=None)
        # Where whitespace is split off first (T5), the prefix is the only space that a word gets.
        if "WhitespaceSplit" not in json.dumps(pipeline["pre_tokenizer"]):
            for stage in ("normalizer", "pre_tokenizer"):
                pipeline[stage] = _without_prefix(pipeline[stage])
        tokenizer = Tokenizer.from_str(json.dumps(pipeline))
        tokenizer.encode_special_tokens = True
        return tokenizer


def transcribe(
    ids: list[int],
    writer: int,
    encoders: Sequence[Encoder],
    prompts: Sequence[list[int]],
    conversational: bool,
    shares_vocabulary: bool,
) -> list[EncodedTurn]:
    """Each side's turn for the `ids` that side `writer` sampled. The other reads their text."""
    vocabulary, reader, prompt = encoders[writer].vocabulary, encoders[1 - writer], prompts[1 - writer]
    body, stop = vocabulary.split_at_stop(ids)
    if shares_vocabulary:
        is_known = not stop or stop[0] in reader.vocabulary.stop_ids
        turn = [EncodedTurn(prompt, body + (stop if is_known else reader.stop(conversational)))]
    else:
        turn = [reader.answer(prompt, vocabulary.text(body, conversational), conversational, not stop)]
    turn.insert(writer, EncodedTurn(prompts[writer], body + stop))
    return turn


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
