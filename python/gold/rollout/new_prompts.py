"""Has a model write new prompts, like some real ones or for a task that is described to it.

Each request is a conversation in which the model seems to have written a few of the real prompts already, and
is asked for one more. Even a small model can go on with that, and its reply needs no parsing.
"""

import json
import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from gold.data.encoder import Encoder
from gold.data.example import Example
from gold.data.samples import parse_sample
from gold.data.tensors import Prompt
from gold.data.variation import PromptMixer, plain, reserved_texts
from gold.generation.base import Generator, sampling_config, seeded
from gold.models.origin import digest
from gold.models.profile import Profile
from gold.tokens.chat import Message
from gold.tokens.vocabulary import Vocabulary

FILE_NAME, FORMAT_VERSION = "gold_prompts.jsonl", 1
_FIRST_REQUEST = (
    "I am collecting messages that users send to an assistant for one task.{description} "
    "Write one such message. Reply with the message alone, and do not answer it."
)
_NEXT_REQUEST = "Write another in the same form, with other details."
# A chat model's own line before the prompt, such as "Sure! Here is another one:".
_PREAMBLE = re.compile(
    r"(?i)\s*(\w+( \w+)?[!,.] )?here(['’]s| is) (another|one( more)?|an?( new)?)"
    r"( (one|message|example|prompt)\b[^\n]{0,80})?:\s*\n"
)
_TOP_P = 0.95

_REQUESTS_A_ROUND, _TRIES_A_PROMPT = 32, 4
# Requests that show the same examples are read only once, by gold's decoder and by a server's cache.
_REQUESTS_ALIKE = 4
_MOST_EXAMPLES, _MOST_EXAMPLE_CHARACTERS = 6, 4000
# With fewer real prompts, the first written ones serve as examples too. Requests would otherwise be alike.
_FEWEST_TO_SHOW = 8
_ROOM_WITHOUT_EXAMPLES, _LEAST_ROOM, _ROOM_TO_REASON = 256, 64, 2048
_MOST_FOREIGN_SHARE = 0.05


class Request(NamedTuple):
    turns: list[Message]
    room: int
    """The most tokens that the prompt may take."""
    key: str
    """Differs between requests with equal turns, and seeds the reply."""


Ask = Callable[[list[Request]], list[str | None]]
"""Gives a model's reply to each request, or None where that did not end."""


class NewPrompts(NamedTuple):
    prompts: list[str]
    examples: int
    """So many of the first may have been shown as examples in later requests."""


class TooFewPromptsError(ValueError):
    pass


def write_prompts(
    ask: Ask,
    count: int,
    real: Sequence[str],
    description: str | None,
    seed: int,
    judged: Collection[str],
    spent: int = 0,
    must_succeed: bool = True,
) -> NewPrompts:
    """Returns `count` distinct prompts, or fewer with a warning. If it `must_succeed`, half is the least.

    None is one of the `real` prompts, or one of those that are `judged`, which are in their `plain` form. A
    higher `count` repeats the requests of a lower one first, so saved replies stay of use. The first `spent`
    requests gave too few in an earlier attempt, and do not count as tries.
    """
    real = list(dict.fromkeys(real))
    inspector = Inspector(real, judged)
    written: list[str] = []
    faults: Counter[str] = Counter()
    most_examples = max(_FEWEST_TO_SHOW - len(real), 0)
    for first in range(0, spent + _TRIES_A_PROMPT * count, _REQUESTS_A_ROUND):
        shown = real + written[:most_examples]
        numbers = range(first, first + _REQUESTS_A_ROUND)
        for reply in ask([_request(shown, description, seed, number) for number in numbers]):
            prompt = inspector.as_prompt(reply or "")
            if fault := inspector.fault(prompt):
                faults[fault] += 1
            else:
                written.append(prompt)
        # A model that wrote nothing of use in a whole round will not start to.
        if len(written) >= count or (not written and first >= spent):
            break

    if len(written) < count:
        causes = ", ".join(f"{times:,} {fault}" for fault, times in faults.most_common())
        problem = (
            f"only {len(written):,} of {count:,} new prompts were usable. Of the other replies, {causes}"
        )
        if 2 * len(written) < count and must_succeed:
            raise TooFewPromptsError(
                f"{problem}. A model that is tuned for one task often cannot write prompts: name a general "
                "chat model as prompt_writer"
            )
        warnings.warn(problem + (f". They were to be like {real[0]!r:.60}" if real else ""), stacklevel=2)
    return NewPrompts(written[:count], most_examples)


def as_jsonl(prompts: Sequence[str]) -> bytes:
    lines = (
        json.dumps({"format_version": FORMAT_VERSION, "prompt": each}, ensure_ascii=False) for each in prompts
    )
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")


def _request(prompts: list[str], description: str | None, seed: int, number: int) -> Request:
    random = Random(f"{seed} {number // _REQUESTS_ALIKE}")
    examples = random.sample(prompts, min(len(prompts), _MOST_EXAMPLES))
    while len(examples) > 1 and sum(map(len, examples)) > _MOST_EXAMPLE_CHARACTERS:
        examples.pop()
    opening = _FIRST_REQUEST.format(description=f" The task: {description.strip()}\n" if description else "")
    turns: list[Message] = [{"role": "user", "content": opening}]
    for example in examples:
        turns += [
            {"role": "assistant", "content": example.strip()},
            {"role": "user", "content": _NEXT_REQUEST},
        ]
    # Most tokens have two bytes or more, so this holds a prompt that is well longer than any of those.
    longest = max((len(each.encode(errors="replace")) for each in prompts), default=0)
    room = max(math.ceil(0.7 * longest), _LEAST_ROOM) if prompts else _ROOM_WITHOUT_EXAMPLES
    return Request(turns, room, digest([ascii([seed, number, turns, room]).encode()]))


class Inspector:
    """Tells a usable prompt from a duplicate, an answer, or a text that has lost the task."""

    def __init__(self, real: list[str], judged: Collection[str]) -> None:
        self._known, self._judged = set(map(plain, real)), judged
        # A few prompts do not show what all the prompts of their task have in common.
        self._real = real if len(real) >= _FEWEST_TO_SHOW else []
        self._instructions = PromptMixer(self._real).instructions
        self._kinds = {_kind(character) for prompt in self._real for character in prompt}
        self._lengths = range(
            min(map(len, self._real), default=0) // 2, 2 * max(map(len, self._real), default=10**6)
        )
        endings = {prompt[len(prompt.rstrip()) :] for prompt in real}
        self._ending = endings.pop() if len(endings) == 1 else ""
        self._may_have_preamble = any(map(_PREAMBLE.match, real))
        self._may_be_quoted = any(prompt.lstrip().startswith('"') for prompt in real)
        self._may_have_paragraphs = not self._real or any("\n\n" in prompt.strip() for prompt in real)
        self._openings = [
            each
            for each in self._instructions
            if all(prompt.lstrip().startswith(each) for prompt in self._real)
        ]

    def as_prompt(self, reply: str) -> str:
        """Returns `reply` without the writer's own words, and with the white space that ends real prompts."""
        preamble = None if self._may_have_preamble else _PREAMBLE.match(reply)
        text = (reply[preamble.end() :] if preamble else reply).strip()
        if not self._may_be_quoted and text.count('"') == 2 and text[0] == text[-1] == '"':
            text = text[1:-1]
        return text and text + self._ending

    def fault(self, prompt: str) -> str | None:
        """Returns what is wrong with `prompt`, as it is said of several, or else remembers it."""
        if not prompt:
            return "were empty, refused or endless"
        if plain(prompt) in self._known or plain(prompt) in self._judged:
            return "were duplicates"
        if plain(_NEXT_REQUEST) in plain(prompt) or plain(_FIRST_REQUEST[:40]) in plain(prompt):
            return "repeated the request"
        if not all(instruction in prompt for instruction in self._instructions):
            return "lacked words that all the real prompts have"
        has_odd_paragraphs = "\n\n" in prompt.strip() and not self._may_have_paragraphs
        if has_odd_paragraphs or not all(map(prompt.startswith, self._openings)):
            return "had the writer's own words around them"
        if len(prompt) not in self._lengths:
            return "were far shorter or longer than the real prompts"
        foreign = sum(_kind(character) not in self._kinds for character in prompt)
        if self._real and foreign > max(_MOST_FOREIGN_SHARE * len(prompt), 2):
            return "had signs or a script that the real prompts lack"
        self._known.add(plain(prompt))
        return None


def _kind(character: str) -> str:
    """A letter's script, or any other character itself. Digits are of one kind, and so is white space."""
    if character.isalpha():
        return unicodedata.name(character, "").partition(" ")[0]
    return "0" if character.isdigit() else " " if character.isspace() else character


@dataclass
class PromptSampler:
    """Has a model that reads ids reply to requests."""

    generator: Generator
    tokenizer: PreTrainedTokenizerBase
    profile: Profile
    device: torch.device

    def __post_init__(self) -> None:
        # The run's own vocabulary may be for raw text, which ends at another token than a turn does.
        stop_ids, width = self.profile.stop_ids, self.profile.head_width
        self._encoder = Encoder(Vocabulary("teacher", self.tokenizer, stop_ids, width, conversational=True))
        self._reserved = reserved_texts(self.tokenizer)

    def __call__(self, requests: list[Request]) -> list[str | None]:
        vocabulary, context = self._encoder.vocabulary, self.profile.context_length or math.inf
        room = requests[0].room + (_ROOM_TO_REASON if vocabulary.turn.reasoning.is_own else 0)
        room = int(min(room, context / 2))
        prompts = [self._ids(request, context - room) for request in requests]
        config = sampling_config(vocabulary, room, temperature=1.0, top_k=0, top_p=_TOP_P)
        with seeded(self.device, int(requests[0].key, 16)):
            replies = self.generator.generate(list(prompts), config).ids
        return list(map(self._text, prompts, replies))

    def _ids(self, request: Request, limit: float) -> Prompt:
        """Leaves out examples until the request fits the model's context."""
        turns = list(request.turns)
        while len(ids := self._encoder.encode(Example(turns, None)).prompt) > limit:
            if len(turns) <= 3:
                raise ValueError(
                    f"a request for a new prompt has {len(ids):,} tokens, but its writer has room for only "
                    f"{limit:,}. Name a model with a longer context as prompt_writer"
                )
            del turns[1:3]
        prompt = Prompt(ids)
        prompt.key = request.key
        return prompt

    def _text(self, prompt: list[int], reply: list[int]) -> str | None:
        body, stop = self._encoder.vocabulary.split_at_stop(reply)
        parts = parse_sample(self._encoder, prompt, body, stop)
        is_broken = parts.calls or any(mark in parts.answer for mark in (*self._reserved, "\ufffd"))
        return parts.answer if stop and not is_broken else None
