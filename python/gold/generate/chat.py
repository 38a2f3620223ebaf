"""A teacher behind an OpenAI-compatible chat server, which scores only the tokens that it writes."""

import re
import threading
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

from gold.data.context import for_teacher
from gold.data.encoder import Encoder
from gold.data.samples import with_turn
from gold.data.stored import TeacherInfo
from gold.data.variation import reserved_texts
from gold.generate.authors import (
    CERTAIN,
    TokenScores,
    as_row,
    compact,
    is_only_cut_off_reasoning,
    prompt_length,
    score_columns,
    teacher_info,
    tokenizer_traits,
    whole_text,
)
from gold.generate.chat_api import (
    MOST_TOKENS,
    Answer,
    WrittenToken,
    as_openai_messages,
    as_openai_tool,
    closes_unopened_reasoning,
    cover,
    fewest_tokens,
    is_whole,
    may_be_cut_off_reasoning,
    read_answer,
    read_tokens,
    reasoning_tag,
    speaks_of_reasoning,
    tokens_read,
    with_usage,
)
from gold.generate.options import SAMPLING, GenerateOptions
from gold.generate.spare import Spare
from gold.generate.tasks import LeftOut, Row, Task, checksum, run_all, used_up_its_tokens
from gold.loss.top_k import TopK
from gold.models.origin import digest
from gold.models.profile import Profile
from gold.options.fields import refuse_without
from gold.options.teachers import SERVED_TOP_K
from gold.rollout.new_prompts import Request
from gold.tokens.chat import QUESTION
from gold.tokens.vocabulary import Vocabulary, load_tokenizer
from gold.vllm.client import AccountError, RefusedError, TeacherClient
from gold.vllm.scoring import Text

_API, _PATH = "a chat server", "/chat/completions"
MOST_REPLY_BYTES = 2**29
_LIMITS = ("max_tokens", "max_completion_tokens")
_FOR_PROMPTS = ("model", "seed", *_LIMITS)
_MOST_UNKNOWN_SHARE = 0.05
_LATE_ANSWERS_ALLOWED = 3
# A lower count of a prompt's tokens may only leave out those that the server had cached.
_SHORTEST_CONTEXT = 1024
# Some servers give no more.
_LOW_TOP_K = 5
_MOST_TOKENS_MATCHED_IN_FULL = 1000
# The second is for a model that reasons before it writes anything.
_PROBE_LENGTHS = (16, 2048)
_OUT_OF_TOKENS = re.compile("could not finish the message|output limit was reached", re.IGNORECASE)
# Azure, OpenAI, DeepSeek and OpenRouter refuse such a prompt with an error. Others send no answer.
_FILTERED_PROMPT = re.compile(
    "content_filter|content_policy_violation|invalid_prompt|content management policy|Content Exists Risk"
    "|input was flagged"
)
# With these a server objects to a request's form or size.
_OF_ITS_SIZE = (400, 413, 422, 500)
# A server that scores after the temperature doubles the gaps between log-probabilities at this one.
_PROBE_TEMPERATURE, _MOST_GAP_RATIO = 0.5, 1.5


class _Reply(NamedTuple):
    answer: Answer
    tokens: list[WrittenToken]


class ChatAuthor:
    def __init__(
        self, client: TeacherClient, model: dict[str, Any], options: GenerateOptions, spare: Spare
    ) -> None:
        """`model` has the `id` to ask for, and the `only_model` and its `size` if the server has one."""
        refuse_without(options, "a teacher that reads ids: a chat server has its own", ["max_length"])
        self._client, self._options, self._spare = client, options, spare
        self._in_time = self._late = 0
        """How many answers have come within the timeout, and how many have not."""
        client.most_bytes = MOST_REPLY_BYTES
        self.sampling = {name: getattr(options, name) for name in SAMPLING}
        self._settings = {
            "model": model["id"],
            **options.given_sampling,
            "max_tokens": options.max_completion_length,
            "seed": options.seed,
        }
        if model.get("owned_by") == "llamacpp" and options.repetition_penalty is not None:
            # It ignores the usual name, and would look back over only 64 tokens.
            self._settings |= {"repeat_penalty": options.repetition_penalty, "repeat_last_n": -1}
        identity: Any = {
            "name": model["id"],
            "revision": None,
            "commit": None,
            "fingerprint": digest([model["id"].encode()]),
        }
        # llama.cpp answers with the model that it has loaded, whatever name is asked for.
        self.traits = {"name on the server": model["only_model"]} if "only_model" in model else {}
        if "size" in model:
            self.traits["size on the server"] = model["size"]
        self.info, self.tokenizer, k = TeacherInfo(**identity), None, options.teacher_top_k or SERVED_TOP_K
        name = options.teacher_tokenizer_name_or_path
        if name is None:
            refuse_without(options, "teacher_tokenizer_name_or_path", ["teacher_top_k", "teacher_top_mass"])
        self.encoder: Encoder | None = None
        self._counting_tokenizer = None
        self._counts_cached_tokens: bool | None = None
        self._probing = threading.Lock()
        self._path = f"/v1{_PATH}"
        probe = self._first_probe()
        if may_be_cut_off_reasoning(probe) and options.max_completion_length < _PROBE_LENGTHS[1]:
            # The server may lack the context or the speed for that.
            with suppress(RefusedError, TimeoutError):
                probe = self._probe({}, _PROBE_LENGTHS[1])
        self._template_opens_reasoning = closes_unopened_reasoning(probe)
        self._reasoning_tag = reasoning_tag(probe, {})
        if name is None:
            warnings.warn(
                "the store will hold only text. For scores too, set teacher_tokenizer_name_or_path",
                stacklevel=2,
            )
            return
        tokenizer = load_tokenizer(name, **options.teacher_options)
        tokens, k = self._probe_scores(k)
        self._counting_tokenizer = tokenizer
        if tokens:
            width, stops, _ = Profile.without_weights(name, tokenizer, options.teacher_options)
            self.info, self.tokenizer = teacher_info(identity, tokenizer, width, stops, k), tokenizer
            self.traits |= tokenizer_traits(tokenizer)
            self.encoder = Encoder(Vocabulary("teacher", tokenizer, stops, width, True))
            self._ids = _ids_by_spelling(self.encoder, width)
            self._check_tokenizer(tokens)
            self._settings |= {"logprobs": True, "top_logprobs": k}
            self._settle_temperature()

    def _first_probe(self) -> dict[str, Any]:
        """Finds the endpoint. A limit that the server does not take is refused before a store adopts it."""
        try:
            return self._probe({}, self._options.max_completion_length)
        except RefusedError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            first_error = error
        # The address may be an API's whole base, as Gemini's /v1beta/openai is.
        self._path = _PATH
        try:
            return self._probe({}, self._options.max_completion_length)
        except RefusedError as error:
            raise RefusedError(f"{first_error}\n{error}") from None

    def _probe(self, more: dict[str, Any], length: int) -> dict[str, Any]:
        """The choice for a short question, with `more` settings. It is empty if `length` was too short."""
        limit = "max_tokens" if "max_tokens" in self._settings else "max_completion_tokens"
        try:
            return self._ask({**self._settings, **more, "messages": [QUESTION], limit: length})
        except RefusedError as error:
            if _OUT_OF_TOKENS.search(str(error)):
                return {}
            if limit == "max_tokens" and "max_completion_tokens" in str(error):
                # OpenAI's newer models know the limit only by this name.
                self._settings["max_completion_tokens"] = self._settings.pop(limit)
            elif "seed" in self._settings and re.search(r"\bseed\b", str(error)):
                refuse_without(self._options, f"a server that takes one, but {error}", ["seed"])
                del self._settings["seed"]
            else:
                raise
        return self._probe(more, length)

    def _probe_tokens(self, more: dict[str, Any]) -> list[WrittenToken]:
        """The tokens with scores in the answer to a short question."""
        for length in _PROBE_LENGTHS:
            choice = self._probe(more, length)
            with self._client.expecting(_API):
                tokens = read_tokens(choice, self._client.name)
                if tokens or (choice.get("message") or {}).get("content"):
                    break
        return [token for token in tokens if token.scores]

    def _probe_scores(self, k: int) -> tuple[list[WrittenToken], int]:
        """A few scored tokens, and the `k` that got them. If the server gives none, the user is told."""
        cause = f"{self._client.name} returns no scores"
        try:
            tokens = self._probe_tokens({"logprobs": True, "top_logprobs": k})
            if tokens:
                return tokens, k
        except AccountError:
            raise
        except RefusedError as error:
            cause = str(error)
            if not self._options.teacher_top_k and k > _LOW_TOP_K:
                return self._probe_scores(_LOW_TOP_K)
        if self._options.teacher_top_k:
            raise ValueError(f"{cause}. Lower teacher_top_k={k}, or leave it unset")
        warnings.warn(f"the store will hold only text, since {cause}", stacklevel=2)
        return [], k

    def _settle_temperature(self) -> None:
        """Sees to it that the scores are at temperature 1. Some servers give those that they sampled from."""
        temperature = self._options.temperature
        if temperature == 1:
            return
        try:
            at_one = self._probe_tokens({"temperature": 1.0})
            # Greedy decoding is a case apart: SGLang then gives the plain scores, and DeepSeek does not.
            colder = self._probe_tokens({"temperature": 0.0 if temperature == 0 else _PROBE_TEMPERATURE})
        except AccountError:
            raise
        except RefusedError:
            # A model that takes no temperature samples at 1.
            if temperature is None:
                return
            raise
        if at_one and colder and _have_equal_gaps(at_one[0].scores, colder[0].scores):
            return
        if temperature is not None:
            can_tell = at_one and len(at_one[0].scores) > 1
            cause = "depend" if can_tell else "list no other tokens, and so may depend"
            raise ValueError(
                f"the scores of {self._client.name} {cause} on the temperature, but a store needs them at 1. "
                f"Leave out temperature={temperature:g}, or teacher_tokenizer_name_or_path for a store of "
                "text. SGLang gives the plain scores if it is started with SGLANG_RETURN_ORIGINAL_LOGPROB=1"
            )
        self._settings["temperature"] = 1.0

    def _ask(self, body: dict[str, Any]) -> dict[str, Any]:
        """Returns the server's choice. Raises if it has cut the prompt, as Ollama does without a word."""
        choice, read = self._post(body)
        fewest = fewest_tokens(body, self._counting_tokenizer)
        if 0 < read < fewest and (_SHORTEST_CONTEXT <= read < fewest_tokens(body) or self._counts_all(body)):
            raise ValueError(
                f"the server read only {read:,} of at least {fewest:,} tokens. Raise its context length"
            )
        return choice

    def _post(self, body: dict[str, Any]) -> tuple[dict[str, Any], int]:
        """Returns the server's choice, and its count of the prompt's tokens."""

        def read(reply: dict[str, Any]) -> tuple[dict[str, Any], int]:
            usage = reply.get("usage") or {}
            return with_usage(self._client.first_choice(reply), usage, body), tokens_read(usage)

        with self._client.expecting(_API):
            return self._client.request("POST", self._path, body, read)

    def _counts_all(self, body: dict[str, Any]) -> bool:
        """Whether the server counts cached tokens too. That shows when `body`, made new, is sent twice."""
        with self._probing:
            if self._counts_cached_tokens is None:
                first, *others = body["messages"]
                probe = body | {name: _PROBE_LENGTHS[0] for name in _LIMITS if name in body}
                probe["messages"] = [first | {"content": f"{uuid.uuid4()} {first['content']}"}, *others]
                try:
                    self._counts_cached_tokens = 0 < self._post(probe)[1] == self._post(probe)[1]
                except RefusedError:
                    self._counts_cached_tokens = False
            return self._counts_cached_tokens

    def write(self, tasks: Sequence[Task]) -> list[Row | LeftOut]:
        unwritable = {task.key: fault for task in tasks if (fault := self._template_fault(task))}
        asked = [task for task in tasks if task.example.completion is None and task.key not in unwritable]
        replies = run_all([partial(self._reply, task) for task in asked])
        self._check_server_works(replies)
        by_key = {task.key: reply for task, reply in zip(asked, replies, strict=True)}
        return [unwritable.get(task.key) or self._row(task, by_key.get(task.key)) for task in tasks]

    def write_prompts(self, requests: list[Request]) -> list[str | None]:
        replies = run_all([partial(self._new_prompt, request) for request in requests])
        self._check_server_works(replies)
        failures = [reply for reply in replies if isinstance(reply, LeftOut) and reply.is_server_error]
        # A server may reject all requests that show one example, and a repeat would not change that.
        passing = [each for each in failures if not each.is_rejected]
        if failures and (len(failures) == len(replies) or 2 * len(passing) > len(replies)):
            raise ConnectionError(f"most requests for new prompts failed: {(passing or failures)[0].cause}")
        return [reply if isinstance(reply, str) else None for reply in replies]

    def _check_server_works(self, replies: Sequence[object]) -> None:
        if any(isinstance(reply, LeftOut) and reply.is_server_error for reply in replies):
            # If a harmless question fails too, the fault is not with those prompts, and this raises.
            self._probe({}, _PROBE_LENGTHS[0])

    def _new_prompt(self, request: Request) -> str | LeftOut | None:
        """The server samples in its own way, since some take no temperature. Its reply is saved at once."""
        body = {name: value for name, value in self._settings.items() if name in _FOR_PROMPTS}
        limit = "max_tokens" if "max_tokens" in body else "max_completion_tokens"
        body |= {"messages": request.turns, limit: max(body[limit], request.room)}
        if "seed" in body:
            body["seed"] = int(request.key, 16) % 2**31
        choice = self._spare.reply(request.key, checksum(body))
        if choice is None:
            choice = self._buy(body, request.key, "a request for a new prompt")
        if isinstance(choice, LeftOut):
            return choice
        with self._client.expecting(_API):
            answer = self._answer_in(choice, body)
        if isinstance(answer, LeftOut) or answer.is_cut_off:
            return None
        text = answer.parts.answer
        return None if any(mark in text for mark in reserved_texts(self.tokenizer)) else text

    def similar_words(self, words: Sequence[str]) -> dict[str, list[str]]:
        return {}

    def _template_fault(self, task: Task) -> LeftOut | None:
        """Why the teacher's template cannot write a row, if so. The server might still sell an answer."""
        if self.encoder:
            try:
                self.encoder.encode(for_teacher(task.example, self._options))
            except ValueError as error:
                return LeftOut(str(error))
        return None

    def _reply(self, task: Task) -> _Reply | LeftOut:
        """The reply to one task: the one that an earlier run saved, or else a new one, saved at once."""
        body = self._request(task)
        saved = self._spare.reply(task.key, checksum(body))
        whole = saved or self._spare.reply(task.key, _without_limit(body))
        if whole and whole.get(MOST_TOKENS, 0) <= self._options.max_completion_length:
            saved = whole
        # One that fails its checks, or shows a fault of the server, stopped that run. It may be mended now.
        with suppress(ValueError):
            reply = self._read(saved, body) if saved else None
            if reply and not (isinstance(reply, LeftOut) and reply.is_server_error):
                return reply
        choice = self._buy(body, task.key, task.place)
        if isinstance(choice, LeftOut):
            return choice
        reply = self._read(choice, body)
        is_refusal = isinstance(reply, LeftOut) and reply.is_final and not reply.is_at_limit
        if is_refusal or (isinstance(reply, _Reply) and not reply.answer.is_cut_off):
            # A whole reply still serves if the run is repeated with a higher limit.
            self._spare.save_reply(task.key, _without_limit(body), choice)
        return reply

    def _buy(self, body: dict[str, Any], key: str, place: str) -> dict[str, Any] | LeftOut:
        """Asks the server, and saves its reply under `key`. Raises only for what would fail every request."""
        try:
            choice = self._ask(body)
        except RefusedError as error:
            if isinstance(error, AccountError) or (error.status or 0) < HTTPStatus.BAD_REQUEST:
                raise RefusedError(f"{place}: {error}") from error
            if _OUT_OF_TOKENS.search(str(error)):
                return used_up_its_tokens("hidden reasoning")
            if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN) and _FILTERED_PROMPT.search(
                str(error)
            ):
                return LeftOut(str(error), is_final=True)
            return LeftOut(str(error), is_server_error=True, is_rejected=error.status in _OF_ITS_SIZE)
        except TimeoutError as error:
            # A late answer is paid for and lost, so the command goes on only while most come in time.
            self._late += 1
            if self._late > max(self._in_time, _LATE_ANSWERS_ALLOWED):
                raise ConnectionError(f"{place}: {error}") from error
            return LeftOut(str(error), is_server_error=True)
        except (ConnectionError, ValueError) as error:
            # Some prompts fail every time. `_check_server_works` finds out whether all do.
            return LeftOut(str(error), is_server_error=True)
        self._in_time += 1
        self._spare.save_reply(key, checksum(body), choice)
        return choice

    def _answer_in(self, choice: dict[str, Any], body: dict[str, Any]) -> Answer | LeftOut:
        """A tag that opened even the probe's reply is the server's own, whatever `body` speaks of."""
        return read_answer(choice, self._reasoning_tag or reasoning_tag(choice, body))

    def _read(self, choice: dict[str, Any], body: dict[str, Any]) -> _Reply | LeftOut:
        with self._client.expecting(_API):
            answer = self._answer_in(choice, body)
            if isinstance(answer, LeftOut):
                return answer._replace(cause=self._client.shown(answer.cause))
            if closes_unopened_reasoning(choice):
                self._template_opens_reasoning = True
            elif speaks_of_reasoning(choice) and not self._template_opens_reasoning:
                return LeftOut("the answer speaks of </think>, and would be read as reasoning", is_final=True)
            if not self.info.top_k:
                return _Reply(answer, [])
            tokens = read_tokens(choice, self._client.name)
        self._check_tokenizer(tokens)
        return _Reply(answer, tokens)

    def _request(self, task: Task) -> dict[str, Any]:
        example = for_teacher(task.example, self._options)
        assert not isinstance(example.prompt, str)
        keywords = dict(example.template_options)
        messages, tools = (
            as_openai_messages(example.prompt),
            list(map(as_openai_tool, keywords.pop("tools", ()))),
        )
        more = {
            name: value for name, value in (("tools", tools), ("chat_template_kwargs", keywords)) if value
        }
        body = {**self._settings, **more, "messages": messages}
        if "seed" in body:
            # Equal prompts are to get different answers.
            body["seed"] = int(checksum([body["seed"], task.key]), 16) % 2**31
        return body

    def _row(self, task: Task, reply: _Reply | LeftOut | None) -> Row | LeftOut:
        """`reply` is None for a row that came with its completion."""
        if isinstance(reply, LeftOut):
            return reply
        if reply and self._template_opens_reasoning:
            reply = reply._replace(answer=reply.answer.as_reasoning())
        if reply and reply.answer.parts.reasoning == "" and reply.answer.parts.is_closed:
            # An empty think block is only the template's, and a plain student would learn it as text.
            reply = reply._replace(answer=reply.answer._replace(parts=reply.answer.parts.without_reasoning()))
        example = with_turn(task.example, *reply.answer) if reply else task.example
        row, example = as_row(example, reply is not None, self.info, self._options)
        if reply and is_only_cut_off_reasoning(example):
            return used_up_its_tokens("reasoning")
        if not self.encoder:
            return row
        tokens = reply.tokens if reply else []
        if reply and not (tokens and cover(tokens, reply.answer.parts.answer)):
            tokens = []
            warnings.warn(
                f"{self._client.name} scored none or only some of an answer's tokens, or listed them "
                "without their spaces, so that answer is stored with no scores, and is taught as text",
                stacklevel=1,
            )
        reasoning = reply and self._options.reasoning != "drop" and reply.answer.parts.reasoning
        if reply and tokens and reasoning and not cover(tokens, reasoning + reply.answer.parts.answer):
            warnings.warn(
                f"{self._client.name} does not score its reasoning, which is taught as text", stacklevel=1
            )
        if not all(token.scores or token.is_pieced for token in tokens):
            warnings.warn(
                f"{self._client.name} gave -9999 or null for tokens that it wrote, so those are stored with "
                "no scores, and are taught as text",
                stacklevel=1,
            )
        if self.info.top_k != 1 and tokens and all(len(token.scores) == 1 for token in tokens):
            warnings.warn(
                f"{self._client.name} scores only the tokens that it writes, and none beside them",
                stacklevel=1,
            )
        try:
            text = whole_text(self.encoder, example)
        except ValueError as error:
            return LeftOut(f"the teacher's template cannot write the answer: {error}", is_final=True)
        return row | score_columns(text, self._scores(text, prompt_length(self.encoder, example), tokens))

    def _check_tokenizer(self, tokens: list[WrittenToken]) -> None:
        spellings = [text for token in tokens for text in token.scores if is_whole(text)]
        unknown = sum(text not in self._ids for text in spellings)
        if unknown > _MOST_UNKNOWN_SHARE * len(spellings) + SERVED_TOP_K:
            raise ValueError(
                f"{self._client.name} writes tokens that {self.info.tokenizer_name!r} does not have, so "
                "that is not its tokenizer. Name the right one, or none for a store of text"
            )

    def _scores(self, text: Text, prompt_size: int, tokens: list[WrittenToken]) -> Iterator[TokenScores]:
        """The scores of `text`'s tokens. One that is not among the server's `tokens` counts as certain."""
        assert self.encoder is not None
        ids = [text.ids[at] for at in text.scored]
        spelled = self.encoder.markup.spellings(ids)
        # The server's reasoning may quote an earlier turn, which it has not scored.
        first = sum(at < prompt_size for at in text.scored)
        entries: dict[int, dict[int, float]] = {}
        for own, theirs in _equal_places(spelled[first:], [token.spelling for token in tokens]):
            at, found = first + own, tokens[theirs].scores
            if found:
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


def _without_limit(body: dict[str, Any]) -> str:
    """Returns a checksum of a request, which its limit on tokens does not change."""
    return checksum({name: value for name, value in body.items() if name not in _LIMITS})


def _ids_by_spelling(encoder: Encoder, width: int) -> dict[bytes, int]:
    """Of an ordinary token and a fallback such as <0x0A> for the same byte, a model writes the first."""
    spellings, names = encoder.markup.spellings(range(width)), encoder.vocabulary.tokenizer.get_vocab()
    fallbacks = {id for name, id in names.items() if re.fullmatch("<0x[0-9A-F]{2}>", name)}
    ordinary_last = sorted(range(width), key=lambda id: id not in fallbacks)
    return {spellings[id]: id for id in ordinary_last if is_whole(spellings[id])}


def _equal_places(own: list[bytes], theirs: list[bytes]) -> Iterator[tuple[int, int]]:
    """Pairs the places where two lists of tokens agree. An answer wins over reasoning with the same words."""
    # Without passing over the commonest tokens, a long answer that is stuck in a loop would take minutes.
    matcher = SequenceMatcher(None, own[::-1], theirs[::-1], autojunk=len(own) > _MOST_TOKENS_MATCHED_IN_FULL)
    for from_own_end, from_their_end, size in matcher.get_matching_blocks():
        for step in range(1, size + 1):
            yield len(own) - from_own_end - step, len(theirs) - from_their_end - step


def _have_equal_gaps(at_one: dict[bytes, float], colder: dict[bytes, float]) -> bool:
    """Whether one position's scores lie about as far apart at a lower temperature as at 1."""
    shared = at_one.keys() & colder.keys()
    if len(shared) < 2:
        return False
    warm_gaps, cold_gaps = (
        sum(max(scores[each] for each in shared) - scores[text] for text in shared)
        for scores in (at_one, colder)
    )
    return cold_gaps <= _MOST_GAP_RATIO * warm_gaps
