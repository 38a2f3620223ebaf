"""An assistant's turn as reasoning, answer and tool calls, whichever way the data wrote it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gold.tokens.chat import Message
from gold.tokens.reasoning import FIELDS, ReasoningForm

_PLAIN = ReasoningForm()
_OPENING = re.compile(r"\s*<think>\s*")
# In quotes, the tag is only spoken of.
_CLOSING = re.compile(r"""(?<![`'"])</think>|</think>(?![`'"])""")
# An answer keeps the indent of its first line.
GAP = re.compile(r"\s*\n|[ ](?![ ])|")


class Parts(NamedTuple):
    answer: str
    reasoning: str | None = None
    calls: Sequence[dict[str, Any]] = ()
    tags: tuple[str, str] | None = None
    """The two ends of a think block as they were typed, with their spaces."""
    is_closed: bool = True
    """False for a turn that ends in mid-thought."""

    def text(self, form: ReasoningForm) -> str:
        """The reasoning and the answer, as the model writes them."""
        if self.reasoning is None:
            return self.answer
        is_typed = self.tags and not form.has_field and form.opening == _PLAIN.opening
        opening, closing = self.tags if self.tags and is_typed else (form.opening, form.closing)
        return opening + self.reasoning + (closing + self.answer if self.is_closed else "")

    def without_reasoning(self) -> "Parts":
        return Parts(self.answer, calls=self.calls)

    def message(self, form: ReasoningForm) -> Message:
        """As the template takes it."""
        message = {"role": "assistant", "content": self.answer if form.has_field else self.text(form)}
        fields = dict.fromkeys(FIELDS, self.reasoning) if form.has_field and self.reasoning else {}
        return message | fields | ({"tool_calls": list(self.calls)} if self.calls else {})


def read_parts(message: Message) -> Parts:
    content, parts = message["content"], _split(message["content"])
    given = [text.strip() for name in FIELDS if isinstance(text := message.get(name), str) and text.strip()]
    if given and parts.reasoning not in ("", *given) and not _OPENING.match(content):
        parts = Parts(content)
    if set(given) - {parts.reasoning}:
        thoughts = dict.fromkeys(filter(None, [*given, parts.reasoning]))
        parts = parts._replace(reasoning="\n\n".join(thoughts), tags=None)
    return parts._replace(calls=message.get("tool_calls", ()))


def _split(content: str) -> Parts:
    opening = _OPENING.match(content)
    thought, *after = _CLOSING.split(content[opening.end() if opening else 0 :], maxsplit=1)
    closes, rest = (_PLAIN.end_tag, after[0]) if after else ("", "")
    # Anywhere else, a block is something that the answer speaks of.
    if not opening and (not closes or "<think>" in thought):
        return Parts(content)
    gap, reasoning = match[0] if (match := GAP.match(rest)) else "", thought.rstrip() if closes else thought
    tags = opening[0] if opening else _PLAIN.opening, thought[len(reasoning) :] + closes + gap
    return Parts(rest[len(gap) :], reasoning.lstrip(), (), tags, bool(closes))
