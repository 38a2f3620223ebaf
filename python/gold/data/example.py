"""A row as text, which any model can read, and one model's ids for its turns."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gold.tokens.chat import IMAGE, Message
from gold.tokens.turn import FIELDS, ReasoningForm

if TYPE_CHECKING:
    from gold.data.stored import Stored


# An assistant's turn as reasoning, answer and tool calls, whichever way the data wrote it.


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
    match = GAP.match(rest)
    gap, reasoning = match[0] if match else "", thought.rstrip() if closes else thought
    tags = opening[0] if opening else _PLAIN.opening, thought[len(reasoning) :] + closes + gap
    return Parts(rest[len(gap) :], reasoning.lstrip(), (), tags, bool(closes))


class EncodedTurn(NamedTuple):
    context: list[int]
    completion: list[int]


@dataclass(frozen=True)
class Encoded:
    prompt: list[int]
    """The ids from which the model would generate. Never empty."""
    turns: dict[int, EncodedTurn]
    """The supervised turns, by their place in the conversation."""
    unread: int = 0
    """How many tokens of the assistant's turns the template has left out."""


Turns = Sequence[Sequence[EncodedTurn]]
"""A row: for each supervised turn, the student's ids and the teacher's."""


def shared_turns(sides: Sequence[Encoded]) -> Turns:
    """A turn that only one template writes becomes context."""
    rows: list[list[EncodedTurn]] = []
    for side in sides:
        rows.append([])
        before: list[int] = []
        for place, (context, completion) in side.turns.items():
            if all(place in other.turns for other in sides):
                rows[-1].append(EncodedTurn(before + context, completion))
                before = []
            else:
                before += context + completion
    return list(zip(*rows, strict=True)) or [[EncodedTurn(side.prompt, []) for side in sides]]


# Few tokens are longer than the first, and no long text's are on average longer than the second.
_CHARACTERS_A_TOKEN, _MEAN_CHARACTERS_A_TOKEN = 128, 16
_LONG_TEXT = 1 << 17


class Sample(NamedTuple):
    """A completion as its model wrote it."""

    ids: list[int]
    text: str
    """Without special tokens."""
    log_probabilities: Sequence[float] | None = None
    """Of the ids that were sampled, if the sampler keeps weights of its own."""
    turns: Encoded | None = None
    """Of a tool loop: each turn's own ids, after the ids that the model had read before it."""
    outcomes: tuple[str, ...] = ()
    """How each of its calls ended."""
    environment: Any = None
    is_truncated: bool = False
    """Whether the loop ran out of room, in a turn or for a result."""
    teacher: int | None = None
    """The index of the teacher that wrote it, or None if the student did."""

    @property
    def last_turn(self) -> list[int]:
        return self.ids if self.turns is None else [*self.turns.turns.values()][-1].completion


@dataclass(frozen=True)
class Example:
    """A row of the data, read. It stays this until the loss, and a step adds its sample and advantage."""

    prompt: str | list[Message]
    completion: str | None
    last_turn: Message | None = None
    """The completion's whole message, if a template writes more of it than its content."""
    prompt_turns: int = 0
    """How many messages the data calls the prompt."""
    template_options: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0
    columns: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The names, in lower case, that the text came from."""
    sampled_by: str | None = None
    """The role of the model that wrote the completion. Earlier turns are then only context."""
    is_cut_off: bool = False
    """Whether the completion ends without a stop token."""
    stored: "Stored | None" = field(default=None, compare=False, repr=False)
    """What a store holds beside the text."""
    privileged_context: str | None = None
    """Text that only the teacher reads."""
    teacher_id: str | None = None
    images: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    """One for each mark in the prompt: as the data gives it, or once a collator has read the row, opened."""
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """All of its columns, for the user's functions."""
    number: int | None = field(default=None, compare=False, repr=False)
    """Its row's index in the training data."""

    # What a step adds.
    sample: Sample | None = field(default=None, compare=False, repr=False)
    advantage: float | None = field(default=None, compare=False, repr=False)
    """How much better its reward is than its prompt's other samples', times the policy term's weight."""
    notes: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """Its rewards, and whatever else the log of completions shows beside it."""
    is_filler: bool = field(default=False, compare=False, repr=False)
    """Whether it is only there to give its process as full a batch as the others, and is not taught."""

    @property
    def is_on_policy(self) -> bool:
        return self.sampled_by == "student"

    @property
    def conversational(self) -> bool:
        return not isinstance(self.prompt, str)

    @property
    def is_document(self) -> bool:
        return self.prompt == "" and self.completion is not None

    @property
    def is_tool_loop(self) -> bool:
        """Then all turns after the `prompt_turns` were sampled, or are results."""
        return self.sample is not None and self.sample.turns is not None

    @property
    def is_by_teacher(self) -> bool:
        """Whether it is a store's row whose answer the teacher wrote."""
        return self.stored is not None and self.stored.is_by_teacher

    @property
    def has_earlier_answers(self) -> bool:
        """Whether a whole conversation, though it has no completion, has turns to learn from."""
        return self.completion is None and self.has_earlier_turns_to_teach

    @property
    def has_earlier_turns_to_teach(self) -> bool:
        """Whether the assistant has spoken before the last turn, in a turn that the data wants taught."""
        if isinstance(self.prompt, str) or (self.completion is None and "prompt" in self.columns):
            return False
        return any(turn["role"] == "assistant" and turn.get("weight") != 0 for turn in self.prompt[1:])

    @property
    def question(self) -> str:
        """The last turn if that is the user's, or a prompt that is plain text. Otherwise it is empty."""
        if isinstance(self.prompt, str):
            return self.prompt
        return "".join(turn["content"] for turn in self.prompt[-1:] if turn["role"] == "user")

    def unanswered(self) -> "Example":
        return replace(self, completion=None, last_turn=None, is_cut_off=False, stored=None)

    def with_question(self, change: Callable[[str], str]) -> "Example":
        """With that change to the last user's turn, or to a prompt that is plain text."""
        if isinstance(self.prompt, str):
            return replace(self, prompt=change(self.prompt))
        turns = list(self.prompt)
        for index in [index for index, turn in enumerate(turns) if turn["role"] == "user"][-1:]:
            turns[index] = {**turns[index], "content": change(turns[index]["content"])}
        return replace(self, prompt=turns)

    def with_context_for(self, positions: int | None) -> "Example":
        """Without the end of a privileged context that is far longer than a teacher's `positions`."""
        if positions is None or not self.privileged_context:
            return self
        return replace(self, privileged_context=self.privileged_context[: _most_characters(positions)])

    def shortened(self, max_length: int | None) -> "Example":
        """Without the middle of any text that is far too long, since truncation keeps only one end."""
        if max_length is None:
            return self
        end = _most_characters(max_length)

        def cut(value: object) -> Any:
            if isinstance(value, dict):
                return {key: cut(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(cut, value))
            if not isinstance(value, str) or len(value) <= 2 * end:
                return value
            return value[:end] + IMAGE * value[end:-end].count(IMAGE) + value[-end:]

        return replace(
            self, prompt=cut(self.prompt), completion=cut(self.completion), last_turn=cut(self.last_turn)
        )


def _most_characters(tokens: int) -> int:
    """More than any ordinary text of so many `tokens` has."""
    return min(_CHARACTERS_A_TOKEN * tokens, max(_MEAN_CHARACTERS_A_TOKEN * tokens, _LONG_TEXT))


class Excerpt(Protocol):
    """A part of a row that is taught as a row of its own: a document's window, or a conversation's turn."""

    def of(self, whole: Example, /) -> Example: ...
