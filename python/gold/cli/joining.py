"""Joins the rows of the teachers that are stores with those of the data set, split by split."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gold.cli.arguments import DataArguments
from gold.config import GOLDConfig
from gold.data.holdout import Prompts, Subset
from gold.data.prompt_keys import PromptKeys
from gold.data.rows import TEACHER_ID
from gold.data.sources import Joined, open_splits
from gold.data.split_names import judging_split
from gold.data.stored import ORIGIN_OF_PROMPTS, read_manifest
from gold.options.fields import changed
from gold.teachers.resolve import named_stores
from gold.training.defaults.schedule import usual_held_out_size


@dataclass
class _Source:
    name: str
    splits: dict[str, Any]
    columns: dict[str, str] = field(default_factory=dict)
    """What is set in all of its rows: a store's `teacher_id`."""

    @property
    def has_added_prompts(self) -> bool:
        return ORIGIN_OF_PROMPTS in (read_manifest(Path(self.name).expanduser()) or {})


def open_joined_splits(data: DataArguments, args: GOLDConfig) -> dict[str, Any]:
    """Returns the data's splits by name. With no store among the teachers, they are just the data set's."""
    name, train, stores = data.dataset_name, data.dataset_train_split, named_stores(args)
    if not stores:
        return open_splits(str(name), data.dataset_config, data.dataset_streaming, train)
    if data.dataset_streaming:
        raise ValueError("a stream cannot be joined with a teacher's store: leave out --dataset_streaming")
    sources = [
        _Source(str(folder), open_splits(str(folder), None, False, train), {TEACHER_ID: id})
        for id, folder in stores.items()
    ]
    if name is not None and Path(name).expanduser().resolve() not in map(Path.resolve, stores.values()):
        sources.insert(0, _Source(name, open_splits(name, data.dataset_config, False, train)))
    _match_training_splits(sources, train)

    # A store's test rows show nothing of the other teachers, nor of rewards, so they must not be all.
    has_stored_test = any(judging_split(each.splits) for each in sources if each.columns)
    if any(each.has_added_prompts for each in sources) or (has_stored_test and args.defaults != "trl"):
        _give_each_a_test_split(sources, data, args)
    parts: dict[str, list[Any]] = {}
    for source in sources:
        for split, rows in source.splits.items():
            parts.setdefault(split, []).append((source.name, rows, source.columns))
    return {split: Joined(own) for split, own in parts.items()}


def _match_training_splits(sources: list[_Source], train: str) -> None:
    """Sees to it that no source's rows go untaught because its training split has another name."""
    is_known = any(train in each.splits for each in sources)
    for source in sources:
        if is_known and train not in source.splits and "train" in source.splits:
            source.splits[train] = source.splits.pop("train")
        if train not in source.splits and not all(judging_split([name]) for name in source.splits):
            raise ValueError(
                f"{source.name} has no split {train!r} for --dataset_train_split; it has rows in "
                f"{list(source.splits)}"
            )


def _give_each_a_test_split(sources: list[_Source], data: DataArguments, args: GOLDConfig) -> None:
    train, test = data.dataset_train_split, data.dataset_test_split
    if not changed(data, ["dataset_test_split"]):
        test = judging_split(name for each in sources for name in each.splits) or test
    elif not any(test in each.splits for each in sources):
        return
    if test == train:
        return
    # A prompt that a store has variations of is as good as trained on, whichever source has it.
    lenders = [each.splits[train] for each in sources if each.has_added_prompts and train in each.splits]
    entangled = {key for rows in lenders for key in Prompts(rows, args).entangled}
    has_held_out = False
    for source in sources:
        others = [name for name in source.splits if name != train]
        own = test if test in others else judging_split(others)
        if own:
            source.splits[test] = _without(entangled, source.splits[own], args)
        elif train in source.splits and not judging_split([train]):
            source.splits |= _held_apart(source.splits[train], train, test, entangled, args)
            has_held_out = True
    if has_held_out and args.dataset_test_size and len(sources) > 1:
        args.dataset_test_size = 0


def _without(keys: set[str], rows: Any, args: GOLDConfig) -> Any:
    """Returns the `rows` that ask none of the prompts with those `keys`."""
    if not keys:
        return rows
    keys_of = PromptKeys(args)
    kept = [number for number, row in enumerate(rows) if keys.isdisjoint(keys_of(row)[-1:])]
    if len(kept) < len(rows):
        warnings.warn(
            f"{len(rows) - len(kept):,} test rows have prompts that a store has varied, and are not scored",
            stacklevel=1,
        )
    return Subset(rows, kept)


def _held_apart(rows: Any, train: str, test: str, entangled: set[str], args: GOLDConfig) -> dict[str, Subset]:
    """Divides `rows` into the splits `train` and `test`, if any can be spared."""
    prompts = Prompts(rows, args)
    size = args.dataset_test_size
    if size is None:
        size = usual_held_out_size(prompts) if prompts.families.keys() - entangled else 0
    prompts.entangled |= entangled & prompts.families.keys()
    if not size:
        return {}
    held = prompts.hold_out(size)
    return {train: Subset(rows, sorted(set(range(len(rows))) - held.numbers)), test: held.of(rows)}
