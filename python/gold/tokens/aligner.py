"""Which student and teacher tokens spell the same text. Needs no torch."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gold import _core
from gold.tokens.adapters import find_file
from gold.tokens.chat import TAG
from gold.tokens.vocabulary import Vocabulary, load_tokenizer

# Makes the tokens that open and close reasoning spell the same bytes on both sides, so that they pair.


def paired_cores(student: Vocabulary, teacher: Vocabulary) -> tuple[_core.Vocabulary, _core.Vocabulary]:
    sides = student, teacher
    if not any(side.turn.reasoning.is_own for side in sides):
        return student.core, teacher.core
    spellings: list[list[tuple[int, bytes]]] = [[], []]
    openings, closings = (
        [_opening_tag(side) for side in sides],
        [side.turn.reasoning.end_tag for side in sides],
    )
    for tags in (openings, closings):
        ids = [side.added_ids.get(tag) for side, tag in zip(sides, tags, strict=True)]
        # A tag of several tokens can only spell itself.
        fixed = {tag for tag, id in zip(tags, ids, strict=True) if id is None}
        if all(tags) and len(fixed) < 2:
            tags[:] = [fixed.pop() if fixed else tags[0]] * 2
            for listed, id in zip(spellings, ids, strict=True):
                listed += [] if id is None else [(id, tags[0].encode())]
    student_core, teacher_core = (
        _core.Vocabulary(*side.core.__getnewargs__()[:3], (listed, closing.encode()))
        for side, listed, closing in zip(sides, spellings, closings, strict=True)
    )
    return student_core, teacher_core


def _opening_tag(vocabulary: Vocabulary) -> str:
    """Nothing if the opening begins as other things do, like a channel of gpt-oss."""
    form = vocabulary.turn.reasoning
    tag = TAG.match(form.opening.strip())
    return tag[0] if tag and tag[0] not in form.closing else ""


@dataclass(frozen=True, eq=False)
class Alignment:
    """The groups of a batch, as flat arrays that `torch.from_numpy` wraps without a copy.

    >>> Aligner("openai-community/gpt2", "openai-community/gpt2").align([[7], [8]], [[7], [8]]).spans.tolist()
    [[0, 1, 0, 1], [1, 2, 1, 2]]
    """

    spans: NDArray[np.int64]
    """[groups, 4]: student start and end, teacher start and end, in each side's rows laid end to end."""
    offsets: NDArray[np.int64]
    """[rows + 1, 3]: where each row starts in `spans`, in the student's ids and in the teacher's ids."""
    stopped: NDArray[np.bool_]
    """[rows]: whether the row's last group pairs the two stop tokens."""
    left_out: NDArray[np.int64]
    """[rows, 2]: how many student and teacher tokens stand for text and are in no group."""

    def __len__(self) -> int:
        return len(self.stopped)

    def groups(self, row: int) -> list[tuple[int, int, int, int]]:
        """One row's groups, as half-open `(s_start, s_end, t_start, t_end)` positions in that row."""
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is out of range for an alignment of {len(self)} rows")
        row %= len(self)
        first, last = self.offsets[row : row + 2, 0]
        return [tuple(span) for span in (self.spans[first:last] - self.offsets[row, [1, 1, 2, 2]]).tolist()]


class Aligner:
    """Aligns the tokens of two tokenizers, each given as an object, a hub name or a folder.

    Args:
        student_stop_ids, teacher_stop_ids: Ids that end a completion besides the template's end of
            turn and the tokenizer's EOS, usually `model.generation_config.eos_token_id`. For a name or a
            folder, they are by default those of its generation config.
        student_head_width, teacher_head_width: The number of logits of each model. Without it, ids up
            to 1,024 past the tokenizer's last one are taken to come from a padded head.
        conversational: Whether the main stop tokens, which match each other, are the ends of turn or
            the EOS tokens.

    >>> aligner = Aligner("EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> aligner.align([[23133]], [[216, 34, 32, 36]]).groups(0)  # " 204" in one token, and in four
    [(0, 1, 0, 4)]
    """

    def __init__(
        self,
        student_tokenizer: Any,
        teacher_tokenizer: Any,
        *,
        student_stop_ids: int | Iterable[int] | None = None,
        teacher_stop_ids: int | Iterable[int] | None = None,
        student_head_width: int | None = None,
        teacher_head_width: int | None = None,
        conversational: bool = True,
    ) -> None:
        self.student = _vocabulary(
            "student", student_tokenizer, student_stop_ids, student_head_width, conversational
        )
        self.teacher = _vocabulary(
            "teacher", teacher_tokenizer, teacher_stop_ids, teacher_head_width, conversational
        )

    @cached_property
    def cores(self) -> tuple[_core.Vocabulary, _core.Vocabulary]:
        """The bytes of each side's ids, as they are compared."""
        return paired_cores(self.student, self.teacher)

    @cached_property
    def matches(self) -> NDArray[np.int64]:
        """[matches, 2]: the ids with equal bytes, the main stop tokens, and those around reasoning."""
        return _core.match_ids(*self.cores)

    @cached_property
    def shares_vocabulary(self) -> bool:
        """Whether the two tokenizers give every id the same bytes."""
        return self.student.core.spells_like(self.teacher.core)

    def align(self, student_ids: Any, teacher_ids: Any) -> Alignment:
        """Groups two batches of completion ids, given as lists, arrays or tensors."""
        students = _with_stops(_id_rows(student_ids, "student_ids"), self.student)
        teachers = _with_stops(_id_rows(teacher_ids, "teacher_ids"), self.teacher)
        return Alignment(*_core.align(*self.cores, students, teachers, _usable_cores()))


def _with_stops(rows: list[Sequence[int]], vocabulary: Vocabulary) -> list[Sequence[int]]:
    renamed = vocabulary.renamed_stop
    if renamed is None:
        return rows
    return [[*row[:-1], vocabulary.stop_ids[0]] if len(row) and row[-1] == renamed else row for row in rows]


def _vocabulary(
    role: str, source: Any, stop_ids: Any, head_width: int | None, conversational: bool
) -> Vocabulary:
    if stop_ids is None and isinstance(source, str | os.PathLike):
        path = find_file(os.fspath(source), "generation_config.json", {})
        saved = json.loads(path.read_bytes()) if path else {}
        source = load_tokenizer(source)
        # Small models are often built from a config whose default EOS they do not have.
        stop_ids = [id for id in _id_list(saved.get("eos_token_id")) if 0 <= id < len(source)]
    return Vocabulary(role, source, _id_list(stop_ids), head_width, conversational)


def _id_list(ids: Any) -> list[int]:
    return [] if ids is None else np.atleast_1d(ids).tolist() if np.isscalar(ids) else list(ids)


def _id_rows(batch: Any, name: str) -> list[Sequence[int]]:
    rows = _sequence(batch, most_dimensions=2)
    if rows is None:
        raise TypeError(f"{name} must be a batch of rows of token ids, got {batch!r:.80}")
    read = [_sequence(row, most_dimensions=1) for row in rows]
    for index, row in enumerate(read):
        if row is None:
            raise TypeError(
                f"{name}[{index}] must be a row of token ids (pass a single row as [ids]), "
                f"got {rows[index]!r:.80}"
            )
    return read


def _sequence(values: Any, most_dimensions: int) -> Any:
    """Integer arrays stay arrays, which the core's threads read in place. None for what has no items."""
    if hasattr(values, "numpy") and str(values.dtype).startswith("torch.int"):
        values = values.numpy(force=True)
    if isinstance(values, np.ndarray) and values.dtype.kind == "i" and 0 < values.ndim <= most_dimensions:
        return np.ascontiguousarray(values, np.int64)
    values = values.tolist() if hasattr(values, "tolist") else values
    return values if isinstance(values, Sequence) and not isinstance(values, str | bytes) else None


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
