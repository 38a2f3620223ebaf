"""Which of several teachers a row learns from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gold.data.example import Example
from gold.data.messages import RefusedRowError
from gold.data.stored import TeacherInfo


@dataclass(frozen=True)
class Router:
    """Shares rows out among a run's teachers. The default is for one teacher, which has no id."""

    weights: Mapping[str | None, float] = field(default_factory=lambda: {None: 1.0})
    """By id, each teacher's weight in a row that names none."""
    stores: Mapping[str | None, TeacherInfo] = field(default_factory=dict)
    """The teachers that are stores, and can score only the rows that they hold."""

    @property
    def ids(self) -> list[str | None]:
        return list(self.weights)

    @property
    def reads_teacher_id(self) -> bool:
        return None not in self.weights

    def shares(self, example: Example) -> list[float]:
        """Returns each teacher's share of the row. They add up to 1."""
        if not self.reads_teacher_id:
            return [1.0]
        wanted = example.teacher_id
        if wanted is None:
            weights = [self.weights[id] * self._can_score(id, example) for id in self.ids]
            if not sum(weights):
                raise RefusedRowError(
                    "it has no teacher_id, and no teacher with a weight above 0 can score it"
                )
            return [weight / sum(weights) for weight in weights]
        if wanted not in self.ids and wanted.removesuffix(".0") in self.ids:
            # pandas writes whole numbers so, once a cell of their column is blank.
            wanted = wanted.removesuffix(".0")
        if wanted not in self.ids:
            raise RefusedRowError(
                f"its teacher_id is {wanted!r:.80}, but the teachers are {self.ids}. Give one, or none"
            )
        if not self._can_score(wanted, example):
            raise RefusedRowError(
                f"its teacher {wanted!r} is a store, which has no scores for it. A store teaches its own "
                "copies of rows: add this one to it with `gold generate`, and leave it out of the data"
            )
        return [float(id == wanted) for id in self.ids]

    def main_teacher(self, example: Example) -> int:
        """Returns the index of the first teacher with the largest share."""
        shares = self.shares(example)
        return shares.index(max(shares))

    def has_store(self, shares: Sequence[float]) -> bool:
        """Whether a store has a share of a row, which must then keep its text."""
        return any(share and id in self.stores for id, share in zip(self.ids, shares, strict=True))

    def _can_score(self, id: str | None, example: Example) -> bool:
        store = self.stores.get(id)
        if store is None:
            return True
        own = example.stored and example.stored.teacher
        return own is not None and (own.fingerprint, own.vocabulary) == (store.fingerprint, store.vocabulary)
