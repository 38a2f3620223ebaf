"""Sets some of a data set's rows aside for evaluation."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from gold.data.images import fingerprint
from gold.data.rows import read_row
from gold.options.data import ColumnOptions


class Subset:
    def __init__(self, rows: Any, numbers: Sequence[int]) -> None:
        self._rows, self._numbers = rows, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Any:
        return self._rows[self._numbers[index]]

    def __iter__(self) -> Iterator[Any]:
        return map(self._rows.__getitem__, self._numbers)

    def place(self, index: int) -> str:
        number = self._numbers[index]
        return self._rows.place(number) if hasattr(self._rows, "place") else f"row {number} of the data"


def hold_out(rows: Any, size: float, columns: ColumnOptions) -> tuple[Subset, Subset]:
    """The rest, and `size` rows or that share, chosen by their prompts. No prompt is on both sides."""
    if not hasattr(rows, "__len__"):
        raise ValueError("dataset_test_size cannot split a stream")
    by_prompt: dict[bytes, list[int]] = defaultdict(list)
    for number, row in enumerate(rows):
        try:
            episode = read_row(row, columns)
        except ValueError:
            continue
        text = json.dumps(episode.prompt or episode.completion, sort_keys=True, default=str)
        text += "".join(map(fingerprint, episode.images))
        by_prompt[hashlib.sha256(text.encode()).digest()[:8]].append(number)
    usable, held = sum(map(len, by_prompt.values())), set[int]()
    for key in sorted(by_prompt):
        if len(held) < max(round(size if size >= 1 else size * usable), 1):
            held.update(by_prompt[key])
    if usable and len(held) == usable:
        raise ValueError(f"dataset_test_size={size:g} leaves none of the {usable:,} rows to train on")
    return Subset(rows, [number for number in range(len(rows)) if number not in held]), Subset(
        rows, sorted(held)
    )
