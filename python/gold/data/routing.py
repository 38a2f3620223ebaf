"""Which of several teachers a row learns from."""

from collections.abc import Mapping

from gold.data.episode import Episode
from gold.data.messages import RefusedRowError
from gold.data.stored import TeacherInfo


class Router:
    def __init__(self, weights: Mapping[str, float], stores: Mapping[str, TeacherInfo]) -> None:
        """`weights` has every id. The teachers in `stores` can score only the rows that they stored."""
        self.ids, self.weights, self.stores = list(weights), weights, stores

    def shares(self, episode: Episode) -> list[float]:
        """Each teacher's share of the row. They add up to 1."""
        if (wanted := episode.teacher_id) is None:
            weights = [self.weights[id] * self._can_score(id, episode) for id in self.ids]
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
        if not self._can_score(wanted, episode):
            raise RefusedRowError(
                f"its teacher {wanted!r} is a store, which has no scores for it. Add it with `gold generate`"
            )
        return [float(id == wanted) for id in self.ids]

    def main_teacher(self, episode: Episode) -> str:
        """The first with the largest share."""
        shares = self.shares(episode)
        return self.ids[shares.index(max(shares))]

    def _can_score(self, id: str, episode: Episode) -> bool:
        if (store := self.stores.get(id)) is None:
            return True
        own = episode.stored and episode.stored.teacher
        return own is not None and (own.fingerprint, own.vocabulary) == (store.fingerprint, store.vocabulary)
