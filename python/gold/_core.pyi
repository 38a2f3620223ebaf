from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

__all__ = [
    "Atoms",
    "Kernel",
    "Planner",
    "Tail",
    "Vocabulary",
    "align",
    "match_ids",
    "parse_scores",
    "row_statistics",
]

_Markers: TypeAlias = tuple[list[tuple[int, bytes]], bytes]

@final
class Vocabulary:
    def __new__(
        cls, json: str, stop_ids: Sequence[int], head_width: int | None, markers: _Markers | None = None
    ) -> Vocabulary: ...
    def __getnewargs__(self) -> tuple[str, list[int], int | None, _Markers | None]: ...
    def __len__(self) -> int: ...
    def token_bytes(self, id: int) -> bytes: ...
    def special_ids(self) -> list[int]: ...
    def byte_lengths(self, ids: Sequence[int]) -> NDArray[np.int64]: ...
    def decode(self, ids: Sequence[int]) -> str: ...
    def spells_like(self, other: Vocabulary) -> bool: ...

def match_ids(student: Vocabulary, teacher: Vocabulary) -> NDArray[np.int64]: ...
def align(
    student: Vocabulary,
    teacher: Vocabulary,
    student_ids: Sequence[Sequence[int]],
    teacher_ids: Sequence[Sequence[int]],
    threads: int,
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_], NDArray[np.int64]]: ...
def parse_scores(
    json: bytes,
) -> list[tuple[str | None, tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]] | None]]: ...
def row_statistics(
    logits: NDArray[Any], ids: NDArray[np.int64], matched: NDArray[np.bool_], threads: int
) -> NDArray[np.float64]: ...

@final
class Atoms:
    LOOK_BACK: ClassVar[int]
    LOG_FLOOR: ClassVar[float]
    def __new__(
        cls,
        student: Vocabulary,
        teacher: Vocabulary,
        widths: tuple[int, int],
        whole_indents: tuple[bool, bool],
    ) -> Atoms: ...
    @property
    def classes(self) -> int: ...
    def first_atoms(self) -> list[NDArray[np.int64]]: ...
    def walk(
        self, chunk: Any
    ) -> tuple[NDArray[np.int64], list[tuple[NDArray[np.int64], NDArray[np.int64]]]]: ...

_Table: TypeAlias = NDArray[np.int32]

@final
class Planner:
    def __new__(cls, atoms: Atoms) -> Planner: ...
    def places(self) -> NDArray[np.int64]: ...
    def plan(
        self, chunks: Sequence[Any]
    ) -> tuple[tuple[_Table, _Table, _Table], list[tuple[_Table, _Table, _Table, int]]]: ...

@final
class Tail:
    FLOOR: ClassVar[float]
    def __new__(
        cls, carriers: Sequence[int], owners: Sequence[int], temperatures: tuple[float, float]
    ) -> Tail: ...
    def fill(
        self,
        floats: tuple[NDArray[Any], ...],
        ids: NDArray[np.int64],
        student_rows: Sequence[int],
        threads: int,
    ) -> None: ...

@final
class Kernel:
    @staticmethod
    def jsd(
        widths: tuple[int, int], temperatures: tuple[float, float], beta: float, stops: tuple[int, int] | None
    ) -> Kernel: ...
    @staticmethod
    def prefix(atoms: Atoms, temperatures: tuple[float, float], beta: float) -> Kernel: ...
    @staticmethod
    def hybrid(
        widths: tuple[int, int],
        temperatures: tuple[float, float],
        beta: float,
        matches: NDArray[np.int64],
        weights: tuple[float, float],
        bayesian: bool,
    ) -> Kernel: ...
    def run(
        self, logits: tuple[NDArray[Any], NDArray[Any]], chunk: Any, needs_gradient: bool, threads: int
    ) -> NDArray[np.float64]: ...
