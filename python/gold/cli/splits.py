"""Chooses the split that judges the student, and keeps its prompts apart from the training rows."""

import warnings
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from gold.cli.arguments import DataArguments
from gold.config import GOLDConfig
from gold.data.example import Example
from gold.data.holdout import Prompts, Subset, trained_on
from gold.data.rows import prompt_rules, usable_examples
from gold.data.scan import STREAM_PREVIEW, preview
from gold.data.sources import pick_split
from gold.data.split_names import judging_split
from gold.evaluation.held_out import untrained_rows
from gold.options.data import ColumnOptions
from gold.teachers.resolve import named_stores
from gold.training.defaults.schedule import usual_held_out_size
from gold.types import RowSource


def with_answers(splits: dict[str, Any], data: DataArguments, args: GOLDConfig) -> dict[str, Any]:
    """Leaves out a test split with no answers, as in a competition, if the training rows have theirs.

    The teacher's wording would judge a student that learns the data's. A split that is named stays.
    """
    columns = ColumnOptions.columns_of(args, prompt_rules([None]))

    def first_examples(name: str) -> list[Example]:
        return usable_examples(islice(preview(splits[name], name), STREAM_PREVIEW), columns)

    train = data.dataset_train_split
    others = [name for name in splits if name != train and judging_split([name])]
    if not others or data.dataset_test_split != DataArguments.dataset_test_split:
        return splits
    training = first_examples(train)
    own_answers = sum(bool(each.prompt and each.completion and not each.is_by_teacher) for each in training)
    if 2 * own_answers <= len(training):
        return splits
    unanswered = [name for name in others if _lacks_answers(first_examples(name))]
    # The teacher's wording is still a better judge than none.
    if unanswered == others and not _can_hold_out(splits[train], args):
        return splits
    for name in unanswered:
        warnings.warn(f"the {name} split has no answers, so it does not judge the student", stacklevel=1)
    return {name: rows for name, rows in splits.items() if name not in unanswered}


def _lacks_answers(examples: list[Example]) -> bool:
    return bool(examples) and all(each.completion is None for each in examples)


def _can_hold_out(rows: RowSource, args: GOLDConfig) -> bool:
    if args.dataset_test_size is not None:
        return args.dataset_test_size != 0
    return usual_held_out_size(Prompts(preview(rows, "train_dataset"), args)) > 0


def judging_rows(splits: dict[str, Any], data: DataArguments, args: GOLDConfig) -> Any:
    """The rows that the data itself sets aside, if any. Otherwise the trainer holds some out."""
    name = data.dataset_test_split
    is_trained_on = name == data.dataset_train_split and args.defaults != "trl"
    if (name in splits and not is_trained_on) or name != DataArguments.dataset_test_split:
        if args.dataset_test_size:
            raise ValueError(f"--dataset_test_size holds rows out, but the split {name!r} already does")
        return pick_split(splits, name, "dataset_test_split")
    other = judging_split(each for each in splits if each != data.dataset_train_split)
    if other and args.dataset_test_size is None and args.defaults != "trl":
        return splits[other]
    return None


def without_shared_prompts(training: RowSource, test: RowSource, args: GOLDConfig) -> tuple[Any, Any]:
    """Returns the two splits with no prompt in both, unless that would leave one of them empty."""
    if isinstance(test, IterableDataset):
        return training, test
    if named_stores(args):
        # One of the sources that were joined may have another's test prompts among its training rows.
        leaked = trained_on(training, test, args)
        if 0 < len(leaked) < len(training):
            warnings.warn(f"{len(leaked):,} training rows have test prompts, and are left out", stacklevel=1)
            return Subset(training, sorted(set(range(len(training))) - leaked)), test
    return training, untrained_rows(test, training, args)[0]
