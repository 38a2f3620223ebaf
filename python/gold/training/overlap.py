"""Finds the rows of a user's evaluation set that the run also trains on."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from gold.data.holdout import trained_on
from gold.data.lineage import Seen
from gold.data.prompt_keys import PromptKeys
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
    trained_prompts: set[str] | None = None
    other_prompts: set[str] | None = None
    """The keys of those rows and of the others, where a stream's rows cannot be known by their numbers."""
    has_start_of_stream: bool = False
    """Whether most first rows of a training stream are here, and so most likely its later ones too."""

    def numbers_in(self, rows: RowSource, columns: ColumnOptions) -> set[int]:
        """Returns the numbers of the trained rows in this reading, which may have another order."""
        if not self.trained_prompts:
            return self.numbers
        keys = enumerate(map(PromptKeys(columns), preview(rows, "eval_dataset")))
        return {number for number, own in keys if own and own[-1] in self.trained_prompts}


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
        tasks = {hash(stable_text(dict(row))) for row in training_rows}
        own = enumerate(preview(rows, name))
        return Overlap({number for number, row in own if hash(stable_text(dict(row))) in tasks}, len(rows))
    start = list(training_rows) if trains_on_stream else []
    numbers = trained_on(preview(rows, name), start or training_rows, columns, lineage)
    if not (is_stream or trains_on_stream):
        return Overlap(numbers, len(rows))

    keys_of, trained, others = PromptKeys(columns), set[str](), set[str]()
    for number, keys in enumerate(map(keys_of, preview(rows, name))):
        (trained if number in numbers else others).update(keys[-1:])
    shared = sum(not trained.isdisjoint(keys_of(row)) for row in start)
    return Overlap(numbers, len(rows), trained if is_stream else None, others, shared > STREAM_PREVIEW / 2)
