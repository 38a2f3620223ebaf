"""Which rows are scored, and how `gold eval` reads them, so that no student is judged on what it learnt."""

import copy
import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from gold.data.holdout import Prompts, Subset, trained_on
from gold.data.layout import split_marks
from gold.data.lineage import Seen, lineage_of, record_in_memory, unseen_keys, untrained_keys
from gold.data.messages import by_plain_name
from gold.data.prompt_keys import VERSION
from gold.data.rows import read_row
from gold.data.scan import STREAM_PREVIEW, preview
from gold.data.split_names import judging_split
from gold.evaluation.served import is_served
from gold.models.loading import is_name
from gold.models.origin import Origin, adapter_fingerprint, files_fingerprint
from gold.options.data import COLUMN_FIELDS, ColumnOptions
from gold.options.fields import changed
from gold.options.teachers import teacher_name
from gold.tokens.adapters import find_adapter, last_record, without_adapter
from gold.training.run.record import Record, teachers_of, upgrade_record
from gold.types import RowSource


def unseen_rows(
    rows: RowSource, columns: ColumnOptions, size: float | None, records: Mapping[str, Record]
) -> tuple[Any, bool]:
    """Returns the rows that no student was trained on, and True. If it learnt them all, `rows` and False.

    `size` is `dataset_test_size`. Without it, rows are left out only if they are a student's training data.
    """
    held_by_student, are_unseen = {}, True
    for name, record in records.items():
        numbers = _held_by_run(rows, _columns_of_run(record, columns, rows), size, name, record)
        if numbers:
            held_by_student[name] = numbers
        elif numbers is not None:
            warnings.warn(f"{name} learnt from this data, and none of it was held out", stacklevel=1)
            are_unseen = False
    if not held_by_student:
        return rows if size is None else Prompts(rows, columns).hold_out(size).of(rows), are_unseen
    shared = set.intersection(*held_by_student.values())
    if not shared:
        raise ValueError(f"no row was held out from all of {list(held_by_student)}: score them on other data")
    if size is None and len(shared) < len(rows):
        warnings.warn(
            f"{' and '.join(held_by_student)} learnt from this data, so only the {len(shared):,} rows that "
            f"were held out or added since are scored. For all {len(rows):,}, set --dataset_test_size 0",
            stacklevel=1,
        )
    elif size is not None and len(shared) < size:
        warnings.warn(
            f"dataset_test_size is {size:g}, but only {len(shared):,} rows are known to be untrained",
            stacklevel=1,
        )
    return Subset(rows, sorted(shared)), are_unseen


def _held_by_run(
    rows: RowSource, columns: ColumnOptions, size: float | None, name: str, record: Record
) -> set[int] | None:
    """Returns the rows that a student's runs held out.

    None if its record does not tell, as for other data.
    """
    if "held_out" not in record:
        return None if size is None else Prompts(rows, columns, version=1).hold_out(size).numbers
    held_out = record["held_out"]
    prompts = Prompts(rows, columns, held_out["version"] if held_out else VERSION)
    lineage = lineage_of(record)
    # With no size, every prompt counts that is known to be new, as those that the data has gained are.
    unseen = unseen_keys(lineage, prompts, size or len(rows))
    if unseen is not None:
        return prompts.pick(len(rows) if size is None else size, unseen).numbers
    if size is None:
        return None
    # This is other data, and the record may well tell which of its prompts are new.
    if lineage and all(run.is_complete for run in lineage):
        return prompts.pick(size, untrained_keys(lineage, prompts)).numbers
    if held_out is None:
        warnings.warn(f"the run of {name} held no rows out, so it may have seen these", stacklevel=1)
        return None
    return prompts.pick(size, held_out["keys"]).numbers or None


def without_trained_prompts(
    rows: RowSource, columns: ColumnOptions, records: Mapping[str, Record]
) -> tuple[Any, bool]:
    """As `untrained_rows`, for the prompts that the students' records list as trained on."""
    lineage = [run for record in records.values() for run in lineage_of(record)]
    leaked = trained_on(preview(rows, "the data"), (), columns, lineage) if lineage else set()
    return _without_leaks(rows, leaked, "rows have prompts that were trained on")


def teachers_head_start(teacher: Any, rows: RowSource, columns: ColumnOptions) -> list[str]:
    """Returns a caveat if gold has trained the `teacher`, a name or a model, on some of the scored `rows`."""
    if is_name(teacher):
        record = last_record(os.fspath(teacher), {})
    else:
        name = teacher.name_or_path
        record = dict(record_in_memory(teacher) or (last_record(name, {}) if os.path.isdir(name) else {}))
    lineage = lineage_of(record)
    count = len(trained_on(rows, (), columns, lineage)) if lineage else 0
    return [f"The teacher was trained on {count:,} of these rows, which flatters it."] if count else []


def _without_leaks(rows: RowSource, leaked: set[int], fault: str) -> tuple[Any, bool]:
    """Returns the rows whose numbers are not `leaked`, and True. If none are left, all `rows` and False."""
    if not leaked:
        return rows, True
    if len(leaked) == len(rows):
        warnings.warn(f"all {fault}", stacklevel=1)
        return rows, False
    warnings.warn(f"{len(leaked):,} of the {len(rows):,} {fault}, and are not scored", stacklevel=1)
    return Subset(rows, sorted(set(range(len(rows))) - leaked)), True


def marked_for_testing(rows: RowSource) -> Any:
    """Returns those of `rows` that a column `split` marks as test rows, if it marks others for training."""
    if not _has_column(rows, "split"):
        return rows
    marks = [split_marks(by_plain_name(row)) for row in rows if isinstance(row, Mapping)]
    wanted = judging_split(set().union(*marks))
    if not wanted or {"train"} not in marks or len(marks) < len(rows):
        return rows
    numbers = [number for number, own in enumerate(marks) if own == {wanted}]
    warnings.warn(
        f"only the {len(numbers):,} rows that the column 'split' marks as {wanted} rows are scored. For all "
        f"{len(rows):,}, set --dataset_test_size 0",
        stacklevel=1,
    )
    return Subset(rows, numbers)


def untrained_rows(test: RowSource, training: RowSource, columns: ColumnOptions) -> tuple[Any, bool]:
    """Returns the rows of the `test` split whose prompts are not in `training`, and whether there are any.

    If there are none, all rows come back.
    """
    leaked = trained_on(preview(test, "the test split"), preview(training, "the training split"), columns)
    return _without_leaks(test, leaked, "test rows have prompts of the training split")


def adopt_reading(args: Any, records: Mapping[str, Record], rows: RowSource) -> None:
    """Has `gold eval` read `rows` as the students' runs read theirs, unless its `args` say otherwise."""
    settings = {name: _settings_for(record["teacher"], record) for name, record in records.items()}
    by_teacher = {
        name if id is None else f"{name}, {teacher_name(id)}": _settings_for(teacher, record)
        for name, record in records.items()
        for id, teacher in teachers_of(record).items()
    }
    _adopt_privileged_context(args, by_teacher, records, rows)
    if args.chat_prompts is None and _has_column(rows, "prompt", str):
        _check_prompts_read_alike(records)
    for name in ("chat_prompts", "reasoning", "completion_only_loss"):
        if getattr(args, name) is None:
            setattr(args, name, _agreed(name, settings))
    args.leaves_block_open = tuple(name for name in args.names if _was_read_in_open_block(name, records))
    for name in COLUMN_FIELDS:
        in_use = {run: own for run, own in settings.items() if _names_a_column(own, name, rows)}
        if in_use and not changed(args, [name]):
            setattr(args, name, _agreed(name, in_use))
            usual = [run for run in records if run not in in_use and _was_on(records[run], rows)]
            if usual and _changes_reading(name, getattr(args, name), rows):
                raise ValueError(
                    f"{usual[0]} was trained on these rows with no {name}, unlike the others. Set --{name}"
                )
    if args.teacher is not None and args.teacher_system_prompt is None:
        taught = _runs_taught_by(args.teacher, records)
        args.teacher_system_prompt = _agreed("teacher_system_prompt", taught)
        if not taught and any(own.get("teacher_system_prompt") for own in by_teacher.values()):
            warnings.warn(
                f"the run's teacher had a system prompt. {args.teacher} is not known to be that teacher, and "
                "gets none unless you set --teacher_system_prompt",
                stacklevel=1,
            )


def _was_read_in_open_block(name: str, records: Mapping[str, Record]) -> bool:
    """Whether the model's own run, or else each run that began with it, taught no empty think block."""
    if is_served(name):
        return False
    if name in records:
        runs = [records[name]]
    else:
        runs = [record for record in records.values() if _is_same_model(name, record["student"])]
    return bool(runs) and not any(run["settings"].get("teach_empty_reasoning") for run in runs)


def processor_kwargs_in_runs(teacher: str, records: Mapping[str, Record]) -> dict[str, Any] | None:
    """Returns the `teacher_processor_kwargs` with which `teacher` read images in the students' runs."""
    found = [
        own.get("teacher_processor_kwargs") or None for own in _runs_taught_by(teacher, records).values()
    ]
    if any(each != found[0] for each in found):
        raise ValueError("the students' runs differ in teacher_processor_kwargs. Score each by itself")
    return found[0] if found else None


def _runs_taught_by(name: str, records: Mapping[str, Record]) -> dict[str, Any]:
    """Returns the settings of that teacher in each of the runs that had it."""
    return {
        run: _settings_for(teacher, record)
        for run, record in records.items()
        for teacher in teachers_of(record).values()
        if _is_same_model(name, teacher)
    }


def _adopt_privileged_context(
    args: Any, settings: Mapping[str, Record], records: Mapping[str, Record], rows: RowSource
) -> None:
    """Keeps the column that was only for a run's teacher from its student. `settings` are by teacher."""
    has_context = {name: own for name, own in settings.items() if own.get("use_privileged_context")}
    is_asked_for, is_open = args.use_privileged_context is True, args.use_privileged_context is None
    args.use_privileged_context = is_asked_for or (is_open and bool(has_context))
    if not args.use_privileged_context:
        return
    if has_context and not changed(args, ["privileged_context_column"]):
        args.privileged_context_column = _agreed("privileged_context_column", has_context)
    if args.teacher is not None and args.teacher_prompt_template is None:
        args.teacher_prompt_template = _agreed("teacher_prompt_template", has_context)
    column = args.privileged_context_column
    has_column = _has_column(rows, column.strip().lower())
    if is_asked_for and not has_column:
        raise ValueError(
            f"use_privileged_context is set, but the rows have no column {column!r}. Name it with "
            "privileged_context_column"
        )
    # No student reads a column with the usual name.
    is_readable = has_column and changed(args, ["privileged_context_column"])
    if is_open and is_readable and any(_was_shown_all_of(record, rows) for record in records.values()):
        raise ValueError(
            f"only some of the students were trained without the column {column!r}. Set "
            "--use_privileged_context to true or false, or score them apart"
        )


def _was_shown_all_of(record: Record, rows: RowSource) -> bool:
    """Whether a student was trained on `rows`, with no column that was only for a teacher."""
    teachers = teachers_of(record).values()
    if any(_settings_for(teacher, record).get("use_privileged_context") for teacher in teachers):
        return False
    return _was_on(record, rows)


def _was_on(record: Record, rows: RowSource) -> bool:
    columns = _columns_of_run(record, ColumnOptions(), rows)
    return unseen_keys(lineage_of(record), Prompts(preview(rows, "the data"), columns)) is not None


def as_on_these_rows(record: Record, rows: RowSource) -> Record:
    """Returns `record` with the columns of the last run of its student that was on `rows`, or else its own.

    A run on a store has those with which the store's source was read.
    """
    runs = [run for run in lineage_of(record) if not run.is_made]
    if not any(run.columns for run in runs):
        return record

    def was_on_rows(run: Seen) -> bool:
        return run.was_on(Prompts(preview(rows, "the data"), ColumnOptions(**run.columns or {})))

    latest = runs[0] if len(runs) == 1 else next(filter(was_on_rows, reversed(runs)), runs[-1])
    return record | {"settings": {**record["settings"], **(latest.columns or {})}}


def _settings_for(teacher: Record, record: Record) -> Record:
    """A run's settings, with those of one `teacher` in its record, and of the store that this one wrote."""
    of_store = teacher.get("store", {}).get("context") or {}
    return record.get("settings", {}) | teacher.get("settings", {}) | of_store


def _is_same_model(name: str, recorded: Record) -> bool:
    """Whether the model `name` is one that a run has `recorded`: by its weights, or else by its name."""
    if is_served(name):
        # An address with no name can only be the server of a teacher that had no files.
        served = name.partition("#")[2]
        return Path(recorded["name"]).name == Path(served).name if served else not recorded.get("files")
    adapter = find_adapter(name, {})
    if "adapter" in recorded and recorded["adapter"] != adapter_fingerprint(adapter and adapter.folder):
        return False
    base, options = without_adapter(name, {})
    files = recorded.get("files"), files_fingerprint(Origin.of_name(base, options).folder)
    if None in files:
        return Path(recorded["name"]).name in (Path(name).name, Path(base).name)
    return files[0] == files[1]


def reads_raw_prompts(record: Record) -> bool:
    """Whether a run read the column `prompt` as raw text."""
    settings = upgrade_record(record)["settings"]
    if settings["chat_prompts"] is not None:
        return not settings["chat_prompts"]
    return settings["defaults"] == "trl" or record.get("reads_raw_prompts", False)


def _check_prompts_read_alike(records: Mapping[str, Record]) -> None:
    """Raises if some students read a `prompt` column as raw text, and others may have read it as a chat."""
    raw = [name for name, record in records.items() if reads_raw_prompts(record)]
    if 0 < len(raw) < len(records):
        raise ValueError(
            f"of these students, only {' and '.join(raw)} read prompts as raw text. Set --chat_prompts, "
            "or score them apart"
        )


def _agreed(name: str, settings: Mapping[str, Record]) -> Any:
    """Returns the value of the option `name` in those runs that set it. Raises if they differ."""
    values = {run: own[name] for run, own in settings.items() if own.get(name) is not None}
    if len(set(values.values())) > 1:
        raise ValueError(f"the students were trained with different values of {name}, {values}. Set --{name}")
    return next(iter(values.values()), None)


def _columns_of_run(record: Record, given: ColumnOptions, rows: RowSource) -> ColumnOptions:
    """Returns a run's own column options if they find its prompts in `rows`, and otherwise `given`."""
    own, settings = copy.copy(given), record.get("settings", {})
    for name in (*COLUMN_FIELDS, "use_privileged_context", "privileged_context_column"):
        setattr(own, name, settings.get(name, getattr(ColumnOptions, name)))
    if vars(own) == vars(given) or unseen_keys(lineage_of(record), Prompts(rows, own)) is None:
        return given
    return own


def _changes_reading(name: str, column: str, rows: RowSource) -> bool:
    """Whether the first rows are read otherwise once the option `name` is set to that `column`."""
    usual, named = ColumnOptions(), ColumnOptions()
    setattr(named, name, column)
    for row in islice(preview(rows, "the data"), STREAM_PREVIEW):
        with suppress(ValueError):
            first, second = read_row(row, usual), read_row(row, named)
            if (first.prompt, first.completion) != (second.prompt, second.completion):
                return True
    return False


def _names_a_column(settings: Record, name: str, rows: RowSource) -> bool:
    """Whether a run set the option `name` to a column that `rows` have too."""
    column = settings.get(name)
    if column is None or column == getattr(ColumnOptions, name):
        return False
    return _has_column(rows, column.strip().lower())


def _has_column(rows: RowSource, column: str, kind: type = object) -> bool:
    """Whether one of the first `rows` has a value of that `kind` in the `column`."""
    first_rows = islice(preview(rows, "the data"), STREAM_PREVIEW)
    named = (by_plain_name(row) for row in first_rows if isinstance(row, Mapping))
    return any(column in row and isinstance(row[column], kind) for row in named)
