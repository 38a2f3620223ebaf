"""Who writes and scores a store's rows."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch

from gold.data.context import for_teacher
from gold.data.encoder import Encoder
from gold.data.example import Example
from gold.data.parts import read_parts
from gold.data.pixels import Prompt
from gold.data.rows import read_row
from gold.data.samples import with_sample, with_turn
from gold.data.stored import TEACHER_COLUMN, TeacherInfo, text_checksum, vocabulary_fingerprint, write_text
from gold.generate.engines import Engine
from gold.generate.keys import checksum
from gold.generate.options import GenerateOptions
from gold.generate.scores import compact, prompt_length, score_columns, whole_text, windows
from gold.generate.tasks import LeftOut, Row, Task
from gold.generation.base import sampling_config, seeded
from gold.models.profile import check_fit, usable_length
from gold.options.data import ColumnOptions
from gold.tokens.reasoning import FIELDS
from gold.tokens.vocabulary import Vocabulary
from gold.vllm.scoring import Text

ROOM = "room for an answer"
"""The trait that holds how many tokens the teacher may write."""


class Author(Protocol):
    info: TeacherInfo
    tokenizer: Any
    sampling: dict[str, Any]
    traits: dict[str, Any]
    """What shapes the teacher's rows beside `info` and the flags, such as its chat template."""

    def write(self, tasks: Sequence[Task]) -> list[Row | LeftOut]:
        """Answers the tasks that have no completion, and returns each one's text, teacher and scores."""


class TokenAuthor:
    """Scores the text as training will encode it, which is not always as it was sampled."""

    def __init__(self, engine: Engine, options: GenerateOptions, conversational: bool) -> None:
        self._engine, self._options, self.tokenizer = engine, options, engine.tokenizer
        width, stops = engine.profile.head_width, engine.profile.stop_ids
        vocabulary = Vocabulary("teacher", engine.tokenizer, stops, width, conversational)
        check_fit(vocabulary, width)
        self._encoder = Encoder(vocabulary)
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
                prompt = Prompt(self._encoder.encode(for_teacher(task.example, self._options)).prompt)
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
                example = with_sample(self._encoder, example, prompts[index], samples[index])
            row, read = as_row(example, index in samples, self.info, self._options)
            text, prompt_size = whole_text(self._encoder, read), 0
            if len(text.ids) > self._length:
                prompt_size = prompt_length(self._encoder, read)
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

    def _too_long(self, prompt_size: int, needed: int) -> LeftOut:
        if self._length < self._options.max_length:
            limit = f"the teacher reads only {self._length:,}"
        else:
            limit = f"max_length is {self._length:,}. Raise that"
        return LeftOut(f"its prompt of {prompt_size:,} tokens needs {needed:,} with the answer, but {limit}")


def _device() -> torch.device:
    """The device that samples. Asking must not start CUDA in a process that has not used it."""
    is_idle = torch.cuda.is_available() and not torch.cuda.is_initialized()
    accelerator = None if is_idle else torch.accelerator.current_accelerator(check_available=True)
    return (
        torch.device(accelerator.type, torch.accelerator.current_device_index())
        if accelerator
        else torch.device("cpu")
    )


def tokenizer_traits(tokenizer: Any) -> dict[str, str]:
    """Checksums of what turns text into ids, beside the vocabulary."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    # These two change with the last call to the tokenizer.
    rules |= {"padding": None, "truncation": None}
    return {"chat template": checksum(tokenizer.chat_template), "tokenizer": checksum(rules)}


def teacher_info(
    identity: dict[str, Any], tokenizer: Any, width: int, stops: Sequence[int], k: int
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
    info = info._replace(context=options.teacher_context)
    row = write_text(example) | {TEACHER_COLUMN: info.to_json(), "is_by_teacher": is_new or is_own}
    read = replace(read_row(row, ColumnOptions()), privileged_context=example.privileged_context)
    return row | {"text_checksum": text_checksum(read)}, for_teacher(read, options)
