"""Looks over the data before any model loads, so that a bad row is found at once."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from gold.config import GOLDConfig
from gold.data.rows import Example, read_row

NOTHING_TO_SAMPLE = (
    "has no completion, and with lmbda=0 and seq_kd=False no model may write one. "
    "Add completions, raise lmbda or set seq_kd=True"
)


def check_datasets(train: Any, evaluation: Any, args: GOLDConfig, check_rows: bool) -> bool:
    """Raises on the first unusable row, and returns whether most rows are conversations.

    `check_rows` is off for a user's collator, which may read columns that gold does not know.
    """
    named = {"train_dataset": train}
    if isinstance(evaluation, Mapping):
        named |= {f"eval_dataset[{name!r}]": rows for name, rows in evaluation.items()}
    else:
        named["eval_dataset"] = evaluation
    conversations = texts = 0
    for name, dataset in named.items():
        if dataset is None:
            continue
        index = -1
        for index, row in enumerate(_rows(dataset, name)):
            try:
                conversational = _read(row, args).conversational
            except ValueError as error:
                if check_rows:
                    raise ValueError(f"{name}[{index}]: {error}") from None
            else:
                conversations, texts = conversations + conversational, texts + (not conversational)
        if index < 0:
            raise ValueError(f"{name} has no rows")
    return conversations >= texts


def _rows(dataset: Any, name: str) -> Iterable[Any]:
    """Only the first row of a stream. The collator checks the rest as they come."""
    if isinstance(dataset, IterableDataset):
        return islice(dataset, 1)
    if isinstance(dataset, Mapping | str) or not hasattr(dataset, "__len__"):
        hint = f"; pick one of its splits {list(dataset)}" if isinstance(dataset, Mapping) else ""
        raise TypeError(f"{name} must be a data set or a list of rows, got {type(dataset).__name__}{hint}")
    return dataset if isinstance(dataset, Iterable) else map(dataset.__getitem__, range(len(dataset)))


def _read(row: Any, args: GOLDConfig) -> Example:
    example = read_row(row, args.dataset_text_field)
    if example.completion is None and not args.can_sample:
        raise ValueError(f"the row {NOTHING_TO_SAMPLE}")
    if args.assistant_only_loss and not example.conversational:
        raise ValueError("assistant_only_loss=True needs conversations, and this row is plain text")
    return example
