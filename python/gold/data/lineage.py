"""What a student has been trained on, in its own run and in those before, as far as their records tell."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from gold.data.holdout import HeldOut, PromptKeys, Prompts
from gold.options.data import ColumnOptions

_SAMPLE = 64
_RECORDS_OF_MODELS: WeakKeyDictionary[Any, Mapping[str, Any]] = WeakKeyDictionary()


class Seen(NamedTuple):
    """One run's data. The keys are hashes of prompts."""

    trained: Sequence[str]
    """Of the first training rows, which are enough to know the data again."""
    held_out: Sequence[str]

    def was_on(self, prompts: Prompts) -> bool:
        return bool(prompts.found_among(self.held_out)) or prompts.has_most_of(self.trained)


def seen_in_training(rows: Iterable[Any], columns: ColumnOptions, held_out: HeldOut | None) -> Seen:
    """Returns what a run on `rows` is to record of them."""
    held = held_out.keys if held_out else set()
    keys = (own[-1] for own in map(PromptKeys(columns), rows) if own and held.isdisjoint(own))
    return Seen(sorted(set(islice(keys, _SAMPLE))), sorted(held))


def lineage_of(record: Mapping[str, Any]) -> list[Seen]:
    """Returns the data of each run that made a student, its own last."""
    if "lineage" in record:
        return [Seen(**run) for run in record["lineage"]]
    return [Seen((), record["held_out"]["keys"])] if record.get("held_out") else []


def unseen_keys(lineage: Sequence[Seen], prompts: Prompts) -> set[str] | None:
    """Returns the keys of `prompts` that every run on that data held out. None if no run was on it."""
    held = [prompts.found_among(run.held_out) for run in lineage if run.was_on(prompts)]
    return set.intersection(*held) if held else None


def note_trained_model(model: Any, record: Mapping[str, Any]) -> None:
    """Remembers a run for a student that may go on to another trainer without being saved."""
    _RECORDS_OF_MODELS[model] = record


def record_in_memory(model: Any) -> Mapping[str, Any] | None:
    return _RECORDS_OF_MODELS.get(model)
