"""Reads and checks a chat server's reply. Each server departs from OpenAI's API in its own way."""

import json
import math
from typing import Any, NamedTuple

from gold.data.messages import read_messages
from gold.data.parts import Parts, read_parts
from gold.generate.tasks import LeftOut
from gold.vllm.scoring import MOST_MASS

_WHOLE = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call")
_AT_LIMIT = ("length", "max_tokens")
_FILTERED = ("content_filter", "refusal", "safety", "recitation", "prohibited_content", "sensitive")
# OpenAI and DeepSeek write -9999 for "not known". llama.cpp writes null, or the lowest float.
_NO_SCORE = -9999
_MOST_LOG_PROBABILITY = 0.01
# A server may leave out a few tokens that are only part of a character.
_LEAST_COVERAGE = 0.9


class Answer(NamedTuple):
    parts: Parts
    is_cut_off: bool


class WrittenToken(NamedTuple):
    spelling: bytes
    scores: dict[bytes, float]
    """The log-probabilities of this token and of the likeliest ones. Empty if its own is not known."""


def read_answer(choice: dict[str, Any]) -> Answer | LeftOut:
    """The teacher's answer in one of a reply's `choices`, or why it has nothing to teach."""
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
    calls = message.get("tool_calls") or message.get("function_call")
    turn = message | {"role": "assistant", "content": content, "tool_calls": calls}
    try:
        parts = read_parts(read_messages([turn], "it")[0])
    except ValueError as error:
        return LeftOut(f"the answer cannot be read: {error}", is_final=True)
    if parts.answer.strip() or parts.calls:
        return Answer(parts, reason not in _WHOLE)
    if parts.reasoning:
        return Answer(parts._replace(is_closed=False), True)
    if reason in _AT_LIMIT:
        return used_up_its_tokens()
    return LeftOut("the answer is empty", is_server_error=True)


def used_up_its_tokens() -> LeftOut:
    cause = "the teacher's hidden reasoning used up max_completion_length"
    return LeftOut(cause, is_final=True, is_at_limit=True)


def read_tokens(choice: dict[str, Any], server: str) -> list[WrittenToken]:
    """The tokens that a choice lists. Raises ValueError for scores that no distribution has."""
    tokens = []
    for token in (choice.get("logprobs") or {}).get("content") or []:
        listed = {_spelling(each): each["logprob"] for each in [*(token.get("top_logprobs") or []), token]}
        # NaN passes this test, and fails the next.
        scores = {text: log for text, log in listed.items() if not (log is None or log <= _NO_SCORE)}
        are_in_range = all(log <= _MOST_LOG_PROBABILITY for log in scores.values())
        if not are_in_range or sum(map(math.exp, scores.values())) > MOST_MASS:
            raise ValueError(
                f"{server} gives scores that are not log-probabilities: {list(scores.values())!r:.80}. "
                "Mend the server, or leave out teacher_tokenizer_name_or_path for a store of text"
            )
        spelling = _spelling(token)
        scores = {text: min(log, 0.0) for text, log in scores.items()}
        tokens.append(WrittenToken(spelling, scores if spelling in scores else {}))
    return tokens


def cover(tokens: list[WrittenToken], text: str) -> bool:
    """Whether `tokens` can be all of `text`. They may have more, such as the reasoning."""
    listed = b"".join(token.spelling for token in tokens)
    # vLLM lists a byte that is no whole character as nothing, though the text has U+FFFD for it.
    text = text.replace("\ufffd", "")
    # Servers differ in whether a token's spelling has the space before it.
    return len(b"".join(listed.split())) >= _LEAST_COVERAGE * len(b"".join(text.encode().split()))


def _spelling(token: dict[str, Any]) -> bytes:
    # `bytes` of a number would allocate that many.
    return bytes(list(token["bytes"])) if token.get("bytes") else token["token"].encode(errors="replace")
