"""Metrics that are known on the host, such as rewards: each is the mean of what all processes have seen."""

import statistics
from collections import defaultdict
from collections.abc import Iterable

from gold.data.episode import Episode
from gold.rollout.tools import FAILURES

Entry = tuple[str, float]


def tool_entries(episode: Episode) -> list[Entry]:
    if episode.sample is None or not episode.is_tool_loop or episode.sampled_by != "student":
        return []
    entries = [("tools/call_frequency", float(len(episode.sample.outcomes)))]
    for outcome in episode.sample.outcomes:
        entries.append(("tools/failure_frequency", float(outcome in FAILURES)))
        entries += [(f"tools/{failure}", float(outcome == failure)) for failure in FAILURES]
    return entries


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
