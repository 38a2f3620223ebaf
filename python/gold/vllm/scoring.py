"""Asks a stock `vllm serve` for a teacher's scores and samples. Each process talks to it by itself."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from transformers import GenerationConfig

from gold._core import parse_scores
from gold.vllm.client import RefusedError, TeacherClient
from gold.vllm.sampling import sampling_requests

_PROBE = "Hugging Face distils 20480 apples.\n\tdef f(x):\n        return 'Grüße, 世界'  "
_PROBED_IDS = 256
_MOST_PROMPTS = 256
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


class ScoringServer:
    def __init__(self, client: TeacherClient, name: str | None) -> None:
        self.client, self._has_token_endpoint = client, True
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

    def check_tokenizer(self, tokenizer: Any) -> None:
        """By a text with tokens from all over the vocabulary, and every added one."""
        ids = [
            *range(0, len(tokenizer), max(len(tokenizer) // _PROBED_IDS, 1)),
            *tokenizer.added_tokens_decoder,
        ]
        text = _PROBE + " ".join(tokenizer.decode([id]) for id in ids)
        try:
            with self.client.expecting("vLLM"):
                body = {"model": self.model_id, "prompt": text, "add_special_tokens": False}
                served = self.client.post("/tokenize", body)["tokens"]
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
        if logs.max() > 0.01 or np.exp(logs).sum() > 1.01:
            raise ValueError(f"{self.client.name} returns logits: restart it without --logprobs-mode")

    def score(self, texts: Sequence[Text], k: int) -> list[Entries]:
        """For each text, those of its scored tokens."""
        with self.client.expecting("vLLM"):
            answers = self._ask(texts, k) if texts else []
            return [answers[at].at(text.scored) for at, text in enumerate(texts)]

    def _ask(self, texts: Sequence[Text], k: int) -> list[Entries]:
        prompts = [text.ids[: text.scored[-1] + 1] for text in texts]
        if self._has_token_endpoint:
            bodies: list[Any] = [
                {"model": self.model_id, "token_ids": ids, "sampling_params": scoring_settings(text, k)}
                for ids, text in zip(prompts, texts, strict=True)
            ]
            try:
                return self._post_for_scores("/inference/v1/generate", bodies)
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
        return self._post_for_scores("/v1/completions", bodies)

    def _post_for_scores(self, path: str, bodies: list[Any]) -> list[Entries]:
        """The Rust core parses the answers, since Python's parser would hold up the step's own thread."""

        def read(choices: list[Any]) -> list[Entries]:
            for reason, _ in choices:
                self.client.check_finish(reason)
            return [Entries(*arrays) for _, arrays in choices]

        return [each for answer in self.client.post_all(path, bodies, read, parse_scores) for each in answer]

    def sample(self, prompts: list[list[int]], config: GenerationConfig) -> list[list[int]]:
        bodies = [
            {"model": self.model_id, "prompt": prompt, **settings, "logprobs": None, "return_token_ids": True}
            for prompt, settings in sampling_requests(prompts, config, None, self.context)
        ]
        with self.client.expecting("vLLM"):
            return self.client.post_all(
                "/v1/completions",
                bodies,
                lambda answer: list(self.client.finished(answer["choices"][0])["token_ids"]),
            )


def scoring_settings(text: Text, k: int) -> dict[str, Any]:
    """For `SamplingParams`. The prompt is neither scored nor, if it is in the cache, read again."""
    start = {"prompt_logprob_start": text.scored[0] - 1, "skip_reading_prefix_cache": False}
    return {**_SCORING, **start, "prompt_logprobs": k, "detokenize": False}
