"""The rows of text files as a stream. Apart from `sources`, which needs no torch otherwise."""

import json
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset


class FileStream(IterableDataset[Any]):
    def __init__(self, encoded: Any) -> None:
        self._encoded = encoded

    def __iter__(self) -> Iterator[Any]:
        return (json.loads(entry["row"]) for entry in self._encoded)

    def shuffle(self, seed: int) -> "FileStream":
        return FileStream(self._encoded.shuffle(seed=seed))

    @property
    def num_shards(self) -> int:
        return self._encoded.num_shards

    def shard(self, num_shards: int, index: int) -> "FileStream":
        return FileStream(self._encoded.shard(num_shards, index))
