"""Reads a run's rows: holds some out, checks the others, and chooses the recipe that suits them."""

from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from gold.config import GOLDConfig
from gold.data.holdout import HeldOut
from gold.data.lineage import Seen
from gold.data.messages import typed_rows
from gold.data.rows import are_mostly_open_chats, prompt_rules
from gold.data.scan import STREAM_PREVIEW, Scan, preview, refuse_prompts_without_input
from gold.data.stored import SCORE_COLUMNS, TEACHER_COLUMN, TeacherInfo, is_stored, read_teacher
from gold.data.validators import RowValidator
from gold.models.collectives import on_main_process
from gold.options.data import PromptRules
from gold.rollout.rewards import Rewards
from gold.rollout.tools import Toolbox
from gold.teachers.resolve import Teachers
from gold.training.assigned import FirstRows
from gold.training.defaults.choices import Choices
from gold.training.defaults.recipe import (
    Means,
    choose_recipe,
    describe_reading,
)
from gold.training.defaults.schedule import choose_held_out
from gold.training.loaders import Datasets
from gold.training.preflight import (
    check_rewards,
    check_rows,
    check_teachers_rows,
    check_tools,
    check_variation,
)
from gold.types import RowSource


class RunData(NamedTuple):
    datasets: Datasets
    training: Scan | None
    eval_dataset: Any
    scans: list[Scan]
    """Of the training rows, and of each evaluation set."""
    varies_prompts: bool

    @property
    def lacks_answers(self) -> bool:
        return self.varies_prompts or any(scan.unanswered for scan in self.scans)


class DataReader:
    """Has the rows that a run was given, and reads them once for each time that the run is built."""

    def __init__(
        self,
        args: GOLDConfig,
        train_dataset: RowSource | None,
        eval_dataset: Any,
        teachers: Teachers,
        tokenizer: Any,
        *,
        rewards: Rewards,
        toolbox: Toolbox,
        has_own_collator: bool,
        is_healing: bool,
        lineage: list[Seen],
    ) -> None:
        self.args, self.train_dataset, self._eval_dataset = args, train_dataset, eval_dataset
        self._teachers, self._tokenizer = teachers, tokenizer
        self._rewards, self._toolbox = rewards, toolbox
        self._has_own_collator, self._is_healing = has_own_collator, is_healing
        self.lineage = lineage
        """The data that the student has been trained on before."""
        self.first: FirstRows | None = None
        """Set once a user has assigned other rows."""
        self._holdout_version: int | None = None

    @property
    def first_held_out_rows(self) -> Any:
        """Once other rows have been assigned, those that were held out of the first. Otherwise None."""
        return self.first.held_out_rows if self.first else None

    def holds_out_as(self, version: int) -> bool:
        """Whether reading with that way of picking held-out rows would give those of the last reading."""
        return bool(self.first) or self._holdout_version in (None, version)

    def assign(self, train_dataset: RowSource | None, eval_dataset: Any, earlier: Datasets) -> None:
        """Takes other rows. The prompts that were held out of the `earlier` ones stay so."""
        self.first = self.first or FirstRows.of(earlier, self.args.dataset_test_size)
        self.train_dataset, self._eval_dataset = train_dataset, eval_dataset

    def read(self, choices: Choices, holdout_version: int) -> RunData:
        """Scans the rows, holds some out, and chooses the recipe."""
        args, teachers, rows = self.args, self._teachers, self.train_dataset
        self._choose_how_to_read_prompts(choices)
        held_out, eval_dataset = self._hold_out(choices, holdout_version)
        validator = self._validator()
        datasets = Datasets(args, validator, self._has_own_collator, self.lineage)
        datasets.held_out, self._holdout_version = held_out, holdout_version if held_out else None
        if held_out:
            datasets.held_out_rows = self.first.held_out_rows if self.first else eval_dataset
        datasets.has_episodes = self._toolbox.has_environments
        skipped = held_out.numbers if held_out else ()
        training = None if rows is None else datasets.scan(rows, "train_dataset", skipped)
        has_readers = validator.reads_other_columns or self._has_own_collator
        may_lack_input = bool(training and (training.unanswered or training.has_few_prompts))
        if rows is not None and may_lack_input and args.prompt_rules.is_strict and not has_readers:
            judged = args.prompt_rules.judged_column
            refuse_prompts_without_input(preview(rows, "train_dataset"), args, [judged] if judged else [])
        scans = [datasets.scan(each, name) for name, each in by_name(None, eval_dataset).items()]
        datasets.training_source = rows
        for name, each in by_name(None, self._eval_dataset).items():
            if each is not self.first_held_out_rows:
                datasets.find_overlap(each, name)
        scans = [*filter(None, [training]), *scans]

        means = self._means()
        choose_recipe(choices, scans[0] if scans else Scan("no rows"), means)
        validator.can_sample = args.can_sample or args.teacher_fills_in
        check_tools(self._toolbox, args)
        check_rewards(self._rewards, args)
        if training is not None:
            check_rows(training, rows, args)
            check_teachers_rows(teachers.specs, training, means)
            check_variation(args, training, means)
            describe_reading(choices, training)
        return RunData(datasets, training, eval_dataset, scans, bool(args.vary_prompts))

    @property
    def _tokenizers(self) -> list[Any]:
        return [self._tokenizer, *(spec.tokenizer for spec in self._teachers.specs)]

    def _validator(self) -> RowValidator:
        args, teachers = self.args, self._teachers
        may_sample = args.lmbda != 0 or args.seq_kd is not False
        schemas = self._toolbox.schemas if self._toolbox else None
        validator = RowValidator(
            args, may_sample, self._tokenizers, teachers.check_example, teachers.router, schemas
        )
        validator.reads_other_columns = bool(self._rewards or self._toolbox)
        return validator

    def _means(self) -> Means:
        teachers = self._teachers
        return Means(
            teacher_can_write=teachers.can_write and self.args.distillation_weight != 0,
            is_own_teacher=teachers.is_self_teaching,
            has_teacher_context=any(spec.args.has_teacher_context for spec in teachers.specs),
            has_rewards=bool(self._rewards),
            has_tools=bool(self._toolbox),
            has_environments=self._toolbox.has_environments,
            is_stream=isinstance(self.train_dataset, IterableDataset),
            has_own_collator=self._has_own_collator,
            is_healing=self._is_healing,
        )

    def _hold_out(self, choices: Choices, version: int) -> tuple[HeldOut | None, Any]:
        """Returns the training rows that are set aside, and the rows that judge the student."""
        rows, first = self.train_dataset, self.first
        if first is not None:
            choices.insist(dataset_test_size=first.dataset_test_size)
            return first.held_out_of(rows, self.args), self._eval_dataset
        is_stream, has_eval_rows = isinstance(rows, IterableDataset), self._eval_dataset is not None
        if is_stream and not has_eval_rows and self.args.dataset_test_size != 0:
            # Read once for all, since its next pass may have another order.
            rows = on_main_process(partial(list, preview(self.train_dataset, "train_dataset")))
        held_out = choose_held_out(choices, rows, is_stream, has_eval_rows, version, self.lineage)
        return held_out, self._eval_dataset if held_out is None else held_out.of(indexable(rows))

    def _choose_how_to_read_prompts(self, choices: Choices) -> None:
        args, specs = self.args, self._teachers.specs
        rules = PromptRules() if args.defaults == "trl" else prompt_rules(self._tokenizers)
        args.prompt_rules = rules._replace(
            judged_column=args.prompt_rules.judged_column, may_be_blank=self._toolbox.has_environments
        )
        has_teacher = any(spec.source is not None or spec.args.teacher_model_kind for spec in specs)
        if has_teacher and args.seq_kd is None and args.defaults != "trl":
            self._read_open_chats_as_prompts(choices)

    def _read_open_chats_as_prompts(self, choices: Choices) -> None:
        """Has the teacher answer conversations that end on a question, if most of the rows are such."""
        args, rows = self.args, self.train_dataset
        first_rows = () if rows is None else islice(preview(rows, "train_dataset"), STREAM_PREVIEW)
        if are_mostly_open_chats(first_rows, args):
            args.prompt_rules = args.prompt_rules._replace(are_open_chats_prompts=True)
            reason = "most conversations end on the user's turn, so their earlier answers are only read"
            choices.note("prompts", f"{reason}. To teach those instead, set --seq_kd false")


def by_name(train_dataset: Any, eval_dataset: Any) -> dict[str, Any]:
    """The data sets that there are, under the names that messages use."""
    named = {"train_dataset": train_dataset}
    if isinstance(eval_dataset, Mapping):
        named |= {f"eval_dataset[{name!r}]": rows for name, rows in eval_dataset.items()}
    else:
        named["eval_dataset"] = eval_dataset
    return {name: rows for name, rows in named.items() if rows is not None}


def indexable(dataset: RowSource) -> Any:
    """Of a stream, the rows that are scanned."""
    rows = typed_rows(dataset)
    return list(islice(rows, STREAM_PREVIEW)) if isinstance(rows, IterableDataset) else rows


def find_store(rows: RowSource, name: str) -> TeacherInfo | None:
    """Returns the teacher of the first row with scores, or else of the first that a store holds as text."""
    columns = getattr(rows, "column_names", None)
    if isinstance(columns, list) and not {TEACHER_COLUMN, *SCORE_COLUMNS} & set(columns):
        return None
    found = None
    for row in preview(rows, name):
        if is_stored(row):
            teacher = read_teacher(row[TEACHER_COLUMN])
            if teacher.top_k:
                return teacher
            found = found or teacher
        elif isinstance(row, Mapping) and all(row.get(column) for column in SCORE_COLUMNS):
            raise ValueError(
                f"{name} has a store's scores but not its {TEACHER_COLUMN!r}, without which they mean nothing"
            )
    return found
