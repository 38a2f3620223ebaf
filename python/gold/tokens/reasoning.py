"""How a chat template writes the reasoning before an answer."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gold.tokens.calls import probe_call
from gold.tokens.chat import ANSWER, TAG, after_question, shared_length

FIELDS = ("reasoning_content", "thinking", "reasoning")
_THOUGHT = "ProbeThought"
# For templates that name their tags, but leave it to the content to hold them.
_KNOWN = (("<think>\n", "\n</think>\n\n"), ("<|channel>thought\n", "\n<channel|>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class ReasoningForm:
    """After the assistant's header come `opening`, the reasoning, `closing` and the answer."""

    opening: str = _KNOWN[0][0]
    closing: str = _KNOWN[0][1]
    is_own: bool = False
    """If not, the template knows no reasoning, and a think block is text to it."""
    has_field: bool = False
    """Whether it takes the reasoning apart from the content."""

    @property
    def end_tag(self) -> str:
        """The part of `closing` that says that the reasoning is over."""
        return found[0] if (found := TAG.search(self.closing)) else self.closing.strip()

    @cached_property
    def empty_block(self) -> re.Pattern[str]:
        opening, closing = re.escape(self.opening.rstrip()), re.escape(self.closing.strip())
        # A longer closing holds the assistant's header, as any turn does.
        alone = "?" if self.closing.strip() == self.end_tag else ""
        return re.compile(rf"(?:{opening}\s*){alone}{closing}\s*" if self.is_own else "(?!)")

    @cached_property
    def header(self) -> re.Pattern[str]:
        """Where each part of a turn is a message of its own, what opens one, as far as it is written."""
        tags, channel = TAG.findall(self.closing)[1:], TAG.search(self.opening)
        if len(tags) < 2 or channel is None:
            return re.compile("((?!))")
        first, last, opens = map(re.escape, (tags[0], tags[-1], channel[0]))
        return re.compile(rf"((?:{first}|(?:\A ?[^\s<]+)?{opens}).*?(?:{last}|\Z))", re.DOTALL)

    def prefill(self, prompt: str) -> str:
        """The end of `prompt` that opens the reasoning, or that closes it before it has begun."""
        if not self.is_own:
            return ""
        found = re.search(rf"(?:{self.empty_block.pattern}|{re.escape(self.opening.rstrip())}\s*)\Z", prompt)
        return found[0] if found else ""

    def is_open(self, prefill: str) -> bool:
        return bool(prefill) and self.end_tag not in prefill


def probe_reasoning(tokenizer: Any) -> ReasoningForm:
    fields = dict.fromkeys(FIELDS, _THOUGHT)
    for options in ({}, {"enable_thinking": True}):
        before, _, rest = after_question(tokenizer, ANSWER | fields, **options).partition(_THOUGHT)
        closing, has_answer, _ = rest.partition(ANSWER["content"])
        if has_answer and closing.strip():
            prompt = after_question(tokenizer, add_generation_prompt=True, **options)
            return ReasoningForm(before[_header_length(prompt, before) :], closing, True, True)
    source = str(tokenizer.chat_template)
    for form in (ReasoningForm(*tags, is_own=True) for tags in _KNOWN):
        if form.end_tag in source or form.prefill(after_question(tokenizer, add_generation_prompt=True)):
            return replace(form, has_field=_THOUGHT in after_question(tokenizer, probe_call() | fields))
    return ReasoningForm()


def _header_length(prompt: str, before_reasoning: str) -> int:
    """A prompt can end at the header, or go on to open the reasoning or to close it."""
    if before_reasoning.startswith(prompt) and before_reasoning[len(prompt) :].strip():
        return len(prompt)
    shared = shared_length(prompt, before_reasoning)
    return min([shared, *[tag.start() for tag in TAG.finditer(before_reasoning)][-1:]])
