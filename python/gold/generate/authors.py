"""Who writes and scores a store's rows, and how a top k becomes their score columns."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from gold.data.context import for_teacher
from gold.data.encoder import Encoder
from gold.data.example import Example, read_parts
from gold.data.rows import read_row
from gold.data.samples import with_sample, with_turn
from gold.data.stored import (
    SAMPLE_COLUMN,
    SCORE_COLUMNS,
    TEACHER_COLUMN,
    TeacherInfo,
    text_checksum,
    vocabulary_fingerprint,
    write_text,
)
from gold.data.tensors import Prompt
from gold.generate.engines import Engine
from gold.generate.options import GenerateOptions
from gold.generate.tasks import LeftOut, Row, Task, checksum, used_up_its_tokens
from gold.generation.base import sampling_config, seeded
from gold.loss.top_k import LEAST_TAIL, TopK
from gold.models.profile import check_fit, usable_length
from gold.models.similar_words import similar_words
from gold.options.data import COLUMN_FIELDS, ColumnOptions
from gold.options.fields import changed
from gold.rollout.new_prompts import PromptSampler, Request
from gold.tokens.turn import FIELDS
from gold.tokens.vocabulary import Vocabulary
from gold.vllm.scoring import Text

# From an example's ids and a teacher's top k to the score columns of a row.


# Parquet keeps a dictionary of so few values. The error is relative, so it is least for likely tokens.
_SIGNIFICANT_BITS = 7


class TokenScores(NamedTuple):
    ids: list[int]
    log_probabilities: list[float]
    log_tail: float


CERTAIN = TokenScores([], [], 0.0)
"""For a token that the teacher wrote but did not score."""


def whole_text(encoder: Encoder, example: Example) -> Text:
    """With every token that any run may supervise."""
    text = Text([], [])
    for context, completion in encoder.encode(example).turns.values():
        text.ids.extend(context + completion)
        text.scored.extend(range(len(text.ids) - len(completion), len(text.ids)))
    return text


def prompt_length(encoder: Encoder, example: Example) -> int:
    """How many ids of `whole_text` come before the last answer."""
    *earlier, last = encoder.encode(example).turns.values()
    return sum(len(context) + len(completion) for context, completion in earlier) + len(last.context)


def windows(text: Text, length: int, prompt: int) -> Iterator[Text]:
    """Pieces of at most `length` ids that score each token once.

    Each opens with the text's first `prompt` ids. In later pieces, at least half of the rest is context too.
    """
    waiting, room = text.scored, length - prompt
    while waiting:
        limit = length if waiting[0] < length else waiting[0] + max(room // 2, 1)
        scored = waiting[: bisect_left(waiting, limit)]
        end = scored[-1] + 1
        skipped = max(end - length, 0)
        ids = text.ids[: min(prompt, end)] + text.ids[prompt + skipped : end]
        yield Text(ids, [at - skipped for at in scored])
        waiting = waiting[len(scored) :]


def compact(top: TopK, mass: float) -> Iterator[TokenScores]:
    """Each token's likeliest entries until they hold `mass`, and its own."""
    ids, logs = top.ids.cpu().numpy(), top.log_probabilities.cpu().double().numpy().clip(min=-9999)
    if np.isnan(logs).any():
        raise FloatingPointError("the teacher's output is not finite. Try bfloat16 or float32 for its dtype")
    is_own = ids == ids[:, :1]
    is_first = ~is_own | (is_own.cumsum(axis=1) == 2)
    masses = np.exp(logs) * is_first
    is_kept = is_first & (is_own | (masses.cumsum(axis=1) - masses < mass) | (mass == 1))
    is_kept[:, 0] = ~(is_kept & is_own).any(axis=1)
    tails = top.tails.cpu().numpy() + (masses * ~is_kept).sum(axis=1)
    # A realised token that is not among the likeliest goes last.
    ids, logs, is_kept = (np.roll(values, -1, axis=1) for values in (ids, _rounded(logs), is_kept))
    for row, log_tail in enumerate(_rounded(np.log(tails.clip(min=LEAST_TAIL))).tolist()):
        yield TokenScores(ids[row, is_kept[row]].tolist(), logs[row, is_kept[row]].tolist(), log_tail)


def _rounded(values: NDArray[np.float64]) -> NDArray[np.float64]:
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.round(fractions * 2**_SIGNIFICANT_BITS), exponents - _SIGNIFICANT_BITS)


def score_columns(text: Text, scores: Iterator[TokenScores]) -> dict[str, Any]:
    """Takes as many of `scores` as `text` has scored tokens."""
    by_place: list[Any] = [(None, None, None)] * len(text.ids)
    for at in text.scored:
        by_place[at] = next(scores)
    return dict(zip(SCORE_COLUMNS, [text.ids, *map(list, zip(*by_place, strict=True))], strict=True))


# Who writes and scores a store's rows.


ROOM = "room for an answer"
"""The trait that holds how many tokens the teacher may write."""


class Author(Protocol):
    info: TeacherInfo
    tokenizer: Any
    sampling: dict[str, Any]
    traits: dict[str, Any]
    """What shapes the teacher's rows beside `info` and the flags, such as its chat template."""

    @property
    def encoder(self) -> Encoder | None:
        """None for a chat server that gives no scores."""

    def write(self, tasks: Sequence[Task]) -> list[Row | LeftOut]:
        """Answers the tasks that have no completion, and returns each one's text, teacher and scores."""

    def write_prompts(self, requests: list[Request]) -> list[str | None]:
        """Returns the teacher's reply to each request for a new prompt, or None where that did not end."""

    def similar_words(self, words: Sequence[str]) -> dict[str, list[str]]:
        """Returns words that may take the place of `words`, if the teacher's embeddings are at hand."""


class TokenAuthor:
    """Scores the text as training will encode it, which is not always as it was sampled."""

    def __init__(self, engine: Engine, options: GenerateOptions, conversational: bool) -> None:
        self._engine, self._options, self.tokenizer = engine, options, engine.tokenizer
        width, stops = engine.profile.head_width, engine.profile.stop_ids
        vocabulary = Vocabulary("teacher", engine.tokenizer, stops, width, conversational)
        check_fit(vocabulary, width)
        self.encoder = Encoder(vocabulary)
        self.info = teacher_info(engine.identity, engine.tokenizer, width, stops, min(engine.k, width))
        self.sampling = options.sampling(engine.defaults)
        self._length = usable_length(options.max_length, 0, engine.profile) or options.max_length
        # A default that is too long for this teacher leaves half of its context to the prompt.
        wanted = options.max_completion_length
        room = (
            self._length // 2
            if wanted >= self._length and wanted == GenerateOptions.max_completion_length
            else wanted
        )
        usable_length(self._length, room)
        settings = {name: value for name, value in self.sampling.items() if value or name == "top_k"}
        if settings.get("repetition_penalty") == 1:
            del settings["repetition_penalty"]
        self._config = sampling_config(vocabulary, room, **settings)
        self._config.do_sample = "temperature" in settings
        self.traits = engine.traits | tokenizer_traits(engine.tokenizer) | {ROOM: room}

    def write(self, tasks: Sequence[Task]) -> list[Row | LeftOut]:
        results: dict[int, Row | LeftOut] = {}
        prompts: dict[int, list[int]] = {}
        for index, task in enumerate(tasks):
            if task.example.completion is None:
                prompt = Prompt(self.encoder.encode(for_teacher(task.example, self._options)).prompt)
                prompt.key = task.key
                needed = len(prompt) + self._config.max_new_tokens
                if needed > self._length:
                    results[index] = self._too_long(len(prompt), needed)
                else:
                    prompts[index] = prompt
        samples = {}
        if prompts:
            with seeded(_device(), self._options.seed, int(tasks[0].key, 16)):
                sampled = self._engine.generator.generate(list(prompts.values()), self._config).ids
            samples = dict(zip(prompts, sampled, strict=True))

        unscored: dict[int, tuple[Row, Text]] = {}
        pieces: list[Text] = []
        for index, (example, _, _) in enumerate(tasks):
            if index in results:
                continue
            if index in samples:
                example = with_sample(self.encoder, example, prompts[index], samples[index])
            row, read = as_row(example, index in samples, self.info, self._options)
            if index in samples and is_only_cut_off_reasoning(read):
                results[index] = used_up_its_tokens("reasoning")
                continue
            text, prompt_size = whole_text(self.encoder, read), 0
            if len(text.ids) > self._length:
                prompt_size = prompt_length(self.encoder, read)
                # A sample fitted as it was written, and is only a little longer as it is encoded again.
                most = self._length - 1 if index in samples else self._length // 2
                if prompt_size > most:
                    results[index] = self._too_long(prompt_size, min(len(text.ids), 2 * prompt_size))
                    continue
            unscored[index] = row, text
            pieces += windows(text, self._length, prompt_size)

        scores = (
            token
            for first in range(0, len(pieces), len(tasks))
            for top in self._engine.score(pieces[first : first + len(tasks)])
            for token in compact(top, self._options.teacher_top_mass)
        )
        for index, (row, text) in unscored.items():
            results[index] = row | score_columns(text, scores)
        return [results[index] for index in range(len(tasks))]

    def write_prompts(self, requests: list[Request]) -> list[str | None]:
        return self._sampler(requests)

    @cached_property
    def _sampler(self) -> PromptSampler:
        return prompt_sampler(self._engine)

    def similar_words(self, words: Sequence[str]) -> dict[str, list[str]]:
        embeddings = self._engine.embeddings
        return {} if embeddings is None else similar_words(words, self.encoder.vocabulary, embeddings)

    def _too_long(self, prompt_size: int, needed: int) -> LeftOut:
        if self._length < self._options.max_length:
            limit = f"the teacher reads only {self._length:,}"
        else:
            limit = f"max_length is {self._length:,}. Raise that"
        return LeftOut(f"its prompt of {prompt_size:,} tokens needs {needed:,} with the answer, but {limit}")


def prompt_sampler(engine: Engine) -> PromptSampler:
    return PromptSampler(engine.generator, engine.tokenizer, engine.profile, _device())


def _device() -> torch.device:
    """The device that samples. Asking must not start CUDA in a process that has not used it."""
    is_idle = torch.cuda.is_available() and not torch.cuda.is_initialized()
    accelerator = None if is_idle else torch.accelerator.current_accelerator(check_available=True)
    return (
        torch.device(accelerator.type, torch.accelerator.current_device_index())
        if accelerator
        else torch.device("cpu")
    )


def tokenizer_traits(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    """Checksums of what turns text into ids, beside the vocabulary."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    # These two change with the last call to the tokenizer.
    rules |= {"padding": None, "truncation": None}
    return {"chat template": checksum(tokenizer.chat_template), "tokenizer": checksum(rules)}


def teacher_info(
    identity: dict[str, Any], tokenizer: PreTrainedTokenizerBase, width: int, stops: Sequence[int], k: int
) -> TeacherInfo:
    return TeacherInfo(
        **identity,
        tokenizer_name=tokenizer.name_or_path,
        vocabulary=vocabulary_fingerprint(tokenizer),
        head_width=width,
        stop_ids=tuple(stops),
        top_k=k,
    )


def as_row(
    example: Example, is_new: bool, info: TeacherInfo, options: GenerateOptions
) -> tuple[Row, Example]:
    """The row without its scores, and the example that training's teacher would read from it."""
    written = {"ids": example.sample.ids} if example.sample else {"turn": example.last_turn}
    if options.reasoning == "drop" and not isinstance(example.prompt, str):
        last = read_parts(example.last_turn or {"content": example.completion})
        earlier = [
            {key: value for key, value in turn.items() if key not in FIELDS}
            | {"content": read_parts(turn).answer}
            if turn["role"] == "assistant"
            else turn
            for turn in example.prompt
        ]
        example = with_turn(replace(example, prompt=earlier), last.without_reasoning(), example.is_cut_off)
    old = example.stored
    is_own = old is not None and old.is_by_teacher and not old.is_edited and old.teacher.name == info.name
    named = {name: getattr(options, name) for name in changed(options, COLUMN_FIELDS)}
    info = info._replace(
        context=options.teacher_context, columns=old.teacher.columns if old else named or None
    )
    row = write_text(example) | {TEACHER_COLUMN: info.to_json(), "is_by_teacher": is_new or is_own}
    row[SAMPLE_COLUMN] = json.dumps(written) if is_new else None
    read = replace(read_row(row, ColumnOptions()), privileged_context=example.privileged_context)
    return row | {"text_checksum": text_checksum(read)}, for_teacher(read, options)


def is_only_cut_off_reasoning(example: Example) -> bool:
    """Whether nothing is left of an answer, since it never got past the reasoning that was dropped."""
    return example.is_cut_off and not (example.completion or example.last_turn)
