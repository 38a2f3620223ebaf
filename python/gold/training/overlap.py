"""Finds the rows of a user's evaluation set that the run also trains on."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from gold.data.holdout import Seen, last_keys, trained_on
from gold.data.scan import STREAM_PREVIEW, preview, stable_text
from gold.options.data import ColumnOptions
from gold.types import RowSource

# An evaluation stream may be vast, and never be used.
_COMPARED_IN_A_STREAM = 4096


class Overlap(NamedTuple):
    numbers: set[int]
    """Of the evaluation rows that are trained on."""
    compared: int
    """How many rows were looked at."""
    contents: set[str]
    """Those rows as text, if they are a stream's, whose next pass may have another order."""
    other_prompts: list[str]
    """The keys of the other rows, if the training rows are a stream, of which only the first are known."""
    has_start_of_stream: bool
    """Whether most first rows of such a stream are here. The others are then likely to be its later ones."""

    def numbers_in(self, rows: RowSource) -> set[int]:
        """Returns the numbers of the trained rows in this reading of the evaluation set."""
        if not self.contents:
            return self.numbers
        return {number for number, row in enumerate(preview(rows, "")) if _text(row) in self.contents}


def find_overlap(
    dataset: RowSource,
    name: str,
    training_rows: Iterable[Any],
    columns: ColumnOptions,
    lineage: Sequence[Seen],
    *,
    trains_on_stream: bool,
    has_episodes: bool,
) -> Overlap:
    """With `has_episodes`, an environment makes the task from a row's other columns, whatever its prompt."""
    is_stream = isinstance(dataset, IterableDataset)
    rows = list(preview(dataset, name, _COMPARED_IN_A_STREAM)) if is_stream else dataset
    if has_episodes:
        trained = {hash(_text(row)) for row in training_rows}
        numbers = {number for number, row in enumerate(preview(rows, name)) if hash(_text(row)) in trained}
    else:
        numbers = trained_on(preview(rows, name), training_rows, columns, lineage)
    contents = {_text(rows[number]) for number in numbers} if is_stream else set()
    if has_episodes or not trains_on_stream:
        return Overlap(numbers, len(rows), contents, [], False)

    def keys(are_trained: bool) -> list[str]:
        numbered = enumerate(preview(rows, name))
        return last_keys((row for number, row in numbered if (number in numbers) == are_trained), columns)

    return Overlap(numbers, len(rows), contents, keys(False), len(keys(True)) > STREAM_PREVIEW / 2)


def _text(row: Any) -> str:
    return stable_text(dict(row))
