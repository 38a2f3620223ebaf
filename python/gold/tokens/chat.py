"""Runs a model's chat template, or a plain one if it has none."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]

PLAIN_TEMPLATE = (
    "{{ bos }}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' }}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
RAW_MARK = "{# raw text #}"
RAW_TEMPLATE = RAW_MARK + "{{ bos }}{% for message in messages %}{{ message['content'] }}{% endfor %}"
"""Saved with a student that was trained on raw prompts, so that chat tools give it one. gold ignores it."""
IMAGE = "\ufdd2"
"""A Unicode noncharacter, which stands in a message's content where an image does."""
_NEEDS_PARTS: dict[str, bool] = {}
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
ANSWER: Message = {"role": "assistant", "content": "ProbeAnswer"}


def shared_length(left: Sequence[Any], right: Sequence[Any]) -> int:
    """Of the start that both have."""
    return sum(takewhile(bool, map(operator.eq, left, right)))


def common_prefix(left: str, right: str) -> str:
    return left[: shared_length(left, right)]


def leading_bos_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The BOS that `tokenizer(text)` adds, if it adds one."""
    return tokenizer.bos_token_id if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] else None


def plain_template(tokenizer: PreTrainedTokenizerBase, template: str = PLAIN_TEMPLATE) -> str:
    """The template for a model that has none."""
    return template.replace("{{ bos }}", "" if leading_bos_id(tokenizer) is None else "{{ bos_token }}")


def with_parts(message: Message) -> Message:
    """With its content as a list of texts and images."""
    pieces = [piece for piece in re.split(f"({IMAGE})", message["content"]) if piece] or [""]
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return {**message, "content": parts}


def needs_parts(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Some vision models' templates take no plain text as content."""

    def shows(*messages: Message) -> bool:
        try:
            text = tokenizer.apply_chat_template(list(messages), tokenize=False)
        except (TemplateError, TypeError):
            return False
        return ANSWER["content"] in text

    template = str(tokenizer.chat_template or "")
    if template and template not in _NEEDS_PARTS:
        _NEEDS_PARTS[template] = not shows(QUESTION, ANSWER) and shows(
            with_parts(QUESTION), with_parts(ANSWER)
        )
    return _NEEDS_PARTS.get(template, False)


def render(tokenizer: PreTrainedTokenizerBase, messages: list[Message], **options: Any) -> str:
    template = None if tokenizer.chat_template else plain_template(tokenizer)
    as_parts = needs_parts(tokenizer)
    messages = [with_parts(each) if as_parts or IMAGE in each["content"] else each for each in messages]
    try:
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    except (TemplateError, TypeError) as error:
        roles = [message["role"] for message in messages]
        raise ValueError(
            f"the chat template of {tokenizer.name_or_path!r} rejects turns with roles {roles}: {error}"
        ) from error


def writes_system_turn_last(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the template moves a system turn into the last question, as Mistral's does."""
    system: Message = {"role": "system", "content": "ProbeSystem"}
    try:
        text = render(tokenizer, [system, QUESTION, ANSWER, QUESTION])
    except ValueError:
        return False
    return system["content"] in text.partition(ANSWER["content"])[2]


def after_question(tokenizer: PreTrainedTokenizerBase, *messages: Message, **options: Any) -> str:
    """What the template writes from the end of a question's text on. Nothing if it rejects `messages`."""
    try:
        return render(tokenizer, [QUESTION, *messages], **options).partition(QUESTION["content"])[2]
    except ValueError:
        return ""
