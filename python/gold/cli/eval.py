"""`gold eval`: models side by side on held-out rows."""

import json
import os
import shutil
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import PartialState

from gold.cli.arguments import parse
from gold.data.example import Example
from gold.data.files import judging_split
from gold.data.images import open_image
from gold.data.messages import RefusedRowError
from gold.data.rows import downloading_ahead, prompt_rules, read_row
from gold.data.sources import folder_of, open_splits, pick_split
from gold.evaluation.comparison import TRAINED_ON, Comparison, ModelResult, prepare_comparison
from gold.evaluation.held_out import (
    adopt_reading,
    reads_raw_prompts,
    unseen_rows,
    untrained_rows,
    without_trained_prompts,
)
from gold.evaluation.models import Loaded, text_metrics
from gold.evaluation.options import JudgingOptions
from gold.evaluation.report import SHOWN_ROWS, examples_text, table_text, write_report
from gold.models.vision import find_processor
from gold.options.bounds import Dtype, NonNegative, PositiveInt, Reasoning
from gold.options.data import ColumnOptions
from gold.options.fields import (
    chosen,
    option,
    refuse_without,
)
from gold.rollout.answers import without_scores
from gold.rollout.functions import FunctionError
from gold.tokens.adapters import record_of
from gold.tokens.vocabulary import load_tokenizer
from gold.training.run.folder import EVAL_ANSWERS, EVAL_REPORT
from gold.training.run.record import Record
from gold.training.run.upgrade import upgrade_record

_FOLDERS = "runs/eval"
# A push to the hub leaves out names that begin with an underscore.
_EARLIER = "_earlier_evals"


@dataclass
class EvalArguments(JudgingOptions, ColumnOptions):
    model: list[str] | None = option(None, "Hub names or folders. The first is the baseline.")
    teacher: str | None = option(None, "The model to measure the gap to.")
    dataset_name: str | None = option(None, "A hub name, a folder or a file.")
    dataset_config: str | None = option(None, "The configuration of a hub data set.")
    dataset_test_split: str = option("test", "The split to score. A single file is this split.")
    dataset_test_size: NonNegative | None = option(
        None, "Score the rows that this holds out in gold train. 0: all."
    )
    output_dir: str | None = option(None, "For the answers and the page. Unset: a new folder in runs/eval.")
    json: bool = option(False, "Print JSON, as for one model, in place of the table.")
    max_length: int = chosen(
        "The most tokens of prompt and completion that a model reads. Unset: from the data."
    )
    max_completion_length: int = chosen("The most tokens to generate. Unset: from the data.")
    reasoning: Reasoning = option(None, "keep or drop the reasoning in the rows. Unset: as in training.")
    completion_only_loss: bool | None = option(
        None, "bits_per_byte leaves out the answers inside a row's prompt. Unset: as in training."
    )
    batch_size: PositiveInt = option(8, "Rows at a time.")
    dtype: Dtype = option("float32", "auto, float32, bfloat16 or float16.")
    trust_remote_code: bool = option(False, "Let the models and their tokenizers run their own code.")

    def __post_init__(self) -> None:
        for name in ("model", "dataset_name"):
            if not getattr(self, name):
                raise ValueError(f"--{name} is required")
        if str(self.teacher).lstrip().startswith("{"):
            raise ValueError("--teacher takes one teacher. Score the rows of each by themselves")
        self.check_context_options()
        if self.teacher is None:
            refuse_without(self, "a --teacher", ["teacher_system_prompt", "teacher_prompt_template"])
        super().__post_init__()


def main(argv: Sequence[str]) -> None:
    (args,) = parse(argv, "eval", EvalArguments)
    args.prompt_rules = args.prompt_rules._replace(judged_column=args.answer_column)
    records = {name: found for name in args.model if (found := record_of(name, {}))}
    args.image_folder = args.image_folder or folder_of(args.dataset_name)
    names = [*args.model, *filter(None, [args.teacher])]
    rows, are_unseen = _open_rows(args, records)
    if {upgrade_record(record)["settings"]["defaults"] for record in records.values()} != {"trl"}:
        args.prompt_rules = prompt_rules(
            load_tokenizer(name, trust_remote_code=args.trust_remote_code) for name in names
        )._replace(judged_column=args.answer_column)
    if records and all(map(reads_raw_prompts, records.values())):
        args.prompt_rules = args.prompt_rules._replace(is_chat=False)
    rows, examples = _read(rows, args)
    comparison = prepare_comparison(rows, examples, args, args.max_answers)
    if not are_unseen:
        comparison.caveats.append(TRAINED_ON)
    completed = [row for row, example in zip(rows, examples, strict=True) if example.completion]
    if not (completed or comparison.rows):
        raise ValueError("nothing to score: give rows with completions, an --answer_column or a --teacher")
    has_images = any(example.images for example in examples)
    if comparison.rows and all(each is None for each in comparison.references):
        _check_without_references(args, has_images)
    _check_writable(Path(args.output_dir or _FOLDERS).expanduser())
    try:
        _run_models(names, comparison, completed, args, has_images)
    except FunctionError as error:
        if not PartialState().is_main_process:
            raise
        raise FunctionError(f"{error}\nThe answers so far are in {_save(comparison, args)}") from error
    if not PartialState().is_main_process:
        return
    folder = _save(comparison, args)
    # Scripts read a single model's scores from standard output.
    prints_json = args.json or len(names) == 1
    shown = examples_text(comparison, shutil.get_terminal_size().columns)
    said = f"Wrote the report and the answers to {folder}\n{shown}\n\n{table_text(comparison)}"
    print(said, file=sys.stderr if prints_json else sys.stdout)
    if prints_json:
        scores = comparison.results[0].metrics if len(names) == 1 else comparison.as_json()
        print(json.dumps({"rows": len(rows), **scores}))


def _open_rows(args: EvalArguments, records: dict[str, Record]) -> tuple[list[Any], bool]:
    """Returns the rows to score, and False if a student was trained on all of them."""
    split = args.dataset_test_split
    if args.dataset_test_size and split == EvalArguments.dataset_test_split:
        split = "train"
    splits = open_splits(str(args.dataset_name), args.dataset_config, False, split)
    if split == EvalArguments.dataset_test_split and split not in splits:
        # As in `gold train`.
        split = judging_split(splits) or split
    rows = pick_split(splits, split, "dataset_test_split")
    are_unseen = are_apart = True
    adopt_reading(args, records, rows)
    if split != "train" and "train" in splits and records and args.dataset_test_size is None:
        rows, are_apart = untrained_rows(rows, splits["train"], args)
    if args.dataset_test_size != 0:
        rows, are_unseen = unseen_rows(rows, args, args.dataset_test_size, records)
        if are_unseen and are_apart and args.dataset_test_size is None:
            rows = without_trained_prompts(rows, args, records)
    return list(map(without_scores, rows)), are_unseen and are_apart


def _check_without_references(args: EvalArguments, has_images: bool) -> None:
    """For rows with no right answers, whose references are then the teacher's."""
    if args.teacher is None:
        if any(":" not in name for names in args.scorers or () for name in names.split(",")):
            raise ValueError(
                "the rows have no answers to score against: give an --answer_column or a --teacher"
            )
    elif has_images and not args.use_privileged_context:
        options = {"trust_remote_code": args.trust_remote_code}
        tokenizer = load_tokenizer(args.teacher, **options)
        if find_processor(args.teacher, None, tokenizer, options, None) is None:
            raise ValueError(
                f"{args.teacher} reads only text, so its answers about images cannot be the references. "
                "Give an --answer_column, or give it captions with --use_privileged_context"
            )


def _read(rows: list[Any], args: EvalArguments) -> tuple[list[Any], list[Example]]:
    """Returns the usable rows and their examples. As in training, a warning counts the others."""
    kept, examples, faults = [], [], []
    for index, row in enumerate(downloading_ahead(rows, args)):
        try:
            example = read_row(row, args)
            for image in example.images:
                open_image(image, args)
        except RefusedRowError as error:
            raise ValueError(f"row {index}: {error}") from None
        except ValueError as error:
            faults.append(f"row {index}: {error}")
        else:
            kept.append(row)
            examples.append(example)
    if faults:
        message = f"{len(faults):,} of {len(rows):,} rows cannot be scored, such as {faults[0]}"
        if len(faults) > len(kept):
            raise ValueError(message)
        warnings.warn(message, stacklevel=1)
    return kept, examples


def _run_models(
    names: list[str], comparison: Comparison, completed: list[Any], args: EvalArguments, has_images: bool
) -> None:
    """One at a time, except that the last student stays beside its teacher."""
    student, has_references = None, any(each is not None for each in comparison.references)
    for number, (name, label) in enumerate(zip(names, _labels(names), strict=True), 1 - len(names)):
        loaded = Loaded(name, args, [*comparison.rows, *completed], bool(comparison.rows), has_images)
        comparison.has_teacher = number == 0 and args.teacher is not None
        role = "teacher" if comparison.has_teacher else "student"
        metrics = (
            text_metrics(
                loaded.model,
                loaded.collator,
                loaded.collator.aligner.student,
                loaded.in_windows(completed),
                args.batch_size,
                role,
            )
            if completed
            else {}
        )
        comparison.results.append(ModelResult(label, loaded.answer(label, comparison.rows, role), metrics))
        # At once, so that a scorer fails before the other models have run. The teacher's answers come last.
        if has_references or args.teacher is None or comparison.has_teacher:
            comparison.score(args)
        if student is not None:
            comparison.marked, answers = comparison.results[-2].name, comparison.results[-2].answers
            comparison.places = student.disagreements(loaded, comparison.rows[:SHOWN_ROWS], answers)
        student = loaded if number == -1 and args.teacher is not None else None
        del loaded


def _labels(names: list[str]) -> list[str]:
    """The shortest ends of the names that tell them apart."""
    for parts in range(1, 5):
        labels = ["/".join(Path(name).parts[-parts:]) or name for name in names]
        if len(set(labels)) == len(names):
            return labels
    return [f"{number}: {Path(name).name}" for number, name in enumerate(names, 1)]


def _check_writable(folder: Path) -> None:
    """Raises now for a folder that could not take the results after all the models have run."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise ValueError(f"output_dir is a file, or lies under one: {existing}")
    if not os.access(existing, os.W_OK):
        raise PermissionError(f"cannot write the results to {existing}: choose another --output_dir")


def _save(comparison: Comparison, args: EvalArguments) -> Path:
    """Writes the page and the answers, and returns their folder. Earlier ones there are moved aside."""
    folder = Path(args.output_dir).expanduser() if args.output_dir else _new_folder(Path(_FOLDERS))
    page, answers = folder / EVAL_REPORT, folder / EVAL_ANSWERS
    earlier = [path for path in (page, answers) if path.exists()]
    if earlier:
        place = _new_folder(folder / _EARLIER)
        for path in earlier:
            path.rename(place / path.name)
        print(f"Moved the earlier results in {folder} to {place}", file=sys.stderr)
    write_report(page, answers, f"Scores on {Path(str(args.dataset_name)).name}", comparison)
    return folder


def _new_folder(parent: Path) -> Path:
    """Makes the first of `parent`/1, `parent`/2 and so on that no other command has made."""
    number = 1
    while True:
        try:
            (parent / str(number)).mkdir(parents=True)
            return parent / str(number)
        except FileExistsError:
            number += 1
