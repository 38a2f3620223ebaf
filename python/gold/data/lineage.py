"""What a student has been trained on, in its own run and in those before, as far as their records tell."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from gold.data.holdout import HeldOut, Prompts, names_a_row
from gold.data.prompt_keys import Gists, PromptKeys
from gold.options.data import ColumnOptions

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from gold.models.derived import Derived

MOST_RECORDED_ROWS = 50_000
RECORDED_OF_A_STREAM = 1024
MOST_JUDGED_KEYS = 1024
_MOST_MADE_PROMPTS, _LEAST_KEYS_OF_A_PART = 8192, 8
_ATTRIBUTE = "gold_record"


class Seen(NamedTuple):
    """One run's data. The keys are hashes of prompts."""

    trained: Sequence[str]
    """Of the first training rows, which are enough to know the data again."""
    held_out: Sequence[str]
    is_complete: bool = False
    """Whether `trained` has all of the training rows."""
    columns: Mapping[str, Any] | None = None
    """Those of its options for reading rows that were set."""
    judged: Sequence[str] = ()
    """Of the first rows of an evaluation set of the user's, but for any that were trained on."""
    earlier_turns: Sequence[str] = ()
    """Of the prompts that the conversations of `trained` went through."""
    questions: Sequence[str] = ()
    """Of those of the `trained` prompts that have a system turn, without it."""
    is_made: bool = False
    """Whether these are prompts that the run wrote or varied, and no data of the user's."""
    gists: Sequence[str] = ()
    """Of the `trained` prompts, as `Gists` makes them."""

    @property
    def asked(self) -> set[str]:
        """All the keys that are recorded as trained on."""
        return {*self.trained, *self.earlier_turns}

    @property
    def asked_questions(self) -> set[str]:
        """The same, with the keys that they would have with no system turn."""
        return {*self.asked, *self.questions}

    @property
    def keys(self) -> tuple[tuple[str, ...], ...]:
        """Equal for two runs on the same rows."""
        return tuple(self.trained), tuple(self.held_out), tuple(self.judged)

    def was_on(self, prompts: Prompts) -> bool:
        # One part of a large data set has few of its held-out prompts, and perhaps none of its first rows.
        if not self.is_complete and len(prompts.families.keys() & self.held_out) >= _LEAST_KEYS_OF_A_PART:
            return True
        # Half of the run's prompts are here, or half of those here are the run's.
        shared = (prompts.asked_in(self) | prompts.families_with(self.trained)).difference(self.judged)
        mostly_overlap = 0 < min(len(self.trained), prompts.count) <= 2 * len(shared)
        # A small run holds out so few prompts that other data may well have half of them. Under version 1
        # they are all there is to go by, since `trained` has later keys.
        goes_by_held_out = not self.is_complete or prompts.version == 1
        return mostly_overlap or (goes_by_held_out and bool(prompts.found_among(self.held_out)))

    def untrained_among(self, families: set[str], prompts: Prompts) -> set[str]:
        if self.is_complete:
            return families - prompts.families_with(self.asked)
        return families & prompts.families_with([*self.held_out, *self.judged])


def seen_in_training(
    rows: Iterable[Any], columns: ColumnOptions, held_out: HeldOut | None, is_stream: bool
) -> Seen:
    """Returns what a run on `rows` is to record of them."""
    held = held_out.keys if held_out else set()
    first, gists = [], Gists()
    for own in map(PromptKeys(columns).hashes, islice(rows, MOST_RECORDED_ROWS + 1)):
        gists.see(own)
        first.append(own._replace(example=None))
    trained = [own for own in first[:MOST_RECORDED_ROWS] if own.keys and held.isdisjoint(own.keys)]
    by_key = {own.keys[-1]: own.question for own in trained}
    questions = Counter(question for key, question in by_key.items() if question != key)
    # With only some, the edited prompts that have none would pass for new ones.
    by_prompt = gists.by_key() if gists.is_complete else {}
    return Seen(
        sorted(by_key),
        sorted(held),
        is_complete=len(first) <= MOST_RECORDED_ROWS and not is_stream,
        earlier_turns=sorted({key for own in trained for key in own.keys[:-1]}),
        questions=sorted(key for key, count in questions.items() if names_a_row(count, len(by_key))),
        gists=sorted(gist for key, found in by_prompt.items() if key in by_key for gist in found),
    )


def last_keys(rows: Iterable[Any], columns: ColumnOptions) -> list[str]:
    """Returns the distinct keys of the prompts of `rows`."""
    return sorted({keys[-1] for keys in map(PromptKeys(columns), rows) if keys})


def seen_as_made(prompts: Sequence[str]) -> Seen:
    """Returns what a run is to record of the `prompts` that were written or varied for it."""
    keys = last_keys(({"prompt": each} for each in prompts[:_MOST_MADE_PROMPTS]), ColumnOptions())
    return Seen(keys, [], is_complete=len(prompts) <= _MOST_MADE_PROMPTS, is_made=True)


def lineage_of(record: Mapping[str, Any]) -> list[Seen]:
    """Returns the data of each run that made a student, its own last."""
    if "lineage" in record:
        return [Seen(**run) for run in record["lineage"]]
    return [Seen((), record["held_out"]["keys"])] if record.get("held_out") else []


def with_fitted_data(record: Mapping[str, Any], derived: Derived | None) -> Mapping[str, Any]:
    """Returns a student's `record`, which may be empty, with the data that `gold derive` has fitted it to.

    That flatters a student as training does: a vocabulary that was cut to some rows suits only those.
    """
    if not (derived and derived.fitted_to):
        return record
    runs = [run._asdict() for run in lineage_of(record)]
    return {"held_out": None, **record, "lineage": [*runs, derived.fitted_to]}


def unseen_keys(lineage: Sequence[Seen], prompts: Prompts, size: float | None = None) -> set[str] | None:
    """Returns the keys of `prompts` that a run held out and none trained on. None if no run was on them.

    If those are fewer than `size` asks for, prompts that are known to be new make up the rest.
    """
    runs = [run for run in lineage if run.was_on(prompts)]
    if not runs:
        return None
    untrained = untrained_keys(lineage, prompts)
    unseen = untrained & prompts.families_with([key for run in runs for key in run.held_out])
    # Where no held-out prompt is left, a complete record still tells which of the others are new.
    unseen = unseen or untrained
    for run in runs:
        unseen = run.untrained_among(unseen, prompts)
    lacking = prompts.wanted(size) - prompts.count_in(unseen) if size else 0
    if lacking > 0 and all(run.is_complete for run in lineage):
        unseen |= prompts.pick(lacking, untrained - unseen).keys & untrained
    return unseen


def untrained_keys(lineage: Sequence[Seen], prompts: Prompts) -> set[str]:
    """Returns the keys of the families of `prompts` of which no run has recorded a row as trained on."""
    judged = {key for run in lineage for key in (*run.held_out, *run.judged)}
    asked = {key for run in lineage for key in run.asked | (prompts.asked_in(run) - judged)}
    return prompts.families.keys() - prompts.families_with(asked)


def note_trained_model(model: PreTrainedModel, record: Mapping[str, Any]) -> None:
    """Remembers a run for a student that may go on to another trainer without being saved.

    As an attribute of an adapter's base, the record also reaches a copy and a merged model.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    setattr(base, _ATTRIBUTE, record)


def record_in_memory(model: PreTrainedModel) -> Mapping[str, Any] | None:
    return getattr(model, _ATTRIBUTE, None)
