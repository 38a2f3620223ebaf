"""`gold.evaluate`, which `gold eval` calls: models side by side on held-out rows."""

import os
import shutil
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from accelerate import PartialState

from gold import _core
from gold.data.context import for_teacher
from gold.data.example import Example
from gold.data.images import open_image, unread_image_columns
from gold.data.layout import why_prompts_lack_their_input
from gold.data.lineage import with_fitted_data
from gold.data.messages import RefusedRowError, typed_rows
from gold.data.rows import downloading_ahead, prompt_rules, read_row, report_faulty_rows
from gold.data.scan import check_completion_field
from gold.data.sources import folder_of, open_splits, pick_split
from gold.data.split_names import judging_split
from gold.disk import check_writable
from gold.evaluation.comparison import TRAINED_ON, ModelResult, prepare_comparison
from gold.evaluation.drafts import acceptance
from gold.evaluation.held_out import (
    adopt_reading,
    as_on_these_rows,
    marked_for_testing,
    processor_kwargs_in_runs,
    reads_raw_prompts,
    teachers_head_start,
    unseen_rows,
    untrained_rows,
    without_trained_prompts,
)
from gold.evaluation.models import Loaded, ReadingOptions
from gold.evaluation.options import ACCEPTANCE, JudgingOptions
from gold.evaluation.pairwise import PairwiseJudge
from gold.evaluation.report import SHOWN_ROWS, Report
from gold.evaluation.scorers import means
from gold.evaluation.served import USUAL_TIMEOUT, ServedModel, is_served
from gold.generate.tasks import checksum
from gold.models.collectives import is_launched_on_cpus
from gold.models.derived import Derived
from gold.models.vision import find_processor, refuse_unread_images
from gold.options.fields import NonNegative, Positive, option, refuse_without, switch
from gold.quiet import without_unasked_messages
from gold.rollout.answers import without_scores
from gold.tokens.adapters import last_record
from gold.tokens.vocabulary import load_tokenizer
from gold.training.run.record import Record, upgrade_record
from gold.types import RowSource

Name = str | os.PathLike[str]
# A push to the hub leaves out names that begin with an underscore.
_UNFINISHED = "_unfinished"
_LONGEST_LIST = 64


@dataclass
class EvalOptions(JudgingOptions, ReadingOptions):
    model: list[str] | None = option(
        None, "Hub names, folders or chat servers' addresses. The others are compared with the first."
    )
    teacher: str | None = option(None, "The model to measure the gap to.")
    use_privileged_context: bool = switch("Show only the teacher a column. Unset: as in training.")
    dataset_name: str | None = option(None, "A hub name, a folder or a file.")
    dataset_config: str | None = option(None, "The configuration of a hub data set.")
    dataset_test_split: str | None = option(
        None, "The split to score. Unset: test, or train for dataset_test_size."
    )
    dataset_test_size: NonNegative | None = option(
        None, "Score the rows that this holds out in gold train. 0: all."
    )
    server_timeout: Positive = option(
        USUAL_TIMEOUT, "Seconds to wait for a server's answer, retries included."
    )

    def __post_init__(self) -> None:
        if not self.model:
            raise ValueError("--model is required")
        if str(self.teacher).lstrip().startswith("{"):
            raise ValueError("--teacher takes one teacher. Score the rows of each by themselves")
        self.check_context_options()
        if self.teacher is None:
            refuse_without(self, "a --teacher", ["teacher_system_prompt", "teacher_prompt_template"])
        if len(self.names) == 1:
            refuse_without(self, "a second model, whose answers it compares with the first's", ["judge"])
        if not any(is_served(str(name)) for name in [*self.names, self.judge]):
            refuse_without(self, "a model on a server", ["server_timeout"])
        super().__post_init__()

    @property
    def names(self) -> list[str]:
        return [*(self.model or ()), *filter(None, [self.teacher])]


def evaluate(
    models: Name | Sequence[Name],
    dataset: Name | RowSource,
    teacher: Name | None = None,
    *,
    output_dir: Name | None = None,
    **options: Any,
) -> Report:
    """Scores `models`, and any `teacher`, on the rows of `dataset` that they were not trained on.

    A model is a hub name, a folder or a chat server's address. `dataset` is a name or a path, or the rows
    themselves. `options` are the other flags of `gold eval`. With `output_dir`, the report is saved there,
    and an evaluation that is stopped keeps its answers.

    >>> rows = [{"question": "What is the capital of France?", "answer": "Paris"}]
    >>> report = evaluate("HuggingFaceTB/SmolLM2-135M-Instruct", rows, scorers=["contains"])
    >>> report.as_json()["models"][0]["contains"]
    1.0
    """
    names = list(models) if isinstance(models, list | tuple) else [models]
    if not all(isinstance(name, str | os.PathLike) for name in [*names, teacher or ""]):
        raise TypeError("a model must be a name, a folder or an address. Save one that is in memory first")
    is_named = isinstance(dataset, str | os.PathLike)
    args = EvalOptions(
        model=list(map(str, names)),
        teacher=None if teacher is None else str(teacher),
        dataset_name=str(dataset) if is_named else None,
        **options,
    )
    with TemporaryDirectory() as scratch, without_unasked_messages():
        folder = Path(output_dir or scratch).expanduser()
        evaluation = Evaluation(args, folder, None if is_named else dataset)
        evaluation.run()
        if output_dir is not None and PartialState().is_main_process:
            evaluation.report.save(folder)
        evaluation.forget_answers()
    return evaluation.report


class Evaluation:
    """Reads the rows and checks the options when it is made. `run` then loads the models."""

    def __init__(self, args: EvalOptions, folder: Path, rows: RowSource | None = None) -> None:
        """`rows` stand in for a `dataset_name`. Answers are kept under `folder` until `forget_answers`."""
        if is_launched_on_cpus():
            PartialState(cpu=True)
        self._args, local = args, [name for name in args.names if not is_served(name)]
        args.prompt_rules = args.prompt_rules._replace(judged_column=args.answer_column)
        records = {
            name: found for name in args.model or () if name in local and (found := last_record(name, {}))
        }
        args.has_one_student = len(args.model or ()) == 1
        args.image_folder = args.image_folder or folder_of(args.dataset_name)
        rows, are_unseen = _open_rows(args, records, rows)
        _choose_prompt_rules(args, records, local)
        rows, examples = _read(rows, args)
        check_completion_field(
            args, any(each.completion is not None for each in examples), rows[0] if rows else ()
        )
        comparison = prepare_comparison(rows, examples, args, args.max_answers)
        if not are_unseen:
            comparison.caveats.append(TRAINED_ON)
        if args.teacher in local and not comparison.is_agreement:
            comparison.caveats += teachers_head_start(args.teacher, rows, args)
        if fault := why_prompts_lack_their_input(examples, args.own_columns):
            warnings.warn(fault, stacklevel=1)
        self._completed = {number: rows[number] for number, each in enumerate(examples) if each.completion}
        if not (self._completed or comparison.rows):
            raise ValueError(
                "nothing to score: give rows with completions, an --answer_column or a --teacher"
            )
        self._has_images = any(example.images for example in examples)
        if not self._has_images:
            unread = {column for example in examples for column in unread_image_columns(example)}
            unread = {column for column in unread if column.strip().lower() not in args.own_columns}
            for name in (name for name in args.model or () if name in local):
                refuse_unread_images(name, {"trust_remote_code": args.trust_remote_code}, unread)
        self._teacher_processor_kwargs = (
            processor_kwargs_in_runs(args.teacher, records) if args.teacher and self._has_images else None
        )
        if comparison.rows and all(each is None for each in comparison.references):
            _check_without_references(args, self._has_images)
        check_writable(folder)

        self._kept = folder / _UNFINISHED / checksum([args.names, args.dataset_name])
        if self._kept.exists() and any(map(is_served, [*args.names, args.judge or ""])):
            warnings.warn(
                "the answers that a server gave before an earlier stop are used again. If it has other "
                "weights by now, repeat the command once it has ended",
                stacklevel=1,
            )
        self._served = {
            name: ServedModel(name, args.max_completion_length, args.server_timeout, self._kept)
            for name in args.names
            if is_served(name)
        }
        for model in self._served.values():
            model.check(comparison.examples)
        self._judge = None
        if args.judge is not None:
            self._judge = PairwiseJudge(
                args.judge, args.trust_remote_code, self._kept, args.server_timeout, args.batch_size
            )
        self._vocabularies: dict[str, _core.Vocabulary] = {}
        """Of the models that have been loaded."""
        self.comparison = comparison
        self.report = Report(f"Scores on {Path(args.dataset_name or 'the given rows').name}", comparison)

    def run(self) -> None:
        """Runs one model at a time, except that the last student stays beside its teacher."""
        args, comparison, student = self._args, self.comparison, None
        has_references = any(each is not None for each in comparison.references)
        labels = _labels([self._served[name].name if is_served(name) else name for name in args.names])
        for number, (name, label) in enumerate(zip(args.names, labels, strict=True), 1 - len(labels)):
            comparison.has_teacher = number == 0 and args.teacher is not None
            loaded = None if is_served(name) else self._load(name, comparison.has_teacher)
            comparison.results.append(
                self._of_loaded(loaded, label) if loaded else self._of_served(name, label)
            )
            # At once, so that a scorer fails early, unless the teacher's answers are the references.
            if has_references or args.teacher is None or comparison.has_teacher:
                comparison.score()
            if student and loaded:
                comparison.marked, answers = comparison.results[-2].name, comparison.results[-2].answers
                comparison.places = student.disagreements(loaded, comparison.rows[:SHOWN_ROWS], answers)
                if self._can_draft_for(loaded, args.names[-2]):
                    self._add_acceptance(comparison.last_student, student, loaded)
            student = loaded if number == -1 and args.teacher is not None else None
            if loaded and comparison.has_teacher:
                # Only now that the last student is gone is there room for the earlier ones, one at a time.
                for earlier, result in zip(args.names[:-2], comparison.results[:-2], strict=True):
                    if self._can_draft_for(loaded, earlier):
                        self._add_acceptance(result, self._load(earlier), loaded)
            del loaded
        if self._judge is not None:
            self._judge.judge(comparison)

    def _can_draft_for(self, teacher: Loaded, name: str) -> bool:
        """Whether that model has the teacher's vocabulary, and there are answers to score it on."""
        if self._has_images or not self.comparison.results[-1].answers or name not in self._vocabularies:
            return False
        return self._vocabularies[name].spells_like(teacher.vocabulary.core)

    def _add_acceptance(self, result: ModelResult, draft: Loaded, teacher: Loaded) -> None:
        rows, answers = self.comparison.rows, self.comparison.results[-1].answers
        result.scores[ACCEPTANCE] = acceptance(draft, teacher, rows, answers)
        result.metrics |= means({ACCEPTANCE: result.scores[ACCEPTANCE]})

    def forget_answers(self) -> None:
        """Removes the answers that were kept in case of a stop."""
        if PartialState().is_main_process:
            shutil.rmtree(self._kept, ignore_errors=True)
            with suppress(OSError):
                self._kept.parent.rmdir()

    def _load(self, name: str, is_teacher: bool = False) -> Loaded:
        asked = self.comparison.rows
        processor_kwargs = self._teacher_processor_kwargs if is_teacher else None
        rows = [*asked, *self._completed.values()]
        loaded = Loaded(name, self._args, rows, bool(asked), self._has_images, processor_kwargs, is_teacher)
        self._vocabularies[name] = loaded.vocabulary.core
        return loaded

    def _of_loaded(self, loaded: Loaded, label: str) -> ModelResult:
        rows, role = self.comparison.rows, "teacher" if self.comparison.has_teacher else "student"
        metrics, found = loaded.read(list(self._completed.values()), role)
        by_row = dict(zip(self._completed, found, strict=True))
        bits = [by_row.get(number, (0, 0)) for number in range(len(self.comparison.prompts))]
        answers = loaded.answer(label, rows, self._kept, role)
        if role == "student":
            # Ids take many times the memory of their text, and only those of the shaded rows are needed.
            answers[SHOWN_ROWS:] = [answer._replace(ids=[]) for answer in answers[SHOWN_ROWS:]]
        return ModelResult(label, answers, metrics, bits, loaded.costs(rows, role))

    def _of_served(self, name: str, label: str) -> ModelResult:
        examples = self.comparison.examples
        if self.comparison.has_teacher:
            examples = [for_teacher(example, self._args) for example in examples]
        answers = self._served[name].answer(examples, f"Answering with {label}", self._args.batch_size)
        self.comparison.caveats += self._served[name].caveats
        empty = sum(not answer.text for answer in answers)
        if empty:
            self.comparison.caveats.append(f'"{label}" refused {empty:,} of them, or gave an empty answer.')
        if self.comparison.has_teacher:
            # Such an answer must not be a reference.
            answers = [
                answer._replace(has_stopped=answer.has_stopped and bool(answer.text)) for answer in answers
            ]
        return ModelResult(label, answers)


def _choose_prompt_rules(args: EvalOptions, records: dict[str, Record], local: list[str]) -> None:
    """Has a bare prompt read as the students' runs read it."""
    if {upgrade_record(record)["settings"]["defaults"] for record in records.values()} != {"trl"}:
        rules = prompt_rules(load_tokenizer(name, trust_remote_code=args.trust_remote_code) for name in local)
        # A server has a chat template of its own.
        is_chat = rules.is_chat or local != args.names
        args.prompt_rules = rules._replace(is_chat=is_chat, judged_column=args.answer_column)
    if records and all(map(reads_raw_prompts, records.values())):
        args.prompt_rules = args.prompt_rules._replace(is_chat=False)


def _open_rows(args: EvalOptions, records: dict[str, Record], given: Any) -> tuple[RowSource, bool]:
    """Returns the rows to score, and False if a student was trained on all of them."""
    split = args.dataset_test_split or ("train" if args.dataset_test_size else "test")
    derived = {name: Derived.find(name, {}) for name in args.model or () if not is_served(name)}
    has_seen_data = bool(records) or any(each and each.fitted_to for each in derived.values())
    if given is None:
        splits = open_splits(str(args.dataset_name), args.dataset_config, False, split)
    else:
        refuse_without(args, "a data set's name", ["dataset_config"])
        splits = dict(given) if isinstance(given, Mapping) else {split: given}
        splits = {name: list(typed_rows(rows)) for name, rows in splits.items()}
    if split == "test" and split not in splits:
        # As in `gold train`.
        split = judging_split(splits) or split
    if split == "test" and list(splits) == ["train"] and has_seen_data:
        # As with a single file, a student's record tells which of these rows it was not trained on.
        split = "train"
    rows = pick_split(splits, split, "dataset_test_split")
    if args.dataset_test_size != 0:
        rows = marked_for_testing(rows)
    are_unseen = are_apart = True
    records = {name: as_on_these_rows(record, rows) for name, record in records.items()}
    adopt_reading(args, records, rows)
    if records:
        args.suit_scorers_to(rows, args)
    if split != "train" and "train" in splits and has_seen_data and args.dataset_test_size is None:
        rows, are_apart = untrained_rows(rows, splits["train"], args)
    if args.dataset_test_size != 0:
        pasts = {
            name: dict(past)
            for name, each in derived.items()
            if (past := with_fitted_data(records.get(name, {}), each))
        }
        rows, are_unseen = unseen_rows(rows, args, args.dataset_test_size, pasts)
        if are_unseen and are_apart:
            rows, are_unseen = without_trained_prompts(rows, args, pasts)
    return rows, are_unseen and are_apart


def _check_without_references(args: EvalOptions, has_images: bool) -> None:
    """For rows with no right answers, whose references are then the teacher's."""
    if args.teacher is None:
        if args.asks_for_references:
            raise ValueError(
                "the rows have no answers to score against: give an --answer_column or a --teacher"
            )
    elif has_images and not is_served(args.teacher) and not args.use_privileged_context:
        options = {"trust_remote_code": args.trust_remote_code}
        tokenizer = load_tokenizer(args.teacher, **options)
        if find_processor(args.teacher, None, tokenizer, options, None) is None:
            raise ValueError(
                f"{args.teacher} reads only text, so its answers about images cannot be the references. "
                "Give an --answer_column, or give it captions with --use_privileged_context"
            )


def _read(rows: RowSource, args: EvalOptions) -> tuple[list[Any], list[Example]]:
    """Returns the usable rows and their examples. As in training, a warning counts the others."""
    kept, examples, faults = [], [], []
    for index, row in enumerate(downloading_ahead(map(without_scores, rows), args)):
        try:
            example = read_row(row, args)
            for image in example.images:
                open_image(image, args)
        except RefusedRowError as error:
            raise ValueError(f"row {index}: {error}") from None
        except ValueError as error:
            faults.append(f"row {index}: {error}")
        else:
            if not args.has_own_scorer:
                row = _without_vectors(row, example.columns | args.own_columns)
                example = replace(example, row=_without_vectors(example.row, example.columns))
            kept.append(row)
            examples.append(example)
    report_faulty_rows(faults, len(kept) + len(faults), "scored")
    return kept, examples


def _without_vectors(row: Mapping[str, Any], read: Collection[str]) -> Mapping[str, Any]:
    """Leaves out unread lists of numbers, such as embeddings, which take many times the memory of text."""

    def is_vector(value: object) -> bool:
        return isinstance(value, list) and len(value) > _LONGEST_LIST and isinstance(value[0], int | float)

    unread = {name for name, value in row.items() if is_vector(value) and name.strip().lower() not in read}
    return {name: value for name, value in row.items() if name not in unread} if unread else row


def _labels(names: list[str]) -> list[str]:
    """The shortest ends of the names that tell them apart."""
    for parts in range(1, 5):
        labels = ["/".join(Path(name).parts[-parts:]) or name for name in names]
        if len(set(labels)) == len(names):
            return labels
    return [f"{number}: {Path(name).name}" for number, name in enumerate(names, 1)]
