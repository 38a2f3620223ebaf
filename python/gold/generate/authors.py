"""Who writes and scores a store's rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from gold.data.context import Reading, for_teacher
from gold.data.encoder import Encoder
from gold.data.episode import Episode
from gold.data.parts import read_parts
from gold.data.rows import read_row
from gold.data.samples import with_sample, with_turn
from gold.data.stored import TEACHER_COLUMN, TeacherInfo, text_checksum, vocabulary_fingerprint, write_text
from gold.generate.engines import Engine
from gold.generate.options import GenerateOptions
from gold.generate.scores import compact, score_columns, whole_text, windows
from gold.models.generation import sampling_config
from gold.models.profile import check_fit, usable_length
from gold.options.data import ColumnOptions
from gold.tokens.reasoning import FIELDS
from gold.tokens.vocabulary import Vocabulary

Row = dict[str, Any]


class Author(Protocol):
    info: TeacherInfo
    tokenizer: Any
    sampling: dict[str, Any]

    def write(self, episodes: Sequence[Episode]) -> list[Row]:
        """Answers those with no completion, and gives each one's text, teacher and scores."""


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

    def write(self, episodes: Sequence[Episode]) -> list[Row]:
        encoder, asked = self._encoder, [episode for episode in episodes if episode.completion is None]
        prompts = [
            Reading(encoder, episode, self._options, self._length).prompt(
                self._length, self._config.max_new_tokens
            )
            for episode in asked
        ]
        answers = map(
            partial(with_sample, encoder),
            asked,
            prompts,
            self._engine.sample(prompts, self._config) if asked else (),
        )
        finished = [next(answers) if episode.completion is None else episode for episode in episodes]
        made = (
            as_row(new, new is not old, self.info, self._options)
            for new, old in zip(finished, episodes, strict=True)
        )
        rows, episodes = zip(*made, strict=True)
        texts = [whole_text(encoder, episode) for episode in episodes]
        pieces = [piece for text in texts for piece in windows(text, encoder, self._length)]
        scores = (
            token
            for first in range(0, len(pieces), len(texts))
            for top in self._engine.score(pieces[first : first + len(texts)])
            for token in compact(top, self._options.teacher_top_mass)
        )
        return [row | score_columns(text, scores) for row, text in zip(rows, texts, strict=True)]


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
    episode: Episode, is_new: bool, info: TeacherInfo, options: GenerateOptions
) -> tuple[Row, Episode]:
    """The row without its scores, and the episode that training's teacher would read from it."""
    if options.reasoning == "drop" and not isinstance(episode.prompt, str):
        last = read_parts(episode.last_turn or {"content": episode.completion})
        earlier = [
            {key: value for key, value in turn.items() if key not in FIELDS}
            | {"content": read_parts(turn).answer}
            if turn["role"] == "assistant"
            else turn
            for turn in episode.prompt
        ]
        episode = with_turn(replace(episode, prompt=earlier), last.without_reasoning(), episode.is_cut_off)
    old = episode.stored
    is_own = old is not None and old.is_by_teacher and not old.is_edited and old.teacher.name == info.name
    row = write_text(episode) | {TEACHER_COLUMN: info.to_json(), "is_by_teacher": is_new or is_own}
    read = replace(read_row(row, ColumnOptions()), privileged_context=episode.privileged_context)
    return row | {"text_checksum": text_checksum(read)}, for_teacher(read, options)
