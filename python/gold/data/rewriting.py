"""Rewrites the turns that a chat template has no place for: in Python to train, and in Jinja to serve."""

import json
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from gold.tokens.chat import Message

_UNREAD = "unread system"


class Places(NamedTuple):
    """What a chat template has a place for."""

    system: bool
    """A system turn that opens the conversation."""
    two_system_turns: bool
    system_before_user: bool
    """A later one, before a question."""
    system_last: bool
    """A later one, between a question and its answer."""
    calls: bool


def with_readable_system_turns(messages: Sequence[Message], places: Places) -> list[Message]:
    """Makes a user's turn of each system turn that the template would lose or reject where it stands."""
    if not places.system:
        return _as_user(messages, "system")
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    later = list(messages[len(opening) :])
    if len(opening) > 1 and not places.two_system_turns:
        opening = [{"role": "system", "content": "\n\n".join(turn["content"] for turn in opening)}]
    for index, turn in enumerate(later):
        if turn["role"] == "system":
            following = next((each["role"] for each in later[index:] if each["role"] != "system"), None)
            if not (places.system_before_user if following == "user" else places.system_last):
                later[index] = {**turn, "role": _UNREAD}
    return opening + _as_user(later, _UNREAD)


def has_tool_turns(messages: Sequence[Message]) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def without_tools(messages: Sequence[Message]) -> list[Message]:
    """A call becomes a line of JSON in its turn, and a result becomes the user's turn."""

    def written(message: Message) -> Message:
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = ({name: function[name] for name in ("name", "arguments")} for function in functions)
        lines = [message["content"], *(json.dumps(call, ensure_ascii=False, default=str) for call in calls)]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**others, "content": "\n".join(filter(None, lines))}

    return _as_user(list(map(written, messages)), "tool")


def _as_user(messages: Sequence[Message], role: str) -> list[Message]:
    """Makes user turns of `role`'s, joined to any user turn beside them."""
    turns: list[list[Message]] = []
    for message in messages:
        roles = {message["role"], turns[-1][-1]["role"]} if turns else set()
        if role in roles and roles <= {role, "user"}:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [
        {"role": "user", "content": "\n\n".join(message["content"] for message in turn)}
        if len(turn) > 1 or turn[0]["role"] == role
        else turn[0]
        for turn in turns
    ]


# The same rules, for the head of a saved template. A text holds U+FDD2 in the place of each image.
# No loop runs over a turn's content, since vLLM would then hand every content over as parts.
_JINJA = r"""{#- Rewrites the turns that the rest has no place for, as they were rewritten in training. #}
{%- set places = PLACES %}
{%- set gold = namespace(turns=[], text='', role='', was_moved=false, has_begun=false, parts=[]) %}
{%- for turn in messages %}
  {%- set content = turn.content or '' %}
  {%- set texts = [] if content is string else content | map(attribute='text') | reject('equalto', '') %}
  {%- set text = content if content is string else texts | map('default', '\ufdd2', true) | join %}
  {%- set gold.has_begun = gold.has_begun or turn.role != 'system' %}
  {%- set is_moved = turn.role == 'tool' and not places.calls %}
  {%- if turn.role == 'system' %}
    {%- set later = messages[loop.index0:] | rejectattr('role', 'equalto', 'system') | list %}
    {%- set fits = places.system_before_user if later and later[0].role == 'user' else places.system_last %}
    {%- set is_moved = not places.system or (gold.has_begun and not fits) %}
  {%- endif %}
  {%- set role = 'user' if is_moved else turn.role %}
  {%- set joins_user = role == 'user' and gold.role == 'user' and (is_moved or gold.was_moved) %}
  {%- set joins_system = not gold.has_begun and gold.role == 'system' and not places.two_system_turns %}
  {%- set calls = (turn.tool_calls or []) if not places.calls else [] %}
  {%- if joins_user or joins_system %}
    {%- set gold.turns = gold.turns[:-1] %}
    {%- set text = gold.text + '\n\n' + text %}
  {%- endif %}
  {%- set gold.text = text %}
  {%- for call in calls %}
    {%- set arguments = call.function.arguments %}
    {%- set arguments = arguments if arguments is string else arguments | tojson %}
    {%- set line = '{"name": "' + call.function.name + '", "arguments": ' + arguments + '}' %}
    {%- set gold.text = gold.text + '\n' + line if gold.text else line %}
  {%- endfor %}
  {%- if is_moved or joins_user or joins_system or calls %}
    {%- set gold.parts = [] %}
    {%- for piece in gold.text.split('\ufdd2') %}
      {%- set gold.parts = gold.parts + ([] if loop.first else [{'type': 'image'}]) %}
      {%- set gold.parts = gold.parts + ([{'type': 'text', 'text': piece}] if piece else []) %}
    {%- endfor %}
    {%- set as_parts = NEEDS_PARTS or '\ufdd2' in gold.text %}
    {%- set gold.turns = gold.turns + [{'role': role, 'content': gold.parts if as_parts else gold.text}] %}
  {%- else %}
    {%- set gold.turns = gold.turns + [turn] %}
  {%- endif %}
  {%- set gold.role = role %}
  {%- set gold.was_moved = is_moved %}
{%- endfor %}
"""
_END = "{%- set messages = gold.turns %}\n"


def rewriting_in_jinja(places: Places, needs_parts: bool) -> str:
    """Returns what to put before a chat template, so that any program that serves it rewrites turns too."""
    code = _JINJA.replace("PLACES", json.dumps(places._asdict()))
    return code.replace("NEEDS_PARTS", json.dumps(needs_parts)) + _END


def own_template(tokenizer: Any) -> Any:
    """Returns the chat template without any rewriting before it, which changes nothing that gold writes."""
    template = tokenizer.chat_template
    if isinstance(template, dict):
        return {name: each.rpartition(_END)[2] for name, each in template.items()}
    return template and template.rpartition(_END)[2]
