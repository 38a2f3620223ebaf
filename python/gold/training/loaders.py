"""A run's data sets: each is scanned once, by one process for all, and then fed to a loader."""

import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import filterfalse, islice
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm

from gold.config import GOLDConfig
from gold.data.example import Example, Excerpt
from gold.data.excerpts import Splitter, TurnSplitter
from gold.data.holdout import HeldOut, trained_on
from gold.data.lineage import MOST_JUDGED_KEYS, RECORDED_OF_A_STREAM, Seen, last_keys, seen_in_training
from gold.data.messages import typed_rows
from gold.data.order import RepeatingSampler, RepeatingStream, UsableRows, shuffling_seed
from gold.data.prompt_keys import PromptKeys
from gold.data.rows import read_row, usable_examples
from gold.data.scan import Scan, place, preview, scan_dataset, stable_text
from gold.data.tensors import Tensors, unpad_prompts
from gold.data.validators import RowValidator, StreamValidator
from gold.generation.base import seeded
from gold.models.collectives import as_on_main_process, on_all_processes, on_any_process, on_main_process
from gold.options.data import ColumnOptions
from gold.tokens.vocabulary import Vocabulary
from gold.training.batch import StepBatch
from gold.training.defaults.lengths import MOST_TOKENS
from gold.training.overlap import Overlap, find_overlap
from gold.training.run.signals import shield_workers
from gold.types import RowSource

logger = logging.getLogger(__name__)
_HASHED_DEPTH = 6
_COMPARED_BETWEEN_PROCESSES = 16


def find_held_out(rows: RowSource, held_out: HeldOut, held_out_rows: Any, columns: ColumnOptions) -> set[int]:
    """Returns the numbers of those new training `rows` that would give away one of the `held_out_rows`."""

    def find() -> set[int]:
        with_their_answers = trained_on(preview(rows, "train_dataset"), held_out_rows, columns)
        return held_out.numbers_in(preview(rows, "train_dataset")) | with_their_answers

    return on_main_process(find)


class Datasets:
    def __init__(
        self, args: GOLDConfig, validate: RowValidator, own_collator: bool, lineage: Sequence[Seen]
    ) -> None:
        """`lineage` is the data of the runs that made the student."""
        self._lineage = lineage
        self._args, self.has_own_collator = args, own_collator
        self._validate = validate
        self.scans: list[tuple[Any, int | None, Scan]] = []
        self.splitter: Splitter | None = None
        """Set once `max_length` is known, if long documents are taught in windows."""
        self.turn_splitter: TurnSplitter | None = None
        """Set if the turns of a training row may each become a row."""
        self.is_too_long: Callable[[Example], bool] | None = None
        """Set if some training row has a prompt that is more than a model can read."""
        self.blind_teachers: Collection[str | None] = ()
        """The ids of the teachers that read only text, in a run with images."""
        self.has_episodes = False
        """Whether the rows are for an environment."""
        self.held_out: HeldOut | None = None
        """The training rows that are set aside."""
        self.held_out_rows: Any = None
        self.made: list[Seen] = []
        """The prompts that are written or varied for the run."""
        self._unscored: list[tuple[RowSource, Overlap | None]] = []
        """The user's evaluation sets, newest last, each with any rows that are left out of the scores."""
        self.training_source: RowSource | None = None
        """The rows that evaluation sets are compared with."""
        self._scores_trained_rows = False
        self._scored_prompts: set[str] = set()
        """The keys of those in the user's evaluation sets, if the training rows are a stream."""

    def refuse_images(self, reason: str) -> None:
        self._validate.refusal_of_images = reason

    @property
    def is_judged_on_trained_rows(self) -> bool:
        return self._scores_trained_rows or bool(self.held_out and self.held_out.may_be_trained_on)

    def scan(self, dataset: RowSource, name: str, skipped: Collection[int] = ()) -> Scan:
        """The rows with the numbers in `skipped` are passed over, now and whenever `dataset` is read."""
        found = self.known_scan(dataset)
        if found is None:
            found = self._scan(dataset, name, _size(dataset), skipped)
            self.scans.append((dataset, _version(dataset), found))
        return found

    def training_scan(self, dataset: RowSource) -> Scan:
        """Returns the scan of the training rows. If they change in a run, held-out prompts stay out."""
        skipped: Collection[int] = ()
        if self.known_scan(dataset) is None and self.held_out is not None:
            skipped = find_held_out(dataset, self.held_out, self.held_out_rows, self._args)
        return self.scan(dataset, "train_dataset", skipped)

    def lineage_with(self, scan: Scan | None) -> list[Seen]:
        """Returns the data of the student's earlier runs, and this one's, which has that `scan`."""
        lineage = [*self._lineage, *self.made]
        for dataset, _, found in self.scans:
            if found is scan:
                lineage.append(self._seen(dataset, found)._replace(judged=on_main_process(self._judged_keys)))
        # A resumed run is among its own ancestors.
        return [
            run
            for at, run in enumerate(lineage)
            if all(run.keys != later.keys for later in lineage[at + 1 :])
        ]

    def _seen(self, dataset: RowSource, scan: Scan) -> Seen:
        if scan.seen is None:
            rows = preview(dataset, scan.name, of_a_stream=RECORDED_OF_A_STREAM)
            is_stream = isinstance(dataset, IterableDataset)
            scan.seen = on_main_process(partial(seen_in_training, rows, self._args, self.held_out, is_stream))
        return scan.seen

    def _judged_keys(self) -> list[str]:
        if self._scores_trained_rows:
            return []
        rows = (
            row
            for dataset, found in self._unscored[-1:]
            for number, row in enumerate(preview(dataset, "eval_dataset"))
            if found is None or number not in found.numbers
        )
        return last_keys(islice(rows, MOST_JUDGED_KEYS), self._args)

    def known_scan(self, dataset: RowSource) -> Scan | None:
        """None for rows that have not been scanned, or have changed since."""
        versions = {version: found for known, version, found in reversed(self.scans) if known is dataset}
        # A list's version takes a pass over its rows, which new ones need not have.
        return versions.get(_version(dataset)) if versions else None

    def find_overlap(self, dataset: RowSource, name: str) -> None:
        """Leaves the rows of a user's evaluation set that are trained on out of its scores.

        If all of them are, the user is taken to watch the fit on purpose.
        """
        training_rows, is_known = self.training_source, any(known is dataset for known, _ in self._unscored)
        is_trls = self._args.defaults == "trl"
        if training_rows is None or is_known or (is_trls and isinstance(dataset, IterableDataset)):
            return

        def find() -> Overlap:
            rows = preview(training_rows, "train_dataset")
            if self.held_out is not None:
                rows = filterfalse(self.held_out.has_prompt_of, rows)
            return find_overlap(
                dataset,
                name,
                rows,
                self._args,
                self._lineage,
                trains_on_stream=isinstance(training_rows, IterableDataset),
                has_episodes=self.has_episodes,
            )

        found = on_main_process(find)
        has_unseen = found.other_prompts or not found.numbers.issuperset(self.scan(dataset, name).usable)
        are_left_out = has_unseen and not (is_trls or found.has_start_of_stream)
        self._unscored.append((dataset, found if are_left_out else None))
        if are_left_out:
            self._scored_prompts.update(found.other_prompts or ())
        if found.numbers:
            self._scores_trained_rows |= not are_left_out
            outcome = "they are not scored" if are_left_out else "its scores flatter the student"
            warnings.warn(
                f"{len(found.numbers):,} of the {found.compared:,} rows of {name} have prompts that are "
                f"trained on, such as {place(dataset, name, min(found.numbers))}, so {outcome}",
                stacklevel=2,
            )

    def _scan(self, dataset: RowSource, name: str, size: int | None, skipped: Collection[int] = ()) -> Scan:
        if self._args.world_size > 1:
            _check_is_shared(dataset, name, size, self._args)
        quiet = self._args.disable_tqdm
        return on_main_process(
            lambda: scan_dataset(dataset, name, self._validate, self.has_own_collator, quiet, skipped)
        )

    def find_excerpts(
        self, dataset: RowSource, scan: Scan, is_training: bool
    ) -> dict[int, Sequence[Excerpt]]:
        """Returns the parts of each row that is taught in parts. All processes call this together."""

        def split(splitter: Callable[[Any], Sequence[Excerpt]], numbers: Sequence[int]) -> dict[int, Any]:
            shown = tqdm(numbers, f"Splitting {scan.name}", delay=2, disable=self._args.disable_tqdm)
            rows = typed_rows(dataset)
            found = ((number, splitter(rows[number])) for number in shown)
            return {number: excerpts for number, excerpts in found if excerpts}

        def find() -> dict[int, Sequence[Excerpt]]:
            excerpts: dict[int, Sequence[Excerpt]] = {}
            if self.splitter is not None and self.splitter.may_split(scan.longest_document):
                excerpts |= split(self.splitter, scan.usable)
            # Held-out conversations stay whole, since a student is judged on their last answers.
            if self.turn_splitter is not None and is_training:
                excerpts |= split(self.turn_splitter, scan.several_answers)
            return excerpts

        if scan.excerpts is None:
            scan.excerpts = on_main_process(find)
        return scan.excerpts

    def _fitting(self, dataset: RowSource, scan: Scan) -> Sequence[int]:
        """Leaves out the rows that would lose their prompt's start, which may well be the question."""
        is_too_long, rows = self.is_too_long, typed_rows(dataset)
        if is_too_long is None:
            return scan.usable
        if scan.fitting is None:
            examples = ((number, read_row(rows[number], self._args)) for number in scan.usable)
            long = on_main_process(lambda: {number for number, each in examples if is_too_long(each)})
            scan.fitting = [number for number in scan.usable if number not in long]
            limit = "a model can read"
            remedy = "Shorten them, or have their starts cut with truncation_mode='keep_start'"
            if self._args.max_length == MOST_TOKENS:
                limit = f"{MOST_TOKENS:,} tokens"
                remedy += ". If the models can read more, set a higher max_length"
            fault = f"{len(long):,} of {len(scan.usable):,} rows have a prompt that is more than {limit}"
            if len(long) > len(scan.fitting):
                raise ValueError(f"{fault}. {remedy}")
            if long:
                first = place(dataset, scan.name, min(long))
                warnings.warn(f"{fault}, such as {first}, and are left out. {remedy}", stacklevel=2)
        return scan.fitting

    def training_rows(self, dataset: RowSource, may_share_files: bool = False) -> Any:
        if not isinstance(dataset, IterableDataset):
            scan = self.training_scan(dataset)
            excerpts = self.find_excerpts(dataset, scan, is_training=True)
            return UsableRows(dataset, self._fitting(dataset, scan), excerpts)
        args, known = self._args, self.known_scan(dataset)
        # Data that is all marked as one other split is trained on by intent.
        is_marked_for_training = bool(known and known.split_marks == {"train"} and args.defaults != "trl")
        validate = StreamValidator(self._validate, self.blind_teachers, is_marked_for_training)
        has_whole_groups = args.generation_batch_size is not None
        shares_files = (
            may_share_files and has_whole_groups and getattr(dataset, "num_shards", 1) % args.world_size == 0
        )
        return RepeatingStream(
            dataset,
            args.num_generations,
            shuffling_seed(vars(args), is_stream=True),
            None if self.has_own_collator else validate,
            (args.process_index, args.world_size) if shares_files else (0, 1),
            partial(_judges_the_student, self.held_out, self._scored_prompts, PromptKeys(args)),
            [splitter for splitter in (self.splitter, self.turn_splitter) if splitter is not None],
        )

    def training_order(self, rows: UsableRows) -> RepeatingSampler:
        seed = shuffling_seed(vars(self._args), is_stream=False)
        return RepeatingSampler(len(rows), self._args.num_generations, seed)

    def evaluation_rows(self, dataset: RowSource, keeps_trained_rows: bool = False) -> UsableRows:
        overlap = next((found for known, found in self._unscored if known is dataset), None)
        if isinstance(dataset, IterableDataset):
            # Only rows of a known number can be shared between processes so that each counts once.
            dataset = list(typed_rows(dataset))
            scan = self._scan(dataset, "eval_dataset", len(dataset))
        else:
            scan = self.scan(dataset, "eval_dataset")
        excerpts = self.find_excerpts(dataset, scan, is_training=False)
        # The scan may be that of the training rows, if these are the same.
        whole = set(scan.several_answers)
        unscored = set() if overlap is None or keeps_trained_rows else overlap.numbers_in(dataset, self._args)
        scored = [number for number in scan.usable if number not in unscored]
        return UsableRows(dataset, scored, {n: each for n, each in excerpts.items() if n not in whole})

    def predicted_rows(self, dataset: RowSource) -> UsableRows:
        """Returns every row once and whole, since only its place tells whose prediction is whose."""
        rows = list(typed_rows(dataset)) if isinstance(dataset, IterableDataset) else dataset
        scan = self._scan(rows, "test_dataset", len(rows))
        if scan.unusable:
            raise ValueError(f"predict needs a result for each row, but {scan.report()}")
        return UsableRows(rows, scan.usable)

    def count_filler(self, dataset: RowSource, batch_size: int, accelerator: Accelerator) -> int:
        """Returns how many repeated rows accelerate has added to this process's last batch of an epoch."""
        args = self._args
        evens_out = accelerator.even_batches and not (accelerator.split_batches or args.dataloader_drop_last)
        if args.world_size == 1 or not evens_out or isinstance(dataset, IterableDataset):
            return 0
        rows = len(self.training_rows(dataset)) * args.num_generations
        left_for_all = (rows - 1) % (args.train_batch_size * args.world_size) + 1
        left_for_this = max(left_for_all - args.process_index * args.train_batch_size, 0)
        return max(batch_size - left_for_this, 0)


def _judges_the_student(held_out: HeldOut | None, scored: set[str], keys_of: PromptKeys, row: Any) -> bool:
    """Whether a training stream must pass over `row`: its prompt is held out, or among the `scored` keys."""
    if scored and not scored.isdisjoint(keys_of(row)):
        warnings.warn(
            "later rows of train_dataset have prompts of eval_dataset, and are left out", stacklevel=1
        )
        return True
    return held_out is not None and held_out.has_prompt_of(row)


def _check_is_shared(dataset: RowSource, name: str, size: int | None, columns: ColumnOptions) -> None:
    """Refuses rows that differ by process. The main one picks the held-out rows for all, by their numbers."""

    def first_rows() -> str:
        examples = usable_examples(islice(preview(dataset, name), _COMPARED_BETWEEN_PROCESSES), columns)
        return stable_text([[example.prompt, example.completion] for example in examples])

    sizes = set(gather_object([size]))
    if len(sizes) > 1:
        raise ValueError(f"{name} must be the same in every process, but it has {sizes} rows")
    own = on_all_processes(first_rows)
    if not on_any_process(own != as_on_main_process(own)):
        return
    # Rows that are drawn anew at each reading cannot be compared.
    are_random = on_any_process(own != first_rows())
    if not are_random:
        raise ValueError(
            f"{name} must be the same in every process, but its first rows differ. Give any shuffle or split "
            "a seed, and leave it to gold to deal the rows out"
        )


def _size(dataset: RowSource) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None


def _version(dataset: RowSource) -> int | None:
    """Changes when a data set grows or shrinks, and when a list's rows are replaced, moved or edited."""
    return _content_hash(dataset) if isinstance(dataset, list) else _size(dataset)


def _content_hash(value: object, depth: int = 0) -> int:
    """Of the texts and numbers in rows and their messages. Anything else, such as scores, goes by its id."""
    if isinstance(value, str | int | float):
        return hash(value)
    if isinstance(value, dict) and depth < _HASHED_DEPTH:
        return hash(tuple((name, _content_hash(item, depth + 1)) for name, item in value.items()))
    if isinstance(value, list) and (not depth or (value and isinstance(value[0], dict | str))):
        return hash(tuple(_content_hash(item, depth + 1) for item in value))
    return id(value)


def wrap_dataloader(
    loader: Any, collate: Callable[[Any], StepBatch] | None, align: Callable[[StepBatch], None]
) -> None:
    """Has one of Trainer's loaders make its batches with `collate`, and its workers `align` them too."""
    # Batches are sampled for and aligned on the host, and go to the device only for the loss.
    loader.device = None
    loader = getattr(loader, "base_dataloader", loader)
    stream = getattr(loader.dataset, "dataset", None)
    if isinstance(stream, RepeatingStream) and stream.share[1] > 1:
        # Or else accelerate would deal this process's rows out once more.
        loader.dataset.num_processes, loader.dataset.process_index = 1, 0
    if isinstance(loader.dataset, IterableDataset) and loader.num_workers > 1:
        logger.warning("one worker reads the stream, since several would repeat some of its rows")
        loader.num_workers = 1
    shield_workers(loader)
    if collate is not None:
        # Without workers, aligning had better wait until it is known which rows are sampled for.
        loader.collate_fn = partial(_collate_and_align, collate, align) if loader.num_workers else collate
        loader.pin_memory = False


def _collate_and_align(
    collate: Callable[[Any], StepBatch], align: Callable[[StepBatch], None], rows: Any
) -> StepBatch:
    batch = collate(rows)
    align(batch)
    return batch


class Feed:
    """Takes each step's batches from a loader, and can look at the next step's first."""

    def __init__(
        self, args: GOLDConfig, accelerator: Accelerator, read: Callable[[Tensors], StepBatch]
    ) -> None:
        """`read` makes a `StepBatch` of whatever the loader gives."""
        self._args, self._accelerator, self._read = args, accelerator, read
        self._ahead: tuple[Iterator[Tensors], list[StepBatch], bool] | None = None

    def take(self, loader: Iterator[Tensors], count: int, step: int) -> tuple[list[StepBatch], bool]:
        """Returns the next `count` batches, and whether they end an epoch."""
        ahead, self._ahead = self._ahead, None
        if ahead is not None and ahead[0] is loader:
            return ahead[1:]
        # A loader draws from the global generator, at moments that a resumed run cannot repeat.
        with seeded(self._args.device, self._args.seed, step):
            batches = list(map(self._read, islice(loader, count)))
        return batches, self._accelerator.gradient_state.end_of_dataloader

    def peek(self, loader: Iterator[Tensors], step: int) -> list[StepBatch]:
        """Returns the batches that `take` will give next."""
        batches, ends_epoch = self.take(loader, self._args.gradient_accumulation_steps, step)
        self._ahead = loader, batches, ends_epoch
        return batches


def describe_example(train_dataset: RowSource | None, example: Example) -> str:
    """Names an example's row in an error."""
    if isinstance(example.prompt, str):
        return _describe(train_dataset, example.number, example.prompt)
    # A tool loop has added its calls and their results to the prompt.
    questions = [turn["content"] for turn in example.prompt if turn["role"] == "user"]
    return _describe(train_dataset, example.number, "".join(questions[-1:]))


def describe_row(
    batch: Tensors, student: Vocabulary, train_dataset: RowSource | None, teacher_id: str | None, row: int
) -> str:
    """Names a batch's row in an error.

    It goes by the ids, since a user's collator may have chosen the text.
    """
    number = int(batch["row_number"][row]) if "row_number" in batch else None
    described = _describe(train_dataset, number, student.core.decode(unpad_prompts(batch, "")[row]))
    return described if teacher_id is None else f"{described}, with teacher {teacher_id!r}"


def _describe(train_dataset: RowSource | None, number: int | None, prompt: str) -> str:
    where = (
        "a row" if train_dataset is None or number is None else place(train_dataset, "train_dataset", number)
    )
    return f"{where}, whose prompt ends {prompt[-60:]!r}"
