"""Writes a conversation in one model's chat template, and finds the assistant's turns in the text."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from gold.data.rewriting import Places, has_tool_turns, with_readable_system_turns, without_tools
from gold.tokens.calls import RESULT, probe_call, with_arguments_as
from gold.tokens.chat import ANSWER, QUESTION, Message, after_question, render
from gold.tokens.turn import Turn, probe_turn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Unicode noncharacters, around the index of the turn that comes next.
_MARK = "\ufdd1{}\ufdd1"
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_PROBE = "ProbeText"
_SYSTEM_PROBE = {"role": "system", "content": _PROBE}
IMAGE_TEXTS = "gold_image_texts"
"""Among the options: a tuple of the placeholder, and the text that takes its place for each image."""


class Span(NamedTuple):
    """Where an assistant's preamble starts, where its text starts and ends, and where its stop token ends."""

    preamble: int
    start: int
    end: int
    stop_end: int


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, turn: Turn | None = None) -> None:
        self._tokenizer = tokenizer
        self._turn = turn or probe_turn(tokenizer)
        self._known_roles = {"system", "user", "assistant", "tool"}

    def write(self, messages: Sequence[Message], options: dict[str, Any], is_prompt: bool = True) -> str:
        """Roles that the template lacks are written into the turns that it has."""
        if IMAGE_TEXTS in options:
            options = dict(options)
            placeholder, *texts = options.pop(IMAGE_TEXTS)
            first, *rest = self.write(messages, options, is_prompt).split(placeholder, len(texts))
            return first + "".join(chain.from_iterable(zip(texts, rest, strict=False)))
        messages = self._as_taken(messages)
        messages = with_readable_system_turns(messages, self.places)
        for role in {message["role"] for message in messages} - self._known_roles:
            if not self._shows([QUESTION, {"role": role, "content": _PROBE}]):
                name = self._tokenizer.name_or_path
                raise ValueError(
                    f"the chat template of {name!r} rejects or leaves out turns with the role {role!r}"
                )
            self._known_roles.add(role)
        options = {**options, "add_generation_prompt": is_prompt}
        tools = options.get("tools")
        if isinstance(tools, list) and not self._reads_bare_tools:
            # LLaMA-Factory lists bare functions.
            options["tools"] = [
                {"type": "function", "function": tool} if isinstance(tool, dict) and "name" in tool else tool
                for tool in tools
            ]
        has_tools = has_tool_turns(messages)
        kind = self._turn.call_arguments
        if kind or not has_tools:
            try:
                return render(
                    self._tokenizer, [with_arguments_as(kind, turn) for turn in messages], **options
                )
            except ValueError:
                if not has_tools:
                    raise
        return render(self._tokenizer, without_tools(messages), **options)

    def rewrites(self, messages: Sequence[Message], options: dict[str, Any]) -> bool:
        """Whether the template has no place for some of these turns, or for a call of the tools."""
        if not self.places.calls and (options.get("tools") or has_tool_turns(messages)):
            return True
        return with_readable_system_turns(messages, self.places) != list(messages)

    def find_turns(
        self,
        messages: Sequence[Message],
        options: dict[str, Any],
        stops: Collection[str],
        is_prompt: bool = True,
    ) -> tuple[str, dict[int, Span]]:
        """The text, and the spans of the assistant's messages by index. `stops` spell the stop tokens."""
        messages = self._as_taken(messages)
        text, bounds = self._find_bounds(messages, options, is_prompt)
        spans = {}
        for index, (begin, limit) in bounds.items():
            is_last = not is_prompt and index == len(messages) - 1
            span = self._span(text[:limit], begin, messages[index], stops, is_last)
            if span:
                spans[index] = span
        return text, spans

    def check_writes_calls(
        self, messages: Sequence[Message], options: dict[str, Any], is_prompt: bool
    ) -> None:
        """Raises if the template loses a tool call, so that a model would read a result of nothing."""
        text, bounds = self._find_bounds(self._as_taken(messages), options, is_prompt)
        for index, message in enumerate(messages):
            names = [str(call["function"]["name"]) for call in message.get("tool_calls", ())]
            written = text[slice(*bounds.get(index, (0, 0)))]
            lost = [name for name in names if written.count(name) < names.count(name)]
            if index and lost:
                raise ValueError(
                    f"the chat template of {self._tokenizer.name_or_path!r} cannot write the call of "
                    f"{lost[0]!r} in turn {index + 1}. It may take only one call in a turn, or one round"
                )

    def _find_bounds(
        self, messages: Sequence[Message], options: dict[str, Any], is_prompt: bool
    ) -> tuple[str, dict[int, tuple[int, int]]]:
        """The text, and by index where each assistant's turn begins in it and a place that it ends before.

        The message before each turn is marked, so the template treats the turn itself as it always does.
        """
        turns = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        marked = list(messages)
        for index in [*turns, len(messages)] if is_prompt else turns:
            marked[index - 1] = _marked(messages[index - 1], index)
        pieces = _MARKS.split(self.write(marked, options, is_prompt))
        text, marks, length = "".join(pieces[::2]), {}, 0
        for piece, digits in zip(pieces[::2], pieces[1::2], strict=False):
            marks[int(digits)] = length = length + len(piece)

        headers: dict[tuple[str | int, bool], str | None] = {}
        bounds = {}
        for index, following in pairwise([*turns, len(messages)]):
            if index not in marks:
                continue
            # After two assistant turns in a row, the mark is inside the first.
            limit = marks.get(following, len(text)) if following > index + 1 else len(text)
            role = messages[index - 1]["role"]
            kind = index if role == "tool" and self._writes_text_after_results else role
            # A later turn, as with two calls for Llama, may have made `write` give all results to the user.
            for as_user in (False, True) if role == "tool" else (False,):
                if (kind, as_user) not in headers:
                    before = without_tools(messages[:index]) if as_user else messages[:index]
                    headers[kind, as_user] = self._header(before, options)
                header = headers[kind, as_user]
                if header is not None and (start := text.find(header, marks[index], limit)) >= 0:
                    bounds[index] = start + len(header), limit
                    break
        return text, bounds

    def _span(
        self, text: str, begin: int, message: Message, stops: Collection[str], is_last: bool
    ) -> Span | None:
        turn, form, start = self._turn, self._turn.reasoning, begin
        # A think block in the content is the data's, though it be empty.
        if (
            not message["content"].lstrip().startswith(form.opening.strip())
            or form.end_tag not in text[begin:]
        ):
            block = form.empty_block.match(text, begin)
            start = block.end() if block else begin
        if start == begin and text.startswith(turn.preamble, begin):
            start += len(turn.preamble)
        # gpt-oss ends its reasoning with the token that also ends an earlier answer.
        is_thinking = form.end_tag in stops and text.startswith(form.opening, start)
        after = text.find(form.end_tag, start) + 1 if is_thinking else start
        found = re.compile("|".join(map(re.escape, stops)) or "(?!)").search(text, after)
        if found:
            return Span(begin, start, *found.span())
        written = turn.lead + message["content"]
        if text.startswith(written, start) and "tool_calls" not in message:
            return Span(begin, start, start + len(written), start + len(written))
        return Span(begin, start, len(text), len(text)) if is_last else None

    def _header(self, before: Sequence[Message], options: dict[str, Any]) -> str | None:
        """What stands between the content of the last of `before` and an answer that is not the last."""
        mark = _MARK.format(0)
        try:
            text = self.write(
                [*before[:-1], {**before[-1], "content": f"a{mark}"}, ANSWER, QUESTION], options
            )
        except ValueError:
            return None
        header, found, _ = text.partition(mark)[2].partition(ANSWER["content"])
        header = header.removesuffix(self._turn.lead)
        return (
            header.removesuffix(self._turn.reasoning.prefill(header) or self._turn.preamble)
            if found
            else None
        )

    def _as_taken(self, messages: Sequence[Message]) -> list[Message]:
        """Changes single turns that would otherwise cost the conversation its format for calls."""
        turns = [
            {**turn, "content": ""} if "tool_calls" in turn and self._rejects_text_beside_calls else turn
            for turn in messages
        ]
        for index, (before, turn) in enumerate(pairwise(messages), 1):
            # Such as the result of a malformed call.
            is_lone = turn["role"] == "tool" and before["role"] == "assistant" and "tool_calls" not in before
            if is_lone and self._turn.call_arguments and not self._reads_lone_results:
                turns[index] = {"role": "user", "content": turn["content"]}
        return turns

    @cached_property
    def places(self) -> Places:
        return Places(
            system=self._shows([_SYSTEM_PROBE, QUESTION]),
            two_system_turns=self._shows([_SYSTEM_PROBE, _SYSTEM_PROBE, QUESTION], times=2),
            system_before_user=self._shows(
                [_SYSTEM_PROBE, QUESTION, ANSWER, _SYSTEM_PROBE, QUESTION], times=2
            ),
            # DeepSeek's moves such a turn to the top.
            system_last=_PROBE in after_question(self._tokenizer, _SYSTEM_PROBE, ANSWER),
            calls=self._turn.call_arguments is not None,
        )

    @cached_property
    def _writes_text_after_results(self) -> bool:
        """As Gemma 4 does with the text of a turn that calls, which then stands before the next turn."""
        return _PROBE in self._text_beside_call(RESULT).partition(RESULT["content"])[2]

    @cached_property
    def _rejects_text_beside_calls(self) -> bool:
        return self._turn.call_arguments is not None and not self._text_beside_call()

    def _text_beside_call(self, *later: Message) -> str:
        call = with_arguments_as(self._turn.call_arguments, {**probe_call(), "content": _PROBE})
        return after_question(self._tokenizer, call, *later)

    @cached_property
    def _reads_lone_results(self) -> bool:
        return self._shows([QUESTION, ANSWER, {**RESULT, "content": _PROBE}])

    @cached_property
    def _reads_bare_tools(self) -> bool:
        return self._shows([QUESTION], tools=[{"name": _PROBE, "description": "A", "parameters": {}}])

    def _shows(self, messages: list[Message], times: int = 1, **options: Any) -> bool:
        try:
            return render(self._tokenizer, messages, **options).count(_PROBE) >= times
        except ValueError:
            return False


def _marked(message: Message, index: int) -> Message:
    """Before trailing whitespace, which some templates trim."""
    content = message["content"]
    if not content and "tool_calls" in message:
        return message
    end = len(content.rstrip())
    return {**message, "content": content[:end] + _MARK.format(index) + content[end:]}
