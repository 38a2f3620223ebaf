"""A teacher that was run once, and whose scores ride in the rows of a store."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from accelerate.utils import gather_object

from gold.data.example import Example
from gold.data.messages import RefusedRowError
from gold.data.stored import SCORE_COLUMNS, TeacherInfo
from gold.generation.base import Generator
from gold.loss.projections import Distributions
from gold.loss.top_k import TopK
from gold.models.origin import digest
from gold.models.profile import Profile
from gold.teachers.base import Request, Teacher
from gold.tokens.chat import shared_length
from gold.vllm.scoring import Text

_REMEDY = "Give the teacher too, or score the rows again with `gold generate`"


def check_example(store: TeacherInfo, has_teacher: bool, example: Example) -> None:
    """Raises for a row that cannot be taught beside `store`. An answer with no scores is taught as text."""
    stored = example.stored
    if stored is None or stored.teacher.top_k is None or example.completion is None:
        if not (has_teacher or example.completion is not None or example.has_earlier_answers):
            raise RefusedRowError(f"the row has no answer, and there is no teacher to write one. {_REMEDY}")
    elif stored.teacher.vocabulary != store.vocabulary:
        raise RefusedRowError(
            f"the row is from {stored.teacher.name!r}, but others are from {store.name!r}, "
            "which has another tokenizer"
        )
    elif stored.is_edited:
        raise RefusedRowError(
            "its text was edited after the teacher scored it. Remove the row, or score the rows again with "
            "`gold generate --dataset_name` on them"
        )


def wrote_store(teacher: Teacher, store: TeacherInfo) -> bool:
    """Whether `teacher` is the one whose scores `store` holds.

    Their weights decide. vLLM, servers and `gold check` show no weights, so there the names do.
    """
    live = teacher.describe()
    is_empty = teacher.model is not None and teacher.model.device.type == "meta"
    if is_empty or _is_known_by_name(live) or _is_known_by_name(store._asdict()):
        return PurePath(live["name"]).name == PurePath(store.name).name
    return bool(live["fingerprint"] == store.fingerprint)


def _is_known_by_name(described: Mapping[str, Any]) -> bool:
    names = described.get("commit") or "", described["name"], PurePath(described["name"]).name
    return described["fingerprint"] in (digest([name.encode()]) for name in names)


@dataclass
class StoredTeacher:
    info: TeacherInfo
    own_profile: Profile
    live: Teacher | None
    """Scores a batch in which any row is sampled, or has no scores."""

    @property
    def model(self) -> Any:
        return self.live and self.live.model

    @property
    def is_remote(self) -> bool:
        return self.live is not None and self.live.is_remote

    @property
    def profile(self) -> Profile:
        return self.live.profile if self.live else self.own_profile

    def submit(self, request: Request) -> AbstractContextManager[Distributions]:
        examples = request.examples
        is_stored = bool(examples) and all(each.stored and each.stored.teacher.top_k for each in examples)
        if self.live is not None and not all(gather_object([is_stored])):
            return self.live.submit(request)
        realised: list[int] = []
        columns: list[list[Any]] = [[], [], []]
        for example, text in zip(examples, request.texts(), strict=True):
            check_example(self.info, False, example)
            realised += map(text.ids.__getitem__, text.scored)
            for column, values in zip(columns, _scores(example, text), strict=True):
                column += values
        return nullcontext(
            TopK.of_lists(realised, columns[0], columns[1], self.profile.head_width, columns[2])
        )

    @property
    def generator(self) -> Generator | None:
        return None if self.live is None else self.live.generator

    def describe(self) -> dict[str, Any]:
        stored = {name: getattr(self.info, name) for name in ("name", "revision", "commit", "fingerprint")}
        return {
            **(self.live.describe() if self.live else stored),
            "store": {**stored, "top_k": self.info.top_k, "context": self.info.context},
        }


def _scores(example: Example, text: Text) -> list[list[Any]]:
    """The ids, the log-probabilities and the tail of each scored token."""
    if example.stored is None or example.stored.teacher.top_k is None:
        return [[value] * len(text.scored) for value in ((), (), 0.0)]
    ids, *columns = scores = example.stored.scores
    if None in scores or len(set(map(len, scores))) > 1:
        raise ValueError(f"a row of the store has lost some of {', '.join(SCORE_COLUMNS)}. {_REMEDY}")
    # A long row's ids are still in Arrow's memory, and a slice gives them as a list.
    ids = ids[:]
    found = [_find(text.ids, run, ids, columns[0]) for run in _runs(text.scored)]
    return [[each for places in found for each in column[places]] for column in columns]


def _runs(scored: list[int]) -> Iterator[range]:
    for run in np.split(scored, np.flatnonzero(np.diff(scored) != 1) + 1) if scored else ():
        yield range(run[0], run[-1] + 1)


def _find(ids: list[int], run: range, stored_ids: list[int], entries: Sequence[Any]) -> slice:
    """Where a turn lies in the stored row. Truncation, or a date in the template, may have moved it."""
    wanted, before = ids[run.start : run.stop], ids[: run.start][::-1]
    starts = [
        start
        for start, id in enumerate(stored_ids)
        if id == wanted[0]
        and stored_ids[start : start + len(run)] == wanted
        and None not in entries[start : start + len(run)]
    ]
    if not starts:
        raise ValueError(
            "the store has no scores for a turn as the teacher now reads it. Was it written with another "
            "`reasoning` or chat template? Score the rows again with `gold generate`"
        )

    def likeness(start: int) -> tuple[int, int]:
        after = [*ids[run.stop :], -1], [*stored_ids[start + len(run) :], -1]
        return shared_length(before, stored_ids[:start][::-1]), shared_length(*after)

    start = max(starts, key=likeness)
    return slice(start, start + len(run))
