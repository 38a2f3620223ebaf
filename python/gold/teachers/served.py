"""A teacher that a stock `vllm serve` runs."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
from transformers import GenerationConfig

from gold.config import GOLDConfig
from gold.generation.base import Generations, Generator
from gold.loss.projections import Distributions
from gold.loss.top_k import TopK
from gold.models.collectives import in_background, on_all_processes
from gold.models.loading import hub_options, is_name
from gold.models.origin import digest
from gold.models.profile import Profile
from gold.options.fields import changed
from gold.options.teachers import SERVED_TOP_K
from gold.teachers.base import ExternalTeacher, Request, or_unavailable
from gold.tokens.vocabulary import load_tokenizer
from gold.vllm.client import TeacherClient
from gold.vllm.scoring import COMPLETIONS, Entries, ScoringServer, Text, is_same_model

T = TypeVar("T")
_MOST_PADDING = 2048


@dataclass(frozen=True)
class ServedGenerator(Generator):
    """Samples from a teacher's server."""

    server: ScoringServer
    head_width: int

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        return Generations(
            _together(lambda: self.server.client.wait_for(self.jobs(prompts, config), COMPLETIONS))
        )

    def jobs(self, prompts: list[list[int]], config: GenerationConfig) -> list[Callable[[], list[int]]]:
        """Returns, for each prompt, a function that fetches its completion's ids."""
        # Without the model's config, only the tokenizer's size is known, and heads are often padded past it.
        return self.server.sampling_jobs(prompts, config, self.head_width + _MOST_PADDING)


class ServedTeacher(ExternalTeacher):
    model, is_remote = None, True

    @staticmethod
    def is_chosen(name: object, args: GOLDConfig) -> bool:
        return args.teacher_model_server_url is not None

    @staticmethod
    def open(name: Any, args: GOLDConfig) -> "ServedTeacher":
        options = hub_options(args.teacher_options)
        if not (name is None or is_name(name)):
            raise ValueError(
                "teacher_model_server_url is set, so give the teacher's name and not its weights"
            )
        unused = [*args.teacher_options.keys() - options.keys(), *changed(args, ["shard_teacher"])]
        if unused:
            raise ValueError(
                f"the teacher's {unused[0]} does nothing: a server takes its settings from `vllm serve`"
            )
        client = TeacherClient(args.teacher_server_root, args.teacher_server_timeout)
        return ServedTeacher(
            client,
            None if name is None else str(name),
            args.teacher_tokenizer_name_or_path,
            options,
            args.teacher_top_k,
        )

    def __init__(
        self,
        client: TeacherClient,
        name: str | None,
        tokenizer_name: str | None,
        options: dict[str, Any],
        k: int | None,
    ) -> None:
        """`options` load the tokenizer, which is by default that of `name`, or else of the served model."""
        self.server = server = ScoringServer(client, name)
        if name and name != server.model_id and not is_same_model(name, server.source):
            raise ValueError(
                f"{client.name} runs {server.source!r}, and not {name!r}. To learn from what it runs, leave "
                "out teacher_model_name_or_path. teacher_tokenizer_name_or_path can name the tokenizer"
            )
        own = name if name and name != server.model_id else server.source
        try:
            self.tokenizer = load_tokenizer(tokenizer_name or own, **options)
        except (OSError, ValueError) as error:
            if tokenizer_name:
                raise
            raise ValueError(f"{error} Name the teacher's in teacher_tokenizer_name_or_path") from None
        server.check_tokenizer(self.tokenizer)
        profile = Profile.without_weights(tokenizer_name or own, self.tokenizer, options)
        # vLLM always samples a token, and needs room for it.
        self.profile = profile._replace(context_length=server.context - 1)
        self.k = min(k or SERVED_TOP_K, profile.head_width)
        server.check_top_k(self.tokenizer("One, two")["input_ids"], self.k)
        server.take_signature(self.tokenizer)
        self.generator: ServedGenerator = ServedGenerator(server, self.profile.head_width)

    def score(self, texts: Sequence[Text]) -> TopK:
        texts = [text for text in texts if text.scored]
        return top_k_of(texts, self.server.score(texts, self.k), self.profile.head_width)

    def submit(self, request: Request) -> AbstractContextManager[Distributions]:
        return _waiting(in_background(partial(self.score, request.texts())))

    def describe(self) -> dict[str, Any]:
        """A server does not tell its weights, so the fingerprint is that of its model's name."""
        fingerprint = digest([PurePath(self.server.source).name.encode()])
        return {"name": self.server.source, "revision": None, "commit": None, "fingerprint": fingerprint}


def top_k_of(texts: Sequence[Text], entries: Sequence[Entries], width: int) -> TopK:
    realised = [text.ids[at] for text in texts for at in text.scored]
    if not entries:
        return TopK.of_lists([], [], [], width)
    lengths, ids, logs = map(np.concatenate, zip(*entries, strict=True))
    top = TopK.of_arrays(realised, lengths, ids, logs, width)
    if top.tails.isnan().any():
        raise ValueError(
            "vLLM's scores are not finite. Run the teacher in bfloat16 or float32, not in float16"
        )
    return top


@contextmanager
def _waiting(scores: Future[TopK]) -> Iterator[TopK]:
    yield _together(scores.result)


def _together(action: Callable[[], T]) -> T:
    return or_unavailable(partial(on_all_processes, action))
