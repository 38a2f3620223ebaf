"""Greedy answers to held-out rows, for scoring."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

from gold.data.encoder import Encoder
from gold.data.example import Example, read_parts
from gold.data.samples import gives_reasoning_apart
from gold.data.stored import SCORE_COLUMNS, is_stored, with_source_answer
from gold.data.tokenize import TokenizedExample
from gold.rollout.functions import USER_ERRORS, FunctionError, call, fail_together, own_copy
from gold.rollout.rollout import Writer

T = TypeVar("T")
Row = Mapping[str, Any]
Scorer = Callable[[list[str], list[Row]], Mapping[str, float]]
"""From the student's completions and their rows to metrics."""


def without_scores(row: Row) -> Row:
    """`row`, but for a store's scores, which are most of its size and play no part in an answer."""
    return (
        {name: value for name, value in row.items() if name not in SCORE_COLUMNS} if is_stored(row) else row
    )


def as_written(encoder: Encoder, example: Example) -> str:
    """The last turn of a sample, as `score_completions` reads it."""
    assert example.sample is not None
    if example.last_turn is not None and gives_reasoning_apart(encoder):
        return read_parts(example.last_turn).answer
    body, _ = encoder.vocabulary.split_at_stop(example.sample.last_turn)
    return encoder.without_empty_block(encoder.vocabulary.text(body, example.conversational))


def reading_source_answers(function: Scorer) -> Scorer:
    """Has a user's `score_completions` read a store's rows as a reward does."""
    return lambda completions, rows: function(completions, list(map(with_source_answer, rows)))


def in_shares(work: Callable[[list[Any]], list[T]], items: Sequence[Any]) -> list[T]:
    """Equal shares, since every process must join each call to a sharded model. All get the whole result."""
    state = PartialState()
    size = -(-len(items) // state.num_processes)
    share = [items[(size * state.process_index + index) % len(items)] for index in range(size)]
    return gather_object(work(share))[: len(items)]


@dataclass(frozen=True)
class AnswerScorer:
    """Runs a `score_completions` function on a model's answers."""

    function: Scorer
    read: Callable[[Encoder, Example], str] = as_written
    """Makes the text that the function gets of a finished example."""

    def score(
        self,
        writer: Writer,
        tokenize: Callable[[Sequence[Row]], Sequence[TokenizedExample]],
        dataset: Iterable[Row],
        batch_size: int,
    ) -> dict[str, float]:
        """Returns the function's metrics for the answers to `dataset`. All processes call this together."""
        rows = list(map(without_scores, dataset))

        def answer(share: list[Row]) -> list[str]:
            batches = (
                tokenize(share[first : first + batch_size]) for first in range(0, len(share), batch_size)
            )
            return [
                self.read(writer.encoder, example) for batch in batches for example in writer.submit(batch)()
            ]

        scores = fail_together(partial(self._call, in_shares(answer, rows), rows))
        if not isinstance(scores, Mapping):
            raise TypeError(f"score_completions must return a dict of numbers, got {scores!r:.80}")
        return {name: float(value) for name, value in scores.items()}

    def _call(self, answers: list[str], rows: list[Row]) -> Any:
        try:
            return call(partial(self.function, answers, [own_copy(dict(row)) for row in rows]))
        except FunctionError:
            raise
        except USER_ERRORS as error:
            raise FunctionError(f"score_completions raised {error!r}") from error
