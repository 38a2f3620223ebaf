"""What a chat template writes around an assistant's answer and its reasoning, found by rendering one."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gold.tokens.calls import NAME, PROBES, RESULT, CallForm, probe_arguments, probe_call, with_arguments_as
from gold.tokens.chat import ANSWER, QUESTION, TAG, after_question, render, shared_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# How a chat template writes the reasoning before an answer.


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
        found = TAG.search(self.closing)
        return found[0] if found else self.closing.strip()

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


def probe_reasoning(tokenizer: PreTrainedTokenizerBase) -> ReasoningForm:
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


# What a chat template writes around an assistant's answer, found by rendering one.


@dataclass(frozen=True)
class Turn:
    """A turn without reasoning is a header, `preamble`, `lead`, the answer, `trail`, `end_id`."""

    preamble: str = ""
    """Context that the template inserts, such as Qwen3's empty think block."""
    lead: str = ""
    """A space that joins the answer's first token, as in Mistral's template."""
    trail: str = ""
    end_id: int | None = None
    earlier_end_id: int | None = None
    """What stands for `end_id` once the conversation has gone on."""
    call_end_id: int | None = None
    """What ends a turn of tool calls."""
    reasoning: ReasoningForm = field(default_factory=ReasoningForm)
    fault: str = ""
    """Why this template's reasoning and calls cannot be used."""
    call_arguments: type | None = None
    """The type in which the template takes a call's arguments. None if it writes no calls."""
    calls: CallForm = field(default_factory=CallForm)
    prefill: str = ""
    """What a prompt has written of the reasoning's tags, unless the template is given options."""

    @cached_property
    def has_empty_block(self) -> bool:
        """Whether the `preamble` is an empty think block."""
        return bool(self.reasoning.empty_block.fullmatch(self.preamble))

    @property
    def block_to_write(self) -> str:
        """What a model writes to answer with no reasoning: an empty block, or the end of one that is open."""
        form = self.reasoning
        if form.is_open(self.prefill):
            return form.closing.lstrip() if form.closing.strip() == form.end_tag else ""
        return self.preamble if self.has_empty_block else ""


def probe_turn(tokenizer: PreTrainedTokenizerBase) -> Turn:
    if not tokenizer.chat_template:
        return Turn()
    prompt = render(tokenizer, [QUESTION], add_generation_prompt=True).partition(QUESTION["content"])[2]
    before, found, after = render(tokenizer, [QUESTION, ANSWER]).rpartition(ANSWER["content"])
    if not found:
        raise ValueError("its chat template leaves out the assistant's answer")
    form, before = probe_reasoning(tokenizer), before.partition(QUESTION["content"])[2]
    header = prompt.removesuffix(form.prefill(prompt))
    between = before.removeprefix(header) if before.startswith(header) else ""
    lead = " " if between.endswith(" ") else ""

    markers = _Markers(tokenizer)
    going_on = after_question(tokenizer, ANSWER, QUESTION).partition(ANSWER["content"])[2]
    earlier_end = markers.first(going_on)
    # GLM's turn ends where the next one's header begins.
    end = markers.first(after) or earlier_end
    trail = after.partition(end)[0] if end and end in after else ""
    turn = Turn(
        preamble=between.removesuffix(lead),
        lead=lead,
        trail=trail if trail.isspace() else "",
        end_id=markers.ids.get(end),
        earlier_end_id=markers.ids.get(earlier_end),
        reasoning=form,
        call_arguments=probe_arguments(tokenizer),
        prefill=form.prefill(prompt),
    )
    if form.is_own and form.end_tag == end:
        fault = f"its chat template ends every part of a turn with the stop token {end}"
        return replace(turn, reasoning=ReasoningForm(), fault=fault, call_arguments=None)
    if turn.call_arguments is None:
        return turn

    def written(message: Any, *later: Any) -> str:
        text = after_question(tokenizer, with_arguments_as(turn.call_arguments, message), *later)
        text = text.removeprefix(header)
        block = form.empty_block.match(text)
        return text[block.end() :] if block else text

    call, *others = map(written, PROBES)
    ending = markers.all(call.rpartition(NAME)[2])
    if end not in after:
        ending = markers.all(written(PROBES[0], RESULT).removeprefix(call))[:1]
    stops = [marker for marker in ending if marker in (end, earlier_end, tokenizer.eos_token)]
    call_end = (stops[:1] or ending[-1:] or [""])[0]
    return replace(turn, call_end_id=markers.ids.get(call_end), calls=CallForm.of(call, *others))


class _Markers:
    """The added tokens in a text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self.ids = {
            token.content: id
            for id, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip(" ▁\n\t") and id != tokenizer.unk_token_id
        }
        self._spellings = {id: spelling for spelling, id in self.ids.items()}

    def all(self, text: str) -> list[str]:
        ids = self._tokenizer(text, add_special_tokens=False, split_special_tokens=False)["input_ids"]
        return [self._spellings[id] for id in ids if id in self._spellings]

    def first(self, text: str) -> str:
        return next(iter(self.all(text)), "")
