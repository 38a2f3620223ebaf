"""What `Builder` makes of a run's options, and what it takes from the record of one that is resumed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import GenerationConfig

from gold.data.collator import GOLDCollator
from gold.data.lineage import Seen
from gold.data.scan import (
    Scan,
)
from gold.data.tokenize import ExampleTokenizer
from gold.rollout.rewards import Rewards
from gold.rollout.teacher_answers import Answers
from gold.rollout.tools import Toolbox
from gold.teachers.resolve import Teachers
from gold.tokens.vocabulary import Vocabulary
from gold.training.defaults.agreement import Agreement
from gold.training.defaults.choices import Choices
from gold.training.defaults.memory import Footprint, largest_batch
from gold.training.distiller import Pairing
from gold.training.loaders import Datasets
from gold.training.preflight import (
    DryRun,
)
from gold.training.teaching import Teaching


class Recorded(NamedTuple):
    """What a run chose, which holds again when it is resumed."""

    settings: Mapping[str, Any]
    holdout_version: int
    """The way in which it picked its held-out rows."""
    lineage: list[Seen] | None
    """The data that it has trained on, if that is more than the resuming run knows of."""


class RunParts(NamedTuple):
    """All that a trainer needs for its steps."""

    student: Any
    base_fingerprint: dict[str, Any]
    """Of an adapter's base, before it was rounded."""
    teachers: Teachers
    pairings: list[Pairing]
    collators: list[GOLDCollator]
    """For each teacher. `tokenizer` is made of theirs."""
    tokenizer: ExampleTokenizer
    sampling: dict[int | None, GenerationConfig]
    """By each teacher's index, and under None the student's."""
    first_answers: Answers
    """Those that the teacher wrote while gold chose, and need not write again."""
    datasets: Datasets
    training: Scan | None
    agreement: Agreement | None
    """If the run varies prompts that have answers, and the teacher gives most of those itself."""
    dry_runs: dict[int, DryRun]
    """By each teacher's index. There are none without training rows, or if a user's collator reads them."""
    rewards: Rewards
    toolbox: Toolbox
    eval_dataset: Any
    """The user's, or else the rows that are held out."""
    choices: Choices
    footprint: Footprint
    teaching: Teaching
    steps: int

    @property
    def student_vocabulary(self) -> Vocabulary:
        return self.collators[0].aligner.student

    def peak_memory(self) -> dict[str, float]:
        """Bytes by purpose, for the largest batch that the run is likely to meet."""
        args, tokens = self.footprint.args, None
        rows = args.per_device_train_batch_size
        lengths = [length for tried in self.dry_runs.values() for length in tried.student_lengths]
        if lengths and not (
            args.can_sample or args.vary_prompts or (self.training and self.training.unanswered)
        ):
            tokens = largest_batch(lengths, rows)
        return self.footprint.by_purpose(rows, bool(args.gradient_checkpointing), tokens)
