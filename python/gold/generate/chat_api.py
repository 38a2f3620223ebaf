"""Writes a chat request, and reads and checks its reply. Each server has its own ways."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gold.data.example import Parts, read_parts
from gold.data.messages import read_messages
from gold.generate.tasks import LeftOut, used_up_its_tokens
from gold.tokens.calls import with_arguments_as
from gold.tokens.chat import Message
from gold.tokens.turn import FIELDS
from gold.vllm.scoring import MOST_MASS

_CALLS = ("tool_calls", "tool_use", "function_call")
_WHOLE = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete", *_CALLS)
_AT_LIMIT = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
_FILTERED = (
    *("content_filter", "refusal", "safety", "recitation", "prohibited_content", "sensitive", "guardrail"),
    *("blocklist", "spii", "error_toxic", "malformed", "unexpected_tool_call"),
)
# A row's other keys, such as who wrote a message, are not the server's business.
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_details", *FIELDS}
# Mistral's, Gemma's and gpt-oss's, from a server that has no parser for them.
_OTHER_REASONING = (
    re.compile(r"(?s)\s*\[THINK\](?P<thought>.*?)(?:\[/THINK\](?P<answer>.*))?\Z"),
    re.compile(r"(?s)\s*<\|channel>thought\n(?P<thought>.*?)(?:<channel\|>(?P<answer>.*))?\Z"),
    re.compile(
        r"(?s)\s*<\|channel\|>analysis<\|message\|>(?P<thought>.*?)"
        r"(?:<\|end\|><\|start\|>assistant<\|channel\|>final<\|message\|>(?P<answer>.*))?\Z"
    ),
)
_END_OF_REASONING = re.compile(r"^</think>|</think>$", re.MULTILINE)
# A server with the wrong stop token for its model leaves it in the text, and may run on into further turns.
_STOP_NAMES = "im_end|eot_id|eom_id|endoftext|end_of_text|end|return|end▁of▁sentence"
_STOP_TOKEN = rf"(<[|｜]({_STOP_NAMES})[|｜]>|<end_of_turn>|</s>)\s*"
_NEXT_TURN = r"<[|｜](im_start|start_header_id|user|User)[|｜]>|<start_of_turn>|\[INST\]"
_END_OF_TURN = re.compile(rf"({_STOP_TOKEN}){{1,4}}({_NEXT_TURN}|\Z)")
_FINAL_CHANNEL = "<|channel|>final<|message|>"
# OpenAI and DeepSeek write -9999 for "not known". llama.cpp writes null, or the lowest float.
_NO_SCORE = -9999
_MOST_LOG_PROBABILITY = 0.01
# A server may leave out a few tokens that are only part of a character.
_LEAST_COVERAGE = 0.9
_MOST_BYTES_A_TOKEN, _LEAST_SHARE_OF_TOKENS = 12, 0.75
MOST_TOKENS = "gold_most_tokens"
"""The key under which a saved choice says how long its answer can be."""
EMPTY = LeftOut("the answer is empty", is_server_error=True)
ONLY_REASONING = LeftOut(
    "the server ended with reasoning and no answer. Check its reasoning parser", is_server_error=True
)


class Answer(NamedTuple):
    parts: Parts
    is_cut_off: bool

    def as_reasoning(self) -> "Answer":
        """For a model whose template opens its reasoning, so that a cut-off text has no tag to show it."""
        if not self.is_cut_off or self.parts.reasoning is not None or self.parts.calls:
            return self
        return Answer(Parts("", self.parts.answer, is_closed=False), True)


class WrittenToken(NamedTuple):
    spelling: bytes
    scores: dict[bytes, float]
    """The log-probabilities of this token and of the likeliest ones. Empty if its own is not known."""
    is_pieced: bool = False
    """Whether it is a character of several tokens. It has no scores, since those are its last piece's."""


def read_answer(choice: dict[str, Any], tag: str | None = None) -> Answer | LeftOut:
    """The teacher's answer in one of a reply's `choices`, or why it has nothing to teach.

    `tag` is its `reasoning_tag`, if it has one.
    """
    # Some servers send no message where a filter or the limit left nothing of it.
    message = (choice.get("message") or {}) if choice.get("finish_reason") else choice["message"]
    # JSON can hold half of a surrogate pair.
    message = json.loads(json.dumps(message, ensure_ascii=False).encode(errors="replace"))
    reason = str(choice.get("finish_reason") or "stop").lower()
    content = message.get("content") or ""
    pieces = content if isinstance(content, list) else []
    refusals = [piece.get("refusal") for piece in [message, *pieces] if isinstance(piece, dict)]
    if any(refusals):
        return LeftOut(f"the teacher refused: {next(filter(None, refusals))!r:.200}", is_final=True)
    if reason.startswith(_FILTERED):
        return LeftOut(f"the server withheld the answer, with the finish reason {reason!r}", is_final=True)
    if isinstance(content, str):
        content = _up_to_end_of_turn(content).removeprefix(_FINAL_CHANNEL)
    own_forms = [rf"(?s)\s*<{tag}>(?P<thought>.*?)(?:</{tag}>\s*(?P<answer>.*))?\Z"] if tag else []
    for form in (*_OTHER_REASONING, *map(re.compile, own_forms)):
        found = form.match(content) if isinstance(content, str) else None
        if found:
            content = (
                "<think>"
                + found["thought"]
                + ("" if found["answer"] is None else "</think>" + found["answer"])
            )
    calls = message.get("tool_calls") or message.get("function_call")
    if message.get("images"):
        return LeftOut("the answer holds an image, which no student can write", is_final=True)
    if (
        reason in _AT_LIMIT
        and isinstance(calls, list)
        and calls
        and calls[-1].get("function", {}).get("arguments") == ""
    ):
        return used_up_its_tokens("a tool call")
    turn = message | {"role": "assistant", "content": content, "tool_calls": calls}
    try:
        parts = read_parts(read_messages([turn], "it")[0])
    except ValueError as error:
        if reason in _AT_LIMIT:
            return used_up_its_tokens("a tool call")
        return LeftOut(f"the answer cannot be read: {error}", is_final=True)
    if reason in _CALLS and not parts.calls:
        return LeftOut(
            "the server announced a tool call, but sent none. Check its parser", is_server_error=True
        )
    if any(map(message.get, FIELDS)):
        # vLLM's parsers leave the blank line that followed the reasoning.
        parts = parts._replace(answer=parts.answer.lstrip("\n"))
    if parts.answer.strip() or parts.calls:
        return Answer(parts, reason not in _WHOLE)
    if parts.reasoning and choice.get("finish_reason") and reason in _WHOLE:
        return ONLY_REASONING
    if parts.reasoning:
        return Answer(parts._replace(is_closed=False), True)
    if reason in _AT_LIMIT:
        return used_up_its_tokens("hidden reasoning")
    return EMPTY


def _up_to_end_of_turn(content: str) -> str:
    """Cuts `content` at a stop token, but not at one that it only shows or speaks of."""
    for found in _END_OF_TURN.finditer(content):
        before = content[: found.start()]
        # Llama 2 puts a space before its </s>. After <s>, that tag is HTML.
        is_last_word = re.search(r"[a-z:] \Z", before) and re.fullmatch(r"<[^/<]+>\s*", found[0])
        if not (is_last_word or before.count("```") % 2 or "<s>" in before):
            return before
    return content


def as_openai_messages(turns: Sequence[Message]) -> list[Message]:
    """Returns `turns` as the API takes them. Calls get ids if they have none, and so do their results."""
    messages, unanswered = [], []
    for number, turn in enumerate(turns):
        message = {key: value for key, value in with_arguments_as(str, turn).items() if key in _MESSAGE_KEYS}
        if "tool_calls" in message:
            message["tool_calls"] = [
                # Mistral takes only ids of nine letters and digits.
                {"id": call.get("id") or f"c{number:05}{index:03}", "type": "function"}
                | {key: call[key] for key in ("function", "extra_content") if key in call}
                for index, call in enumerate(message["tool_calls"])
            ]
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        messages.append(message)
    return messages


def as_openai_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Data often has only the function, and Anthropic's has another name for its parameters."""
    if "name" not in tool:
        return tool
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
    return {"type": "function", "function": function}


def reasoning_tag(choice: dict[str, Any], request: dict[str, Any]) -> str | None:
    """The tag that opens a reply unasked, as `thought` does Gemini's and `reasoning` Bedrock's.

    One that the `request` speaks of may be a format that it asks for, and so a part of the answer.
    """
    content = (choice.get("message") or {}).get("content")
    found = re.match(r"\s*<(thought|thinking|reasoning)>", str(content))
    return found[1] if found and found[1] not in str(request.get("messages")).lower() else None


def closes_unopened_reasoning(choice: dict[str, Any]) -> bool:
    """Whether a reply ends reasoning that its prompt began. In mid-line, the tag may only be spoken of."""
    content = (choice.get("message") or {}).get("content")
    return isinstance(content, str) and bool(_END_OF_REASONING.search(content)) and "<think>" not in content


def may_be_cut_off_reasoning(choice: dict[str, Any]) -> bool:
    """Whether a reply ended at its limit before any tag or field could tell what its text is."""
    message = choice.get("message") or {}
    has_sign = any(map(message.get, FIELDS)) or "think>" in str(message.get("content"))
    return choice.get("finish_reason") in _AT_LIMIT and bool(message.get("content")) and not has_sign


def speaks_of_reasoning(choice: dict[str, Any]) -> bool:
    """Whether a reply with no reasoning has its closing tag as a word of a sentence."""
    message = choice.get("message") or {}
    content = message.get("content")
    has_reasoning = any(map(message.get, FIELDS)) or "<think>" in str(content)
    return isinstance(content, str) and " </think> " in content and not has_reasoning


def tokens_read(usage: dict[str, Any]) -> int:
    """Returns how many tokens of the prompt a server says that it has read, or 0 if it does not say."""
    # Anthropic counts those of its cache apart.
    names = ("prompt_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return sum(int(usage.get(name) or 0) for name in names)


def fewest_tokens(request: dict[str, Any], tokenizer: Any = None) -> int:
    """Returns a count that the prompt of `request` is sure to reach. A `tokenizer` gives a closer one."""
    # An earlier answer may lose its reasoning, so that does not count.
    text = " ".join(
        read_parts(turn).answer if turn["role"] == "assistant" else turn["content"]
        for turn in request["messages"]
    )
    if tokenizer is not None:
        # The user may have named only a relative of the model's own.
        return int(_LEAST_SHARE_OF_TOKENS * len(tokenizer.backend_tokenizer.encode(text.strip())))
    return max(len(text.split()), len("".join(filter(str.isalnum, text)).encode()) // _MOST_BYTES_A_TOKEN)


def with_usage(choice: dict[str, Any], usage: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    """Returns `choice` with what only the count of its tokens tells."""
    limit = request.get("max_tokens") or request["max_completion_tokens"]
    choice = choice | {MOST_TOKENS: usage.get("completion_tokens") or limit}
    if not choice.get("finish_reason") and (usage.get("completion_tokens") or 0) >= limit:
        return choice | {"finish_reason": "length"}
    return choice


def read_tokens(choice: dict[str, Any], server: str) -> list[WrittenToken]:
    """The tokens that a choice lists. Raises ValueError for scores that no distribution has."""
    tokens: list[WrittenToken] = []
    lists = choice.get("logprobs") or {}
    # DeepSeek lists those of the reasoning apart.
    for token in [*(lists.get("reasoning_content") or []), *(lists.get("content") or [])]:
        spelling, likeliest = _spelling(token), token.get("top_logprobs") or []
        if _is_pieced(token, likeliest, tokens[-1] if tokens else None):
            tokens.append(WrittenToken(spelling, {}, is_pieced=True))
            continue
        listed = {_spelling(each): each["logprob"] for each in [*likeliest, token]}
        # NaN passes this test, and fails the next.
        scores = {text: log for text, log in listed.items() if not (log is None or log <= _NO_SCORE)}
        are_in_range = all(log <= _MOST_LOG_PROBABILITY for log in scores.values())
        if not are_in_range or sum(map(math.exp, scores.values())) > MOST_MASS:
            raise ValueError(
                f"{server} gives scores that are not log-probabilities: {list(scores.values())!r:.80}. "
                "Mend the server, or leave out teacher_tokenizer_name_or_path for a store of text"
            )
        scores = {text: min(log, 0.0) for text, log in scores.items()}
        tokens.append(WrittenToken(spelling, scores if spelling in scores else {}))
    return tokens


def _is_pieced(token: dict[str, Any], likeliest: list[dict[str, Any]], before: WrittenToken | None) -> bool:
    """Whether `token` is a character's last piece, which the server has spelt as the whole character."""
    spelling = _spelling(token)
    if spelling.isascii():
        return False
    # vLLM lists the earlier pieces as nothing. llama.cpp leaves them out, but gives the last its own bytes.
    if before is not None and not before.spelling:
        return True
    return "id" in token and any(
        each.get("id") == token["id"] and _spelling(each) != spelling for each in likeliest
    )


def cover(tokens: list[WrittenToken], text: str) -> bool:
    """Whether `tokens` can be all of `text`. They may have more, such as the reasoning."""
    listed = b"".join(token.spelling for token in tokens)
    # vLLM lists a byte that is no whole character as nothing, though the text has U+FFFD for it.
    text = text.replace("\ufffd", "")
    # A server that lists tokens without the space before them leaves open which ids it means.
    has_spaces = listed.count(b" ") >= _LEAST_COVERAGE * (len(text.strip().split(" ")) - 1)
    listed_bytes, text_bytes = (len(b"".join(each.split())) for each in (listed, text.encode()))
    return has_spaces and listed_bytes >= _LEAST_COVERAGE * text_bytes


def is_whole(spelling: bytes) -> bool:
    """Some servers list a token that is part of a character as nothing, or with U+FFFD, which names no id."""
    return bool(spelling) and "\ufffd".encode() not in spelling


def _spelling(token: dict[str, Any]) -> bytes:
    # `bytes` of a number would allocate that many.
    return bytes(list(token["bytes"])) if token.get("bytes") else token["token"].encode(errors="replace")
