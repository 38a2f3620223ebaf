"""95% intervals for a score, and for the difference between two models' scores on the same rows.

Scores between 0 and 1 get Gaffke's bound: a Bayesian bootstrap of the rows, with one more row that is as bad
or as good as can be. For scores of 0 and 1 that is the interval of Clopper and Pearson. Unlike a plain
bootstrap, it holds on eight rows, and on rows that are all right. Other scores also get Student's t.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Floats = NDArray[np.float64]

_TAIL, _DRAWS, _MOST_LOG = 0.025, 10_000, 20
# With more distinct rows than this, Student's t is as good, and takes no memory.
_MOST_DISTINCT_ROWS = 500
_SHARE = (0.0, 1.0)
_MULTIPLES_OF_ROWS = (1.25, 1.5, 2, 3, 4, 6, 8, 12, 20, 30, 50, 100)


class Tally(NamedTuple):
    """A score by row. It is the sum of `gained` over that of `possible`, averaged over its parts.

    Most scores have one part, and a row that is not scored has nothing possible. Macro F1 has one a class.
    """

    gained: Floats
    possible: Floats
    """Both are [rows, parts]."""
    bounds: tuple[float, float] | None = _SHARE
    """The least and the most that a row scores: 0 and 1, or else the extremes seen. None for a ratio."""

    @staticmethod
    def of_rows(values: Sequence[float], others: Sequence[float] = ()) -> "Tally":
        """`values` are NaN for the rows that are not scored. `others` are what other models got."""
        column, seen = np.array(values, float)[:, None], np.array([*values, *others], float)
        seen = seen[~np.isnan(seen)]
        bounds = _SHARE if ((seen >= 0) & (seen <= 1)).all() else (seen.min(), seen.max())
        return Tally(np.nan_to_num(column), 1.0 * ~np.isnan(column), bounds)

    @staticmethod
    def of_ratio(pairs: Sequence[Sequence[float]]) -> "Tally":
        """From each row's numerator and denominator, such as its bits and its bytes."""
        gained, possible = np.hsplit(np.array(pairs, float).reshape(-1, 2), 2)
        return Tally(gained, possible, bounds=None)

    @property
    def value(self) -> float | None:
        """None if no row is scored."""
        possible = self.possible.sum(axis=0)
        is_met = possible > 0
        return float((self.gained.sum(axis=0)[is_met] / possible[is_met]).mean()) if is_met.any() else None

    @property
    def is_scored(self) -> NDArray[np.bool_]:
        return np.asarray(self.possible.any(axis=1))

    def within(self, is_kept: NDArray[np.bool_]) -> "Tally":
        """Returns it with the other rows not scored."""
        kept = is_kept[:, None]
        return self._replace(gained=np.where(kept, self.gained, 0), possible=np.where(kept, self.possible, 0))

    def merged(self, places: Sequence[int], rows: int) -> "Tally":
        """Returns a tally of so many `rows`, to which each of its own is added at its place."""
        gained, possible = np.zeros((2, rows, self.gained.shape[1]))
        np.add.at(gained, np.array(places, int), self.gained)
        np.add.at(possible, np.array(places, int), self.possible)
        return Tally(gained, possible, self.bounds)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    """Both are NaN if there is no interval."""

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.low)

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
    if None in values:
        return None
    value = sum(sign * (each or 0) for sign, each in zip((1, -1), values, strict=False))
    is_scored = np.any([each.is_scored for each in tallies], axis=0)
    parts = [_without_blanks(each, is_scored) for each in tallies]
    table = np.hstack([columns for each in parts for columns in (each.gained, each.possible)])
    if not np.isfinite(table).all():
        return None
    _, distinct, counts = np.unique(table, axis=0, return_index=True, return_counts=True)

    found = []
    if tally.bounds and len(distinct) <= _MOST_DISTINCT_ROWS:
        found.append(_gaffke(parts, distinct, times_the_rows * counts.astype(float), *tally.bounds))
    # Other scores may reach beyond those that were seen, which Student's t allows for.
    if (tally.bounds != _SHARE or not found) and min(each.is_scored.sum() for each in parts) > 1:
        found.append(_students_t(parts, value, times_the_rows * len(table)))
    low, high = min((low for low, _ in found), default=0), max((high for _, high in found), default=0)
    # Rows that are all alike show nothing of a spread that has no known limits.
    return None if math.isclose(low, high) else Estimate(value, low, high)


def rows_to_tell(tally: Tally, minus: Tally) -> int | None:
    """Returns about how many rows would make a difference of this size clear. None if it is far more."""
    rows = int((tally.is_scored | minus.is_scored).sum())
    for multiple in _MULTIPLES_OF_ROWS:
        found = estimate(tally, minus, multiple)
        if found is not None and found.is_clear:
            return int(float(f"{math.ceil(multiple * rows):.2g}"))
    return None


def _without_blanks(tally: Tally, rows: NDArray[np.bool_]) -> Tally:
    """Returns only those `rows`, and only the parts that some row has."""
    kept = np.ix_(rows, tally.possible.any(axis=0))
    return tally._replace(gained=tally.gained[kept], possible=tally.possible[kept])


def _gaffke(
    tallies: list[Tally], distinct: NDArray[np.intp], counts: Floats, worst: float, best: float
) -> tuple[float, float]:
    """The rows with the `distinct` indices stand for all, each so often as `counts` says."""
    weights = stats.dirichlet.rvs([*counts, 1], _DRAWS, random_state=0)

    def draws(tally: Tally, added_score: float) -> Floats:
        # The added row is of the usual size, and spread over all parts.
        added = weights[:, -1:] * tally.possible[tally.is_scored].mean()
        gained = weights[:, :-1] @ tally.gained[distinct] + added_score * added
        return (gained / (weights[:, :-1] @ tally.possible[distinct] + added)).mean(axis=1)

    lows, highs = draws(tallies[0], worst), draws(tallies[0], best)
    for other in tallies[1:]:
        lows, highs = lows - draws(other, best), highs - draws(other, worst)
    return float(np.quantile(lows, _TAIL)), float(np.quantile(highs, 1 - _TAIL))


def _students_t(tallies: list[Tally], value: float, rows: float) -> tuple[float, float]:
    """By the jackknife, which sees how far a ratio of sums moves without each row."""

    def without_each_row(tally: Tally) -> Floats:
        gained, possible = (each.sum(axis=0) - each for each in (tally.gained, tally.possible))
        return (gained / np.where(possible > 0, possible, np.nan)).mean(axis=1)

    values = without_each_row(tallies[0]) - sum(map(without_each_row, tallies[1:]))
    spread = np.nanstd(values, ddof=1) * (len(values) - 1)
    margin = float(stats.t.ppf(1 - _TAIL, rows - 1) * spread / np.sqrt(rows))
    if tallies[0].bounds == _SHARE:
        return max(value - margin, 1 - len(tallies)), min(value + margin, 1)
    if len(tallies) == 1 and value > 0 and (tallies[0].gained >= 0).all():
        # Such scores have a long tail upwards, which the scale of logarithms allows for.
        return max(value - margin, 0), value * math.exp(min(margin / value, _MOST_LOG))
    return value - margin, value + margin
