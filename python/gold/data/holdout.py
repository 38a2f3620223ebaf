"""Sets some of a data set's rows aside for evaluation."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gold.data.images import fingerprint
from gold.data.rows import read_row
from gold.options.data import ColumnOptions, PromptRules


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


def prompt_key(row: Any, columns: ColumnOptions) -> bytes | None:
    """A hash of the row's prompt, or None for a row that cannot be read."""
    try:
        episode = read_row(row, columns)
    except ValueError:
        return None
    text = json.dumps(episode.prompt or episode.completion, sort_keys=True, default=str)
    text += "".join(map(fingerprint, episode.images))
    return hashlib.sha256(text.encode()).digest()[:8]


class Prompts:
    """A data set's rows by their prompts, so that no prompt is both trained on and held out."""

    def __init__(self, rows: Iterable[Any], columns: ColumnOptions) -> None:
        # Without a run's own rules, the same rows are held out whichever models read them.
        self._columns = ColumnOptions.columns_of(columns, PromptRules())
        self.numbers: dict[bytes, list[int]] = defaultdict(list)
        for number, row in enumerate(rows):
            if (key := prompt_key(row, self._columns)) is not None:
                self.numbers[key].append(number)
        self.rows = sum(map(len, self.numbers.values()))

    def hold_out(self, size: float) -> "HeldOut":
        """At least `size` rows, or that share of them."""
        wanted = max(round(size if size >= 1 else size * self.rows), 1)
        held = HeldOut(set(), set(), self._columns)
        for key in sorted(self.numbers):
            if len(held.numbers) >= wanted:
                break
            held.keys.add(key)
            held.numbers.update(self.numbers[key])
        if self.rows and len(held.numbers) == self.rows:
            raise ValueError(f"dataset_test_size={size:g} leaves none of the {self.rows:,} rows to train on")
        return held


class HeldOut(NamedTuple):
    numbers: set[int]
    keys: set[bytes]
    columns: ColumnOptions

    def has_prompt_of(self, row: Any) -> bool:
        return prompt_key(row, self.columns) in self.keys

    def of(self, rows: Any) -> Subset:
        return Subset(rows, sorted(self.numbers))
