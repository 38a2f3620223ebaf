"""95% intervals for a score, and for the difference between two models' scores on the same rows.

Scores between 0 and 1 get Gaffke's bound: a Bayesian bootstrap of the rows, with one more row that is as bad
or as good as can be. For scores of 0 and 1 that is the interval of Clopper and Pearson. Unlike a plain
bootstrap, it holds on eight rows, and on rows that are all right. Other scores get Student's t.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Floats = NDArray[np.float64]

_TAIL, _DRAWS, _MOST_LOG = 0.025, 10_000, 20
# With more distinct rows than this, Student's t is as good, and takes no memory.
_MOST_DISTINCT_ROWS = 500
_MULTIPLES_OF_ROWS = (1.25, 1.5, 2, 3, 4, 6, 8, 12, 20, 30, 50, 100)


class Tally(NamedTuple):
    """A score by row. It is the sum of `gained` over that of `possible`, averaged over its parts.

    Most scores have one part, and a row that is not scored has nothing possible. Macro F1 has one a class.
    """

    gained: Floats
    possible: Floats
    """Both are [rows, parts]."""
    is_share: bool
    """Whether a row gains between nothing and what is possible."""

    @staticmethod
    def of_rows(values: Sequence[float]) -> "Tally":
        """`values` are NaN for the rows that are not scored."""
        column = np.array(values, float)[:, None]
        gained = np.nan_to_num(column)
        return Tally(gained, 1.0 * ~np.isnan(column), bool(((gained >= 0) & (gained <= 1)).all()))

    @staticmethod
    def of_ratio(pairs: Sequence[Sequence[float]]) -> "Tally":
        """From each row's numerator and denominator, such as its bits and its bytes."""
        gained, possible = np.hsplit(np.array(pairs, float).reshape(-1, 2), 2)
        return Tally(gained, possible, is_share=False)

    @property
    def value(self) -> float | None:
        """None if no row is scored."""
        possible = self.possible.sum(axis=0)
        is_met = possible > 0
        return float((self.gained.sum(axis=0)[is_met] / possible[is_met]).mean()) if is_met.any() else None

    def only(self, rows: Sequence[int]) -> "Tally":
        return self._replace(gained=self.gained[list(rows)], possible=self.possible[list(rows)])

    def merged(self, groups: Sequence[int]) -> "Tally":
        """Returns it with one row for each of the `groups`, which are numbered from 0."""
        gained, possible = np.zeros((2, max(groups) + 1, self.gained.shape[1]))
        np.add.at(gained, list(groups), self.gained)
        np.add.at(possible, list(groups), self.possible)
        return Tally(gained, possible, self.is_share)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        """Of a difference: whether it is more than chance."""
        return self.low > 0 or self.high < 0


def estimate(tally: Tally, minus: Tally | None = None, times_the_rows: float = 1) -> Estimate | None:
    """Returns a score, or its lead over `minus`, which is of the same rows. None if too few are scored.

    `times_the_rows` gives the interval that so many times the rows would, if they were like these.
    """
    tallies = [tally] if minus is None else [tally, minus]
    values = [each.value for each in tallies]
    if None in values or len({len(each.gained) for each in tallies}) > 1:
        return None
    value = sum(sign * (each or 0) for sign, each in zip((1, -1), values, strict=False))
    is_scored = np.any([each.possible.any(axis=1) for each in tallies], axis=0)
    parts = [_met_parts(each.only(np.flatnonzero(is_scored).tolist())) for each in tallies]
    are_shares = all(each.is_share for each in parts)

    table = np.hstack([columns for each in parts for columns in (each.gained, each.possible)])
    _, distinct, counts = np.unique(table, axis=0, return_index=True, return_counts=True)
    if are_shares and len(distinct) <= _MOST_DISTINCT_ROWS:
        return Estimate(value, *_gaffke(parts, distinct, times_the_rows * counts.astype(float)))
    if min(each.possible.any(axis=1).sum() for each in parts) < 2 or not np.isfinite(table).all():
        return None
    margin = _t_margin(parts, times_the_rows * len(table))
    if minus is None and not are_shares and value > 0 and (table >= 0).all():
        # Such scores have a long tail upwards, which the scale of logarithms allows for.
        return Estimate(value, max(value - margin, 0), value * float(np.exp(min(margin / value, _MOST_LOG))))
    least, most = (1 - len(parts), 1) if are_shares else (-np.inf, np.inf)
    return Estimate(value, max(value - margin, least), min(value + margin, most))


def rows_to_tell(tally: Tally, minus: Tally) -> int | None:
    """Returns about how many rows would make a difference of this size clear. None if it is far more."""
    rows = int((tally.possible.any(axis=1) | minus.possible.any(axis=1)).sum())
    for multiple in _MULTIPLES_OF_ROWS:
        found = estimate(tally, minus, multiple)
        if found is not None and found.is_clear:
            return int(float(f"{multiple * rows:.2g}"))
    return None


def _met_parts(tally: Tally) -> Tally:
    is_met = tally.possible.any(axis=0)
    return tally._replace(gained=tally.gained[:, is_met], possible=tally.possible[:, is_met])


def _gaffke(tallies: list[Tally], distinct: NDArray[np.intp], counts: Floats) -> tuple[float, float]:
    """The rows with the `distinct` indices stand for all, each so often as `counts` says."""
    weights = stats.dirichlet.rvs([*counts, 1], _DRAWS, random_state=0)

    def draws(tally: Tally, added_share: float) -> Floats:
        # The added row is of the usual size, and spread over all parts.
        added = weights[:, -1:] * tally.possible[tally.possible.any(axis=1)].mean()
        gained = weights[:, :-1] @ tally.gained[distinct] + added_share * added
        return (gained / (weights[:, :-1] @ tally.possible[distinct] + added)).mean(axis=1)

    lows, highs = draws(tallies[0], 0), draws(tallies[0], 1)
    for other in tallies[1:]:
        lows, highs = lows - draws(other, 1), highs - draws(other, 0)
    return float(np.quantile(lows, _TAIL)), float(np.quantile(highs, 1 - _TAIL))


def _t_margin(tallies: list[Tally], rows: float) -> float:
    """By the jackknife, which sees how far a ratio of sums moves without each row."""

    def without_each_row(tally: Tally) -> Floats:
        gained, possible = (each.sum(axis=0) - each for each in (tally.gained, tally.possible))
        return (gained / np.where(possible > 0, possible, np.nan)).mean(axis=1)

    values = without_each_row(tallies[0]) - sum(map(without_each_row, tallies[1:]))
    spread = np.nanstd(values, ddof=1) * (len(values) - 1)
    return float(stats.t.ppf(1 - _TAIL, rows - 1) * spread / np.sqrt(rows))
