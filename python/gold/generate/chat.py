"""A teacher behind an OpenAI-compatible chat server, which scores only the tokens that it writes."""

import json
import warnings
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import partial
from http import HTTPStatus
from typing import Any

import torch

from gold.data.context import for_teacher
from gold.data.encoder import Encoder
from gold.data.episode import Episode
from gold.data.messages import read_messages
from gold.data.parts import Parts, read_parts
from gold.data.samples import with_turn
from gold.data.stored import TeacherInfo
from gold.generate.authors import Row, as_row, teacher_info
from gold.generate.options import SAMPLING, GenerateOptions
from gold.generate.scores import CERTAIN, TokenScores, compact, score_columns, whole_text
from gold.loss.top_k import TopK
from gold.models.identity import digest
from gold.models.profile import Profile
from gold.options.fields import refuse_without
from gold.options.teacher import SERVED_TOP_K
from gold.tokens.calls import with_arguments_as
from gold.tokens.chat import QUESTION
from gold.tokens.vocabulary import Vocabulary, load_tokenizer
from gold.vllm.client import RefusedError, TeacherClient, UnauthorizedError
from gold.vllm.scoring import Text

_API, _PATH = "a chat server", "/v1/chat/completions"
_MOST_UNKNOWN_SHARE, _TOO_MANY_REFUSALS = 0.05, 8
_WHOLE = (None, "stop", "eos", "end_turn", "stop_sequence", "tool_calls", "function_call")


class ChatAuthor:
    def __init__(self, client: TeacherClient, model: str, options: GenerateOptions) -> None:
        refuse_without(options, "a teacher that reads ids: a chat server has its own", ["max_length"])
        self._client, self._options = client, options
        self.sampling = {name: getattr(options, name) for name in SAMPLING}
        self._settings = {
            "model": model,
            **options.given_sampling,
            "max_tokens": options.max_completion_length,
        }
        identity: Any = {
            "name": model,
            "revision": None,
            "commit": None,
            "fingerprint": digest([model.encode()]),
        }
        self.info, self.tokenizer, k = TeacherInfo(**identity), None, options.teacher_top_k or SERVED_TOP_K
        if (name := options.teacher_tokenizer_name_or_path) is None:
            refuse_without(options, "teacher_tokenizer_name_or_path", ["teacher_top_k", "teacher_top_mass"])
            warnings.warn(
                "the store will hold only text. For scores too, set teacher_tokenizer_name_or_path",
                stacklevel=2,
            )
            self._probe({})
            return
        tokenizer = load_tokenizer(name, **options.teacher_options)
        if self._gives_scores(k):
            width, stops, _ = Profile.without_weights(name, tokenizer, options.teacher_options)
            self.info, self.tokenizer = teacher_info(identity, tokenizer, width, stops, k), tokenizer
            self._encoder = Encoder(Vocabulary("teacher", tokenizer, stops, width, True))
            self._ids = {
                text: id for id, text in enumerate(self._encoder.markup.spellings(range(width))) if text
            }

    def _probe(self, more: dict[str, Any]) -> Any:
        limit = "max_tokens" if "max_tokens" in self._settings else "max_completion_tokens"
        try:
            return self._ask({**self._settings, **more, "messages": [QUESTION], limit: 16})
        except RefusedError as error:
            # OpenAI's newer models know the limit only by this name.
            if limit != "max_tokens" or "max_completion_tokens" not in str(error):
                raise
        self._settings["max_completion_tokens"] = self._settings.pop(limit)
        return self._probe(more)

    def _gives_scores(self, k: int) -> bool:
        wish, cause = {"logprobs": True, "top_logprobs": k}, f"{self._client.name} returns no scores"
        try:
            if self._probe(wish).get("logprobs"):
                self._settings |= wish
                return True
        except UnauthorizedError:
            raise
        except RefusedError as error:
            self._probe({})
            cause = str(error)
        if self._options.teacher_top_k:
            raise ValueError(f"{cause}. Lower teacher_top_k={k}, or leave it unset")
        warnings.warn(f"the store will hold only text, since {cause}", stacklevel=2)
        return False

    def _ask(self, body: dict[str, Any]) -> dict[str, Any]:
        client = self._client
        with client.expecting(_API):
            return client.post_all(_PATH, [body], lambda answer: client.finished(answer["choices"][0]))[0]

    def write(self, episodes: Sequence[Episode]) -> list[Row]:
        requests = [partial(self._try, self._request(each)) for each in episodes if each.completion is None]
        answers = self._client.wait_for(requests, _PATH)
        if len(answers) >= _TOO_MANY_REFUSALS and all("refusal" in choice for choice in answers):
            raise RefusedError(answers[0]["refusal"])
        choices = iter(answers)
        rows = []
        with self._client.expecting(_API):
            for episode in episodes:
                choice = next(choices) if episode.completion is None else {}
                row, episode = as_row(
                    _answered(episode, choice) if choice else episode, bool(choice), self.info, self._options
                )
                if self.info.top_k:
                    text, written = (
                        whole_text(self._encoder, episode),
                        (choice.get("logprobs") or {}).get("content"),
                    )
                    if choice and episode.completion and not written:
                        warnings.warn(
                            "an answer came with no scores, so it is stored as certain", stacklevel=1
                        )
                    row |= score_columns(text, self._scores(text, written or []))
                rows.append(row)
        return rows

    def _try(self, body: dict[str, Any]) -> dict[str, Any]:
        """One prompt that the server refuses must not block the rest."""
        try:
            return self._ask(body)
        except RefusedError as error:
            if error.status != HTTPStatus.BAD_REQUEST:
                raise
            return {"message": {}, "refusal": str(error)}

    def _request(self, episode: Episode) -> dict[str, Any]:
        episode = for_teacher(episode, self._options)
        assert not isinstance(episode.prompt, str)
        messages = [
            {key: value for key, value in with_arguments_as(str, turn).items() if not key.endswith("weight")}
            for turn in episode.prompt
        ]
        keywords = dict(episode.template_options)
        tools = [{"type": "function", "function": t} if "name" in t else t for t in keywords.pop("tools", ())]
        more = {
            name: value for name, value in (("tools", tools), ("chat_template_kwargs", keywords)) if value
        }
        return {**self._settings, **more, "messages": messages, "seed": int(torch.randint(2**31, ()))}

    def _scores(self, text: Text, written: list[Any]) -> Iterator[TokenScores]:
        """A token that the server did not write as the tokenizer would is taken as certain."""
        listed = [
            {_bytes(each): each["logprob"] for each in [*token["top_logprobs"], token]} for token in written
        ]
        known = [text in self._ids for entries in listed for text in entries if "\ufffd".encode() not in text]
        if known.count(False) > _MOST_UNKNOWN_SHARE * len(known) + SERVED_TOP_K:
            raise ValueError(
                f"{self._client.name} writes tokens that {self.info.tokenizer_name!r} does not have, so "
                "that is not its tokenizer. Name the right one, or none for a store of text"
            )
        ids = [text.ids[at] for at in text.scored]
        spelled = self._encoder.markup.spellings(ids)
        # From the end, so that the last turn wins over an earlier one with the same words.
        matcher = SequenceMatcher(None, spelled[::-1], list(map(_bytes, written))[::-1], autojunk=False)
        entries: dict[int, dict[int, float]] = {}
        for own, theirs, size in matcher.get_matching_blocks():
            for step in range(size):
                at, found = len(ids) - 1 - own - step, listed[-1 - theirs - step]
                others = {
                    self._ids[each]: log
                    for each, log in found.items()
                    if each in self._ids and each != spelled[at]
                }
                entries[at] = others | {ids[at]: found[spelled[at]]}
        lists = [list(each) for each in entries.values()], [each.values() for each in entries.values()]
        top = TopK.of_lists([ids[at] for at in entries], *lists, self.info.head_width)
        scores = dict(zip(entries, compact(top, self._options.teacher_top_mass), strict=True))
        return (scores.get(at, CERTAIN) for at in range(len(ids)))


def _bytes(token: dict[str, Any]) -> bytes:
    return bytes(token["bytes"]) if token.get("bytes") else token["token"].encode(errors="replace")


def _answered(episode: Episode, choice: dict[str, Any]) -> Episode:
    """An answer that failed is empty and cut off, and so teaches nothing."""
    # JSON can hold half of a surrogate pair.
    message = json.loads(json.dumps(choice["message"], ensure_ascii=False).encode(errors="replace"))
    message |= {
        "role": "assistant",
        "content": message.get("content") or message.get("refusal") or "",
        "tool_calls": message.get("tool_calls") or message.get("function_call"),
    }
    try:
        parts, cause = read_parts(read_messages([message], "it")[0]), choice.get("refusal", "it is empty")
    except ValueError as error:
        parts, cause = Parts(""), str(error)
    if not (parts.answer or parts.calls or parts.reasoning):
        asked = episode.prompt[-1]["content"]  # type: ignore[index]
        warnings.warn(
            f"the answer to {asked!r:.80} is stored empty, and teaches nothing: {cause}", stacklevel=1
        )
    if not (parts.answer or parts.calls):
        return with_turn(episode, parts._replace(is_closed=False), True)
    return with_turn(episode, parts, choice.get("finish_reason") not in _WHOLE)
