"""What `gold train` and `gold check` make of their flags: the options, the splits and the baseline."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from gold.cli.arguments import DataArguments, FunctionArguments, ModelArguments, parse
from gold.cli.joining import open_joined_splits
from gold.cli.splits import judging_rows, with_answers, without_shared_prompts
from gold.config import GOLDConfig
from gold.data.holdout import HeldOut, Subset
from gold.data.sources import folder_of, pick_split
from gold.data.store import find_tokenizer
from gold.data.stored import read_manifest
from gold.evaluation.baseline import (
    baseline_options,
    check_models_stay,
    own_prompts,
)
from gold.evaluation.options import JudgingOptions
from gold.models.precision.dtypes import compute_dtype
from gold.options.fields import changed, option
from gold.options.teachers import NAME
from gold.teachers.resolve import named_stores
from gold.training.build import Builder
from gold.training.parts import RunParts
from gold.training.run import checkpoints, record
from gold.training.run.folder import check_log_is_golds, follow
from gold.training.run.resuming import wanted_checkpoint
from gold.training.run_data import find_store
from gold.training.trainer import GOLDTrainer
from gold.types import RowSource


@dataclass
class BaselineArguments:
    baseline: bool = option(False, "Also fine-tune the student on the same rows, and compare the two.")


class Job(NamedTuple):
    args: GOLDConfig
    student: str
    train_dataset: Any
    eval_dataset: Any
    peft_config: Any
    judging: JudgingOptions
    functions: dict[str, Any]
    other_splits: list[RowSource]
    """All but the training split."""
    has_baseline: bool

    def as_baseline(self, run: Builder, steps: int | None = None) -> "Job":
        """`run` has built this job, and `steps` is its length, once that is known."""
        args = baseline_options(self.args, run, isinstance(self.train_dataset, IterableDataset), steps)
        return self._replace(
            args=args,
            student=follow(self.student, Path(self.args.output_dir)) if steps else self.student,
            train_dataset=own_prompts(self.train_dataset),
            judging=replace(self.judging, judge=None),
            functions={},
        )

    def judged_on(self, held_out: HeldOut, rows: RowSource) -> "Job":
        """Returns the job with another run's `held_out` prompts, whose rows are `rows`."""
        args, numbers = copy.copy(self.args), held_out.numbers_in(self.train_dataset)
        args.dataset_test_size = 0
        others = [number for number in range(len(self.train_dataset)) if number not in numbers]
        return self._replace(args=args, train_dataset=Subset(self.train_dataset, others), eval_dataset=rows)

    def as_resumed(self) -> "Job":
        """Returns the job with the run's baseline, and with its models where that run has moved them."""
        args, folder = self.args, Path(self.args.output_dir)
        teachers = args.teacher_entries
        if teachers:
            args.teacher_model_name_or_path = {id: _followed(each, folder) for id, each in teachers.items()}
        else:
            args.teacher_model_name_or_path = _followed(args.teacher_model_name_or_path, folder)
        earlier = record.read_if_whole(folder) or {}
        has_baseline = self.has_baseline or "baseline" in earlier.get("functions", ())
        return self._replace(student=follow(self.student, folder), has_baseline=has_baseline)

    def builder(self) -> Builder:
        """Returns what builds a run on the job's models and rows, without loading any weights."""
        rows, config = (self.train_dataset, self.eval_dataset), self.peft_config
        return Builder(
            self.args, self.student, None, *rows, peft_config=config, weights=False, **self.functions
        )

    def trainer(self) -> GOLDTrainer:
        trainer = GOLDTrainer(
            self.student,
            args=self.args,
            train_dataset=self.train_dataset,
            eval_dataset=self.eval_dataset,
            peft_config=copy.deepcopy(self.peft_config),
            **self.functions,
        )
        trainer._run.other_splits = self.other_splits
        return trainer


def _followed(teacher: Any, folder: Path) -> Any:
    """Applies `follow` to a teacher's name, or to the name among its options."""
    if isinstance(teacher, Mapping) and NAME in teacher:
        return {**teacher, NAME: _followed(teacher[NAME], folder)}
    return follow(teacher, folder) if isinstance(teacher, str) and "://" not in teacher else teacher


def read_job(argv: Sequence[str], command: str) -> Job:
    classes = ModelArguments, DataArguments, JudgingOptions, BaselineArguments, FunctionArguments, GOLDConfig
    model, data, judging, baseline, functions, args = parse(argv, command, *classes)
    for name, value in (
        ("model_name_or_path", model.model_name_or_path),
        ("dataset_name", data.dataset_name or named_stores(args) or None),
    ):
        if value is None:
            raise ValueError(f"--{name} is required")
    if not args.do_train or args.do_predict:
        flag = "--do_predict" if args.do_predict else "--do_train false"
        raise ValueError(f"{flag} is not supported: to score a model without training it, use gold eval")
    _check_output_dir(Path(args.output_dir))
    if changed(model, ["lora_dropout"]) and model.lora_dropout and args.disable_dropout:
        warnings.warn("lora_dropout does nothing unless disable_dropout is false", stacklevel=1)
    args.prompt_rules = args.prompt_rules._replace(judged_column=judging.answer_column)
    resumed = _resumed_record(args)
    args.may_choose_bf16_on_cpu = resumed is None or bool(resumed["settings"]["bf16"])
    student_options = model.student_options(compute_dtype(args) or torch.float32)
    args.model_init_kwargs = {**student_options, **args._mapping("model_init_kwargs")}
    if args.teacher_model_name_or_path is not None and args.teacher_model_server_url is None:
        args.teacher_model_init_kwargs = {
            **model.shared_options(),
            **args._mapping("teacher_model_init_kwargs"),
        }
        if args.teacher_entries:
            entries = args.teacher_entries.items()
            args.teacher_model_name_or_path = {id: _with_shared_options(own, model) for id, own in entries}

    splits = open_joined_splits(data, args)
    train_dataset = pick_split(splits, data.dataset_train_split, "dataset_train_split")
    if not (
        args.teacher_model_name_or_path or args.teacher_tokenizer_name_or_path or args.teacher_model_kind
    ) and find_store(train_dataset, "train_dataset"):
        args.teacher_tokenizer_name_or_path = find_tokenizer(str(data.dataset_name))
    manifest = read_manifest(Path(data.dataset_name or "").expanduser())
    has_one_teacher = args.teacher_entries is None and (
        args.teacher_model_name_or_path or args.teacher_model_server_url
    )
    if manifest and has_one_teacher:
        # The rows of older stores do not say this themselves.
        args.adopt_teacher_context(manifest["settings"])
    args.image_folder = args.image_folder or folder_of(data.dataset_name)
    needs_answers = not (
        judging.answer_column or judging.has_own_scorer or judging.judge or functions.reward_funcs
    )
    defaults = args.defaults or (resumed and record.upgrade_record(resumed)["settings"]["defaults"])
    test_splits = with_answers(splits, data, args) if needs_answers and defaults != "trl" else splits
    eval_dataset = judging_rows(test_splits, data, args)
    # With an environment, rows that have one prompt are still different tasks. The trainer compares those.
    if eval_dataset is not None and not functions.environment_factory:
        train_dataset, eval_dataset = without_shared_prompts(train_dataset, eval_dataset, args)
    return Job(
        args,
        model.model_name_or_path,
        train_dataset,
        eval_dataset,
        model.peft_config(),
        judging,
        vars(functions),
        [rows for name, rows in splits.items() if name != data.dataset_train_split],
        baseline.baseline,
    )


def _resumed_record(args: GOLDConfig) -> record.Record | None:
    """The trainer reads a checkpoint's record only once it has its rows, and has rounded the teachers."""
    wanted = wanted_checkpoint(args.resume_from_checkpoint)
    if not wanted:
        return None
    found = checkpoints.listed(Path(args.output_dir)) if wanted is True else [Path(wanted).expanduser()]
    return next(filter(None, map(record.read_if_whole, reversed(found))), None)


def _with_shared_options(entry: Any, model: ModelArguments) -> Any:
    """A teacher's own arguments replace the run's, but not flags such as --dtype, which all models share."""
    name = "teacher_model_init_kwargs"
    own = entry.get(name) if isinstance(entry, Mapping) else None
    return {**entry, name: {**model.shared_options(), **own}} if isinstance(own, Mapping) else entry


def _check_output_dir(folder: Path) -> None:
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise ValueError(f"output_dir is a file, or lies under one: {folder}")
    if read_manifest(folder):
        raise ValueError(f"output_dir is a store, {folder}. Give the student a folder of its own")
    check_log_is_golds(folder)


def check_held_out(parts: RunParts, args: GOLDConfig, job: Job) -> None:
    """Refuses the flags that need held-out rows in a run that has none, and rows that cannot judge it."""
    judging = job.judging
    given = changed(judging, [entry.name for entry in fields(judging)])
    given = [name for name in given if getattr(judging, name) != 0]
    given += [name for name in ("do_eval", "eval_on_start") if getattr(args, name)]
    given += ["baseline"] * job.has_baseline
    if given and parts.eval_dataset is None:
        raise ValueError(f"--{given[0]} needs held-out rows: give a test split, or set --dataset_test_size")
    if job.eval_dataset is not None and args.defaults != "trl":
        _check_teacher_can_give_references(parts, args, job)


def _check_teacher_can_give_references(parts: RunParts, args: GOLDConfig, job: Job) -> None:
    """Where nothing else judges the test rows, the teacher's answers do, so it must know their matter."""
    judging, rows = job.judging, parts.datasets.scan(parts.eval_dataset, "eval_dataset")
    if rows.completions or judging.has_own_scorer or judging.answer_column or judging.judge or parts.rewards:
        return
    if any(rows.uncaptioned[id] for id in parts.datasets.blind_teachers):
        raise ValueError(
            "the test rows have no answers, and the teacher reads only text, so its answers about their "
            "images cannot be the references. Give them answers, or captions with --use_privileged_context"
        )
    is_own_teacher = all(spec.is_the_model_of(job.student) for spec in parts.teachers.specs)
    if parts.teaching.held_out_rows_lack_context and is_own_teacher and not args.teacher_system_prompt:
        raise ValueError(
            f"the test rows have no answers and no {args.privileged_context_column!r}, so the student "
            "would be judged against itself as it was before training. Give them one or the other"
        )


def check_baseline(job: Job, run: Builder) -> None:
    """Raises now if the baseline could not be trained after the `run`."""
    if job.functions["tools"] or job.functions["environment_factory"]:
        raise ValueError("--baseline cannot be used with tools: fine-tuning has no answers that call them")
    with warnings.catch_warnings():
        # The run itself has given them.
        warnings.simplefilter("ignore")
        try:
            check_models_stay(job.student, job.args)
            scan = job.as_baseline(run).builder().build().training
        except ValueError as error:
            raise ValueError(f"--baseline: {error}") from error
    if scan and 0 < scan.added < len(scan.usable):
        raise ValueError("--baseline cannot leave a store's added prompts out of a stream: do not stream it")
