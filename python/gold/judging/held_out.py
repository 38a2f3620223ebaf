"""Which rows are scored, and how `gold eval` reads them, so that no student is judged on what it learnt."""

import warnings
from collections.abc import Mapping
from typing import Any

from gold.data.holdout import Prompts, Subset, trained_on
from gold.data.scan import preview
from gold.options.data import ColumnOptions
from gold.training.run.record import Record


def held_out_numbers(
    rows: Any, columns: ColumnOptions, size: float | None, records: Mapping[str, Record]
) -> set[int] | None:
    """Returns the numbers of the rows that no student was trained on, or None to score all rows.

    `size` is `dataset_test_size`. Without it, rows are left out only if they are a student's training data.
    """
    held_by_student = {}
    for name, record in records.items():
        numbers = _held_by_run(rows, columns, size, name, record)
        if numbers:
            held_by_student[name] = numbers
    if not held_by_student:
        return None if size is None else Prompts(rows, columns).hold_out(size).numbers
    shared = set.intersection(*held_by_student.values())
    if not shared:
        raise ValueError(f"no row was held out from all of {list(held_by_student)}: score them on other data")
    if size is None and len(shared) < len(rows):
        warnings.warn(
            f"{' and '.join(held_by_student)} learnt from this data, so only the {len(shared):,} rows that "
            f"were held out are scored. For all {len(rows):,}, set --dataset_test_size 0",
            stacklevel=1,
        )
    return shared


def _held_by_run(
    rows: Any, columns: ColumnOptions, size: float | None, name: str, record: Record
) -> set[int]:
    """Empty if the record does not tell, as when the run was on other data."""
    if "held_out" not in record:
        return set() if size is None else Prompts(rows, columns, version=1).hold_out(size).numbers
    held_out = record["held_out"]
    if held_out is None:
        if size is not None:
            warnings.warn(f"the run of {name} held no rows out, so it may have seen these", stacklevel=1)
        return set()
    prompts = Prompts(rows, columns, held_out["version"])
    if size is None and not prompts.found_among(held_out["keys"]):
        return set()
    return prompts.pick(len(rows) if size is None else size, held_out["keys"]).numbers


def untrained_rows(test: Any, training: Any, columns: ColumnOptions) -> tuple[Any, bool]:
    """Returns the rows of the `test` split whose prompts are not in `training`, and whether there are any.

    If there are none, all rows come back.
    """
    leaked = trained_on(preview(test, "the test split"), preview(training, "the training split"), columns)
    if len(leaked) == len(test):
        warnings.warn("every prompt of the test split is in the training split too", stacklevel=1)
    elif leaked:
        warnings.warn(
            f"{len(leaked):,} of the {len(test):,} test rows have prompts of the training split, and are "
            "not scored",
            stacklevel=1,
        )
        return Subset(test, sorted(set(range(len(test))) - leaked)), True
    return test, len(leaked) < len(test)


def adopt_reading(columns: ColumnOptions, record: Record, has_teacher: bool) -> None:
    """Has rows read as the run with that `record` read them, where the user has not said otherwise."""
    settings = record.get("settings", {})
    if columns.chat_prompts is None:
        columns.chat_prompts = settings.get("chat_prompts")
    # Or else the student would be shown the column that was only for its teacher.
    if settings.get("use_privileged_context") and not columns.use_privileged_context:
        columns.use_privileged_context = True
        columns.privileged_context_column = settings["privileged_context_column"]
        columns.teacher_prompt_template = settings.get("teacher_prompt_template") if has_teacher else None
