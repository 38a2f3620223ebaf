"""A run's data sets: each is scanned once, by one process for all, and then fed to a loader."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from accelerate.utils import gather_object
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm

from gold.config import GOLDConfig
from gold.data.adapter import collate_with_episodes
from gold.data.batch import Batch, unpad_prompts
from gold.data.cells import typed_rows
from gold.data.collator import GOLDCollator
from gold.data.episode import Excerpt
from gold.data.holdout import HeldOut, trained_on
from gold.data.order import RepeatingSampler, RepeatingStream, UsableRows, without_filler
from gold.data.scan import RowValidator, Scan, place, preview, scan_dataset
from gold.data.turn_rows import TurnSplitter
from gold.data.windows import Splitter
from gold.loss.plan import EpisodeBatch, Plan
from gold.models.collectives import on_main_process
from gold.models.transfer import to_host
from gold.tokens.vocabulary import Vocabulary
from gold.training.run.workers import shield_workers

_AHEAD = "prepared_ahead"
Planner = Callable[[Batch], list[Plan]]


class Datasets:
    def __init__(self, args: GOLDConfig, validate: RowValidator, own_collator: bool) -> None:
        self._args, self._own_collator = args, own_collator
        self._validate = validate
        self.scans: list[tuple[Any, int | None, Scan]] = []
        self.splitter: Splitter | None = None
        """Set once `max_length` is known, if long documents are taught in windows."""
        self.turn_splitter: TurnSplitter | None = None
        """Set if the turns of a training row may each become a row."""
        self.held_out: HeldOut | None = None
        """The training rows that are set aside."""
        self.leaked_rows = 0
        """How many rows of the user's evaluation sets have prompts that are trained on."""

    def refuse_images(self, reason: str) -> None:
        self._validate.refusal_of_images = reason

    def scan(self, dataset: Any, name: str, skipped: Collection[int] = ()) -> Scan:
        """The rows with the numbers in `skipped` are passed over, now and whenever `dataset` is read."""
        size = len(dataset) if hasattr(dataset, "__len__") else None
        for known, known_size, found in self.scans:
            if known is dataset and known_size == size:
                return found
        self.scans.append((dataset, size, self._scan(dataset, name, size, skipped)))
        return self.scans[-1][2]

    def warn_of_overlap(self, dataset: Any, name: str, training_rows: Any) -> None:
        """Says how many rows of a user's evaluation set are trained on. They stay, as the user chose them."""
        if training_rows is None or isinstance(dataset, IterableDataset):
            return
        leaked = on_main_process(
            lambda: trained_on(preview(dataset, name), preview(training_rows, "train_dataset"), self._args)
        )
        self.leaked_rows += len(leaked)
        if leaked:
            warnings.warn(
                f"{len(leaked):,} of the {len(dataset):,} rows of {name} have prompts that are trained on, "
                f"such as {place(dataset, name, min(leaked))}, so its scores flatter the student",
                stacklevel=2,
            )

    def _scan(self, dataset: Any, name: str, size: int | None, skipped: Collection[int] = ()) -> Scan:
        if len(sizes := set(gather_object([size]))) > 1:
            raise ValueError(f"{name} must be the same in every process, but it has {sizes} rows")
        quiet = self._args.disable_tqdm
        return on_main_process(
            lambda: scan_dataset(dataset, name, self._validate, self._own_collator, quiet, skipped)
        )

    def find_excerpts(self, dataset: Any, scan: Scan, is_training: bool) -> dict[int, Sequence[Excerpt]]:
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

    def training_rows(self, dataset: Any, may_share_files: bool = False) -> Any:
        if not isinstance(dataset, IterableDataset):
            scan = self.scan(dataset, "train_dataset")
            return UsableRows(dataset, scan.usable, self.find_excerpts(dataset, scan, is_training=True))
        args, validate = self._args, None if self._own_collator else self._validate
        has_whole_groups = args.generation_batch_size is not None
        shares_files = (
            may_share_files and has_whole_groups and getattr(dataset, "num_shards", 1) % args.world_size == 0
        )
        return RepeatingStream(
            dataset,
            args.num_generations,
            self._seed if args.shuffle_dataset else None,
            validate,
            (args.process_index, args.world_size) if shares_files else (0, 1),
            self.held_out.has_prompt_of if self.held_out else None,
            [splitter for splitter in (self.splitter, self.turn_splitter) if splitter is not None],
        )

    def training_order(self, rows: UsableRows) -> RepeatingSampler:
        shuffled = self._args.shuffle_dataset or self._args.train_sampling_strategy == "random"
        return RepeatingSampler(len(rows), self._args.num_generations, self._seed if shuffled else None)

    def evaluation_rows(self, dataset: Any) -> UsableRows:
        if isinstance(dataset, IterableDataset):
            # Only rows of a known number can be shared between processes so that each counts once.
            dataset = list(typed_rows(dataset))
            scan = self._scan(dataset, "eval_dataset", len(dataset))
        else:
            scan = self.scan(dataset, "eval_dataset")
        excerpts = self.find_excerpts(dataset, scan, is_training=False)
        # The scan may be that of the training rows, if these are the same.
        whole = set(scan.several_answers)
        return UsableRows(dataset, scan.usable, {n: each for n, each in excerpts.items() if n not in whole})

    def without_filler(
        self, batch: EpisodeBatch, dataset: Any, batch_size: int, accelerator: Any
    ) -> EpisodeBatch:
        """An epoch's last `batch` itself, unless accelerate has filled it up."""
        args = self._args
        evens_out = accelerator.even_batches and not (accelerator.split_batches or args.dataloader_drop_last)
        if args.world_size == 1 or not evens_out or isinstance(dataset, IterableDataset):
            return batch
        rows = len(self.training_rows(dataset)) * args.num_generations
        tensors = without_filler(batch.tensors, rows, batch_size, args.process_index, args.world_size)
        return EpisodeBatch(tensors, batch.episodes)

    @property
    def _seed(self) -> int:
        return self._args.seed if self._args.data_seed is None else self._args.data_seed


def equip(loader: Any, collator: GOLDCollator, planner: Planner, is_dispatched: bool) -> None:
    """Has `loader` add each batch's episodes and plans, unless it sends only tensors from one process."""
    # Batches are sampled for and planned on the host, and go to the device only to be scored.
    loader.device = None
    loader = getattr(loader, "base_dataloader", loader)
    stream = getattr(loader.dataset, "dataset", None)
    if isinstance(stream, RepeatingStream) and stream.share[1] > 1:
        # Or else accelerate would deal this process's rows out once more.
        loader.dataset.num_processes, loader.dataset.process_index = 1, 0
    shield_workers(loader)
    collate = loader.collate_fn
    if not (is_dispatched or getattr(collate, "func", None) is _load):
        is_the_runs = getattr(collate, "own", collate) is collator
        # Without workers, planning had better wait until it is known which rows are sampled.
        loader.collate_fn = partial(_load, collate, is_the_runs, planner if loader.num_workers else None)


def _load(collate: Any, is_the_runs: bool, planner: Planner | None, rows: Any) -> Batch:
    batch, episodes = collate_with_episodes(collate, rows) if is_the_runs else (collate(rows), ())
    return {**batch, _AHEAD: EpisodeBatch({}, episodes, planner(batch) if planner else None)}


def unload(batch: Batch) -> EpisodeBatch:
    """Takes back out what a loader added. The tensors are on the host, even from a user's loader."""
    tensors = to_host(batch)
    return replace(tensors.pop(_AHEAD, EpisodeBatch({})), tensors=tensors)


def describe_row(
    batch: Batch, student: Vocabulary, train_dataset: Any, teacher_id: str | None, row: int
) -> str:
    text, where = student.core.decode(unpad_prompts(batch, "")[row]), "a row"
    if train_dataset is not None and "row_number" in batch:
        where = place(train_dataset, "train_dataset", int(batch["row_number"][row]))
    return f"{where}, whose prompt ends {text[-60:]!r}" + (
        "" if teacher_id is None else f", with teacher {teacher_id!r}"
    )
