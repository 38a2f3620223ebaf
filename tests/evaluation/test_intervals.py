"""The intervals hold what they promise, by simulation."""

import numpy as np
import pytest
from scipy import stats

from gold.evaluation import intervals
from gold.evaluation.intervals import Tally, estimate, rows_to_tell
from gold.evaluation.scorers import macro_f1

RUNS = 200
# 95% of so many runs, less two and a half standard errors.
LEAST_COVERAGE = 0.91


@pytest.fixture
def _fewer_draws(monkeypatch):
    monkeypatch.setattr(intervals, "_DRAWS", 1000)


def coverage(draw, truth, runs=RUNS):
    random = np.random.default_rng(0)
    found = [estimate(*draw(random)) for _ in range(runs)]
    return np.mean([each.low <= truth <= each.high for each in found])


@pytest.mark.parametrize(("right", "rows"), [(0, 8), (8, 8), (3, 8), (23, 24), (100, 400)])
def test_rows_that_are_right_or_wrong_get_the_exact_binomial_interval(right, rows):
    _, low, high = estimate(Tally.of_rows([1] * right + [0] * (rows - right)))
    assert (low, high) == pytest.approx(stats.binomtest(right, rows).proportion_ci(), abs=0.01)


@pytest.mark.usefixtures("_fewer_draws")
@pytest.mark.parametrize("rows", [8, 40])
@pytest.mark.parametrize("mean", [0.02, 0.5, 0.97])
@pytest.mark.parametrize("concentration", [0.001, 1, 20])
def test_a_score_is_covered(rows, mean, concentration):
    shape = concentration * mean, concentration * (1 - mean)
    assert coverage(lambda random: [Tally.of_rows(random.beta(*shape, rows))], mean) >= LEAST_COVERAGE


@pytest.mark.usefixtures("_fewer_draws")
@pytest.mark.parametrize("rows", [8, 40])
@pytest.mark.parametrize(("first", "second"), [(0.5, 0.5), (0.98, 0.98), (0.98, 0.9), (0.02, 0.3)])
def test_a_difference_is_covered(rows, first, second):
    def draw(random):
        # Half of the rows are as hard for one model as for the other.
        own, others = random.random((2, rows))
        others = np.where(random.random(rows) < 0.5, own, others)
        return Tally.of_rows(own < first), Tally.of_rows(others < second)

    assert coverage(draw, first - second) >= LEAST_COVERAGE


@pytest.mark.parametrize("rows", [8, 40, 600])
def test_a_ratio_such_as_bits_per_byte_is_covered(rows):
    def draw(random):
        sizes = random.integers(10, 100, rows)
        return [Tally.of_ratio(np.stack([sizes * random.gamma(4, 0.25, rows), sizes], axis=1))]

    assert coverage(draw, 1, runs=1000) >= LEAST_COVERAGE


@pytest.mark.usefixtures("_fewer_draws")
@pytest.mark.parametrize(("rows", "right"), [(8, 0.95), (40, 0.95), (40, 0.3)])
def test_macro_f1_is_covered(rows, right):
    def tally(random, count):
        labels = random.choice(list("abc"), count, p=[0.6, 0.3, 0.1])
        answers = np.where(random.random(count) < right, labels, random.choice(list("abc"), count))
        return macro_f1(answers.tolist(), [{"reference": label} for label in labels])["macro_f1"]

    truth = tally(np.random.default_rng(1), 50_000).value
    assert coverage(lambda random: [tally(random, rows)], truth) >= LEAST_COVERAGE


def test_pairing_makes_a_small_lead_clear_and_the_rows_that_it_asks_for_would_do():
    def models(times):
        shared = [1, 0] * 10
        return Tally.of_rows([*shared, 1, 1, 1, 0] * times), Tally.of_rows([*shared, 0, 0, 0, 1] * times)

    assert not estimate(*models(1)).is_clear
    times = rows_to_tell(*models(1)) // 24
    assert not estimate(*models(times // 2)).is_clear
    own, other = models(times)
    assert estimate(own, other).is_clear
    assert estimate(own).low < estimate(other).high


def test_rows_that_are_not_scored_do_not_count():
    assert estimate(Tally.of_rows([1, 0, np.nan, 1])) == estimate(Tally.of_rows([1, 0, 1]))
    assert estimate(Tally.of_rows([np.nan])) is None
    assert estimate(Tally.of_rows([7])) is None
