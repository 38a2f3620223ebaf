"""Asks a stock `vllm serve` for a teacher's scores and samples. Each process talks to it by itself."""

import re
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import GenerationConfig, PreTrainedTokenizerBase

from gold._core import parse_scores
from gold.vllm.client import AccountError, RefusedError, TeacherClient
from gold.vllm.sampling import sampling_requests

COMPLETIONS = "/v1/completions"
_PROBE = "Hugging Face distils 20480 apples.\n\tdef f(x):\n        return 'Grüße, 世界'  "
_STOCK_FOLDER = re.compile(
    r"(?:[-_]?(?:final|best|last|latest|merged|model|adapter|lora|hf|export|output|out|checkpoint|step|epoch|\d))+"
)
_PROBED_IDS = 256
_MOST_PROMPTS = 256
_SIGNED_TOKENS = 48
# As a share of the spread of a text's log-probabilities. Half precision moves them by about a hundredth.
_MOST_NOISE = 0.1
# A server in half precision rounds its log-probabilities, so their total can be a little above 1.
MOST_MASS = 1.05
_SCORING: dict[str, Any] = {"max_tokens": 1, "temperature": 0.0}


class Entries(NamedTuple):
    """For some positions, end to end: their likeliest ids, and the id that stands there."""

    lengths: np.ndarray
    """How many entries each position has."""
    ids: np.ndarray
    log_probabilities: np.ndarray

    @classmethod
    def of_objects(cls, positions: Sequence[Any]) -> "Entries":
        """From the `prompt_logprobs` of an engine in this process."""
        listed = [position or {} for position in positions]
        ids = [id for position in listed for id in position]
        logs = [entry.logprob for position in listed for entry in position.values()]
        return cls(np.array(list(map(len, listed))), np.array(ids, np.int64), np.array(logs, np.float32))

    def at(self, positions: list[int]) -> "Entries":
        """`positions` are in order, and must all have entries."""
        if not self.lengths[positions].all():
            raise LookupError("a token has no scores")
        is_kept = np.isin(np.arange(len(self.lengths)), positions).repeat(self.lengths)
        return Entries(self.lengths[positions], self.ids[is_kept], self.log_probabilities[is_kept])

    def are_logits(self) -> bool:
        """Whether some position's values are too high to be log-probabilities."""
        masses = np.exp(self.log_probabilities.clip(max=1))
        positions = np.arange(len(self.lengths)).repeat(self.lengths)
        return bool((np.bincount(positions, masses) > MOST_MASS).any() or (masses > 1.01).any())


class Text(NamedTuple):
    ids: list[int]
    scored: list[int]
    """Which of them to score, in order. Never none, and never the first."""


def pick_model(client: TeacherClient, name: str | None) -> dict[str, Any]:
    """The server's entry for the model called `name`, or for its only one."""
    models = client.get("/v1/models")["data"]
    named = [model for model in models if name == model["id"]] or [
        model for model in models if name == model.get("root")
    ]
    if not named and len({model.get("root") or model["id"] for model in models}) != 1:
        ids = [model["id"] for model in models]
        raise ValueError(f"{client.name} has the models {ids!r:.300}: name one in teacher_model_name_or_path")
    return (named or models)[0]


def is_same_model(name: str, other: str) -> bool:
    """Whether two names may be one model's, which can lie elsewhere on each machine."""
    paths = [Path(each).expanduser() for each in (name, other)]
    if all(map(Path.exists, paths)) and paths[0].samefile(paths[1]):
        return True
    parts = (reversed(path.relative_to(path.anchor).parts) for path in paths)
    for own, theirs in zip(*parts, strict=False):
        if own != theirs:
            return False
        # Many folders are called `final`, so the one above has to tell.
        if not _STOCK_FOLDER.fullmatch(own):
            break
    return True


def are_alike(logs: Sequence[float], others: Sequence[float]) -> bool:
    """Whether two lists of log-probabilities for one text can be one model's, given a server's rounding."""
    if len(logs) != len(others):
        return False
    ours, theirs = np.clip(logs, -100, 0), np.clip(others, -100, 0)
    return bool(np.abs(ours - theirs).mean() <= _MOST_NOISE * ours.std() + 1e-4)


class ScoringServer:
    def __init__(self, client: TeacherClient, name: str | None) -> None:
        self.client, self._has_token_endpoint = client, True
        self.signature: list[float] = []
        """The model's log-probabilities for a fixed text. They stand for its unknown weights."""
        self._signed_ids: list[int] = []
        self._retries_checked, self._checking = 0, threading.Lock()
        with client.expecting("vLLM"):
            model = pick_model(client, name)
            self.model_id, self.source = str(model["id"]), str(model.get("root") or model["id"])
            if model.get("owned_by") != "vllm" and "max_model_len" not in model:
                raise ValueError(
                    f"{client.name} is not vLLM, so it cannot score a given text. "
                    "A chat server can write a store with `gold generate`"
                )
            # An adapter's entry gives no length.
            lengths = (each.get("max_model_len") for each in [model, *client.get("/v1/models")["data"]])
            self.context = int(next(filter(None, lengths), None))  # type: ignore[arg-type]
        self.check_is_no_sampler()

    def check_is_no_sampler(self) -> None:
        if self.client.has_had_a_student():
            raise ValueError(
                f"{self.client.name} is, or was, the sampler of a run with use_vllm, which replaces its "
                "weights with the student's. Restart it, and give the student a server of its own"
            )

    def check_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """By a text with tokens from all over the vocabulary, and every added one."""
        ids = [
            *range(0, len(tokenizer), max(len(tokenizer) // _PROBED_IDS, 1)),
            *tokenizer.added_tokens_decoder,
        ]
        text = _PROBE + " ".join(tokenizer.decode([id], clean_up_tokenization_spaces=False) for id in ids)
        try:
            with self.client.expecting("vLLM"):
                body = {"model": self.model_id, "prompt": text, "add_special_tokens": False}
                served = self.client.post("/tokenize", body)["tokens"]
        except AccountError:
            raise
        except RefusedError as error:
            warnings.warn(
                f"gold cannot check the teacher's tokenizer against the server's: {error}", stacklevel=2
            )
            return
        if served != tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]:
            raise ValueError(
                f"{self.client.name} serves {self.source!r}, whose tokenizer is not that of "
                f"{tokenizer.name_or_path!r}. Name the served model's in teacher_tokenizer_name_or_path"
            )

    def check_top_k(self, ids: list[int], k: int) -> None:
        advice = f"Lower teacher_top_k={k}, or start the server with --max-logprobs {k}"
        try:
            (entries,) = self.score([Text(ids, [len(ids) - 1])], k)
        except RefusedError as error:
            if "logprobs" not in str(error):
                raise
            raise ValueError(f"{error}. {advice}") from None
        logs = entries.log_probabilities
        if len(logs) < k:
            raise ValueError(f"{self.client.name} gives only {len(logs)} entries for a token. {advice}")

    def take_signature(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Notes the served model's `signature`, by which another model in its place is found out."""
        self._signed_ids = tokenizer(_PROBE)["input_ids"][: min(_SIGNED_TOKENS, self.context - 1)]
        self._retries_checked = self.client.retries
        self.signature = self._current_signature()

    def _current_signature(self) -> list[float]:
        ids = self._signed_ids
        (entries,) = self._score([Text(ids, list(range(1, len(ids))))], 1)
        is_own = entries.ids == np.repeat(ids[1:], entries.lengths)
        return entries.log_probabilities[is_own].tolist()

    def _check_same_model(self) -> None:
        """After an outage, the same address and name may belong to another model."""
        with self._checking:
            retries = self.client.retries
            if not self.signature or retries == self._retries_checked:
                return
            if not are_alike(self.signature, self._current_signature()):
                raise ValueError(f"{self.client.name} came back with other weights than {self.source!r} had")
            self._retries_checked = retries

    def score(self, texts: Sequence[Text], k: int) -> list[Entries]:
        """For each text, the entries of its scored tokens."""
        found = self._score(texts, k)
        self._check_same_model()
        return found

    def _score(self, texts: Sequence[Text], k: int) -> list[Entries]:
        with self.client.expecting("vLLM"):
            answers = self._ask(texts, k) if texts else []
            if len(answers) != len(texts):
                raise LookupError(f"{len(answers)} answers to {len(texts)} texts")
            found = [answer.at(text.scored) for answer, text in zip(answers, texts, strict=True)]
            # A server that put a token in front would give each position its neighbour's scores.
            if any(
                len(each.lengths) != text.scored[-1] + 1 for each, text in zip(answers, texts, strict=True)
            ):
                raise LookupError("scores for more tokens than the text has")
        if any(entries.are_logits() for entries in found):
            raise ValueError(f"{self.client.name} returns logits: restart it without --logprobs-mode")
        return found

    def _ask(self, texts: Sequence[Text], k: int) -> list[Entries]:
        prompts = [text.ids[: text.scored[-1] + 1] for text in texts]
        if self._has_token_endpoint:
            bodies: list[Any] = [
                {"model": self.model_id, "token_ids": ids, "sampling_params": scoring_settings(text, k)}
                for ids, text in zip(prompts, texts, strict=True)
            ]
            try:
                return self._post_for_scores("/inference/v1/generate", bodies)
            except AccountError:
                raise
            except RefusedError:
                self._has_token_endpoint = False
        bodies = [
            {
                "model": self.model_id,
                "prompt": prompts[first : first + _MOST_PROMPTS],
                "prompt_logprobs": k,
                **_SCORING,
            }
            for first in range(0, len(prompts), _MOST_PROMPTS)
        ]
        return self._post_for_scores(COMPLETIONS, bodies)

    def _post_for_scores(self, path: str, bodies: list[Any]) -> list[Entries]:
        """The Rust core parses the answers, since Python's parser would hold up the step's own thread."""

        def read(choices: list[Any]) -> list[Entries]:
            for reason, _ in choices:
                self.client.check_finish(reason)
            return [Entries(*arrays) for _, arrays in choices]

        return [each for answer in self.client.post_all(path, bodies, read, parse_scores) for each in answer]

    def sampling_jobs(
        self, prompts: list[list[int]], config: GenerationConfig, width: int
    ) -> list[Callable[[], list[int]]]:
        """For each prompt, a function that fetches its completion from a model with `width` ids."""
        fixed = {"model": self.model_id, "logprobs": None, "return_token_ids": True}
        return [
            partial(self._complete, {"prompt": prompt, **settings, **fixed}, width)
            for prompt, settings in sampling_requests(prompts, config, None, self.context)
        ]

    def _complete(self, body: dict[str, Any], width: int) -> list[int]:
        with self.client.expecting("vLLM"):
            ids = list(self.client.request("POST", COMPLETIONS, body, self.client.first_choice)["token_ids"])
            are_ids = all(type(id) is int and 0 <= id < width for id in ids)
            if not (are_ids and 0 < len(ids) <= body["max_tokens"]):
                raise LookupError(f"{ids!r:.80} is not 1 to {body['max_tokens']} of the teacher's ids")
        self._check_same_model()
        return ids


def scoring_settings(text: Text, k: int) -> dict[str, Any]:
    """For `SamplingParams`. The prompt is neither scored nor, if it is in the cache, read again."""
    start = {"prompt_logprob_start": text.scored[0] - 1, "skip_reading_prefix_cache": False}
    return {**_SCORING, **start, "prompt_logprobs": k, "detokenize": False}
