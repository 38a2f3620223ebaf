"""One learning-rate sweep for every method, with finished runs kept so that a benchmark can resume."""

import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

SEEDS = (0, 1, 2)
Scores = dict[str, float]
"""At least `validation`, which picks the rate, and `test`, which is reported."""


class Outcome(NamedTuple):
    rate: float
    runs: list[Scores]

    def mean(self, name: str = "test") -> float:
        return statistics.mean(run[name] for run in self.runs)

    def summary(self, digits: int) -> str:
        return f"{self.mean():.{digits}f} ± {statistics.stdev(run['test'] for run in self.runs):.{digits}f}"


def remembered(path: Path, compute: Callable[[], Scores]) -> Scores:
    if not path.exists():
        scores = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(scores))
        print(f"{path}: {scores}", flush=True)
    return json.loads(path.read_text())


def sweep(
    folder: Path, train: Callable[[float, int], Scores], rates: Sequence[float], best: Callable
) -> Outcome:
    """Picks the rate on the first seed's validation score, then runs the other seeds at it."""

    def run(rate: float, seed: int) -> Scores:
        return remembered(folder / f"rate{rate}-seed{seed}.json", lambda: train(rate, seed))

    rate = best(rates, key=lambda rate: run(rate, SEEDS[0])["validation"])
    return Outcome(rate, [run(rate, seed) for seed in SEEDS])
