"""Metrics that are known on the host, such as rewards: each is the mean of what all processes have seen."""

import statistics
from collections import defaultdict
from collections.abc import Iterable

Entry = tuple[str, float]


def means(entries: Iterable[Entry]) -> dict[str, float]:
    """Each reward function's mean also gets its standard deviation."""
    values = defaultdict(list)
    for name, value in entries:
        values[name].append(value)
    spreads = {
        name.removesuffix("mean") + "std": statistics.stdev(own)
        for name, own in values.items()
        if name.startswith("rewards/") and name.endswith("/mean") and len(own) > 1
    }
    return {name: statistics.fmean(own) for name, own in values.items()} | spreads
