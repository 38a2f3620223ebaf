"""Greedy answers to held-out rows, for scoring."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import GenerationConfig

from gold.data.encoder import Encoder
from gold.data.episode import Episode
from gold.data.parts import read_parts
from gold.data.samples import gives_reasoning_apart
from gold.data.stored import SCORE_COLUMNS, is_stored
from gold.rollout.functions import USER_ERRORS, FunctionError, fail_together, own_copy
from gold.rollout.writer import Writer

T = TypeVar("T")
Row = Mapping[str, Any]
Scorer = Callable[[list[str], list[Row]], Mapping[str, float]]
"""From the student's completions and their rows to metrics."""


def as_greedy(sampling: GenerationConfig) -> GenerationConfig:
    greedy = copy.deepcopy(sampling)
    greedy.do_sample, greedy.temperature, greedy.top_p, greedy.top_k = False, None, None, None
    return greedy


def without_scores(row: Row) -> Row:
    """`row`, but for a store's scores, which are most of its size and play no part in an answer."""
    return (
        {name: value for name, value in row.items() if name not in SCORE_COLUMNS} if is_stored(row) else row
    )


def as_written(encoder: Encoder, episode: Episode) -> str:
    """The last turn of a sample, as `score_completions` reads it."""
    assert episode.sample is not None
    if episode.last_turn is not None and gives_reasoning_apart(encoder):
        return read_parts(episode.last_turn).answer
    body, _ = encoder.vocabulary.split_at_stop(episode.sample.last_turn)
    return encoder.vocabulary.text(body, episode.conversational)


def answer(
    writer: Writer, read: Callable[[Encoder, Episode], str], batch_size: int, rows: Sequence[Row]
) -> list[str]:
    """The writer's answer to each row, as `read` makes text of it."""
    batches = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
    return [read(writer.encoder, episode) for batch in batches for episode in writer.answer(batch)]


def in_shares(work: Callable[[list[Any]], list[T]], items: Sequence[Any]) -> list[T]:
    """Equal shares, since every process must join each call to a sharded model. All get the whole result."""
    state = PartialState()
    size = -(-len(items) // state.num_processes)
    share = [items[(size * state.process_index + index) % len(items)] for index in range(size)]
    return gather_object(work(share))[: len(items)]


def score_answers(scorer: Scorer, answers: list[str], rows: list[Row]) -> dict[str, float]:
    """What `score_completions` makes of the `answers` to `rows`. All processes call this together."""

    def run() -> Any:
        try:
            return scorer(answers, [own_copy(dict(row)) for row in rows])
        except FunctionError:
            raise
        except USER_ERRORS as error:
            raise FunctionError(f"score_completions raised {error!r}") from error

    scores = fail_together(run)
    if not isinstance(scores, Mapping):
        raise TypeError(f"score_completions must return a dict of numbers, got {scores!r:.80}")
    return {name: float(value) for name, value in scores.items()}
