"""The rows of text files as a stream. Apart from `sources`, which needs no torch otherwise."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset


class FileStream(IterableDataset[Any]):
    def __init__(self, encoded: Any, decode: Callable[[Any], Any]) -> None:
        self._encoded, self._decode = encoded, decode

    def __iter__(self) -> Iterator[Any]:
        return map(self._decode, self._encoded)

    def shuffle(self, seed: int) -> "FileStream":
        return FileStream(self._encoded.shuffle(seed=seed), self._decode)

    @property
    def num_shards(self) -> int:
        return self._encoded.num_shards

    def shard(self, num_shards: int, index: int) -> "FileStream":
        return FileStream(self._encoded.shard(num_shards, index), self._decode)
