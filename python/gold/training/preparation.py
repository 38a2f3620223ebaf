"""Everything before the first step, in the order that finds mistakes soonest: tokenizers, data, models."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from gold.config import GOLDConfig
from gold.data.order import UsableRows
from gold.data.scan import STREAM_PREVIEW, RowValidator, Scan, survey
from gold.models import setup
from gold.tokens.chat import plain_template
from gold.training.advice import advise
from gold.training.pair import Pair


class Data:
    """The surveys of a run's data sets, each made once."""

    def __init__(self, args: GOLDConfig, tokenizers: tuple[Any, Any], own_collator: bool) -> None:
        self._args, self._own_collator = args, own_collator
        self._inspector = RowValidator(args, tokenizers)
        self._known: list[tuple[Any, int | None, Scan]] = []

    @property
    def stream_inspector(self) -> RowValidator | None:
        return None if self._own_collator else self._inspector

    @property
    def surveys(self) -> list[Scan]:
        return [found for *_, found in self._known]

    def survey(self, dataset: Any, name: str) -> Scan:
        size = len(dataset) if hasattr(dataset, "__len__") else None
        for known, known_size, found in self._known:
            if known is dataset and known_size == size:
                return found
        found = survey(dataset, name, self._inspector, self._args, self._own_collator)
        self._known.append((dataset, size, found))
        return found

    def evaluation_rows(self, dataset: Any) -> UsableRows:
        if isinstance(dataset, IterableDataset):
            # Only rows of a known number can be shared between processes so that each counts once.
            rows = list(dataset)
            return UsableRows(
                rows, survey(rows, "eval_dataset", self._inspector, self._args, self._own_collator).usable
            )
        return UsableRows(dataset, self.survey(dataset, "eval_dataset").usable)


def prepare(
    args: GOLDConfig,
    student: Any,
    teacher: Any,
    train_dataset: Any,
    eval_dataset: Any,
    *,
    tokenizer: Any = None,
    peft_config: Any = None,
    own_collator: bool = False,
    weights: bool = True,
) -> tuple[Pair, Data]:
    """Without `weights`, named models are built empty from their configurations."""
    teacher = setup.choose_teacher(student, teacher, args)
    tokenizer = setup.student_tokenizer(student, tokenizer, args)
    tokenizers = tokenizer, setup.teacher_tokenizer(student, teacher, tokenizer, args)

    data = Data(args, tokenizers, own_collator)
    training = None if train_dataset is None else data.survey(train_dataset, "train_dataset")
    is_stream = isinstance(train_dataset, IterableDataset)
    is_unseen = (
        is_stream and training is not None and len(training.usable) + training.unusable == STREAM_PREVIEW
    )
    if training is not None and not (training.instructive or is_unseen):
        raise ValueError(
            "train_dataset has nothing to learn from: every completion is empty or has a weight of 0"
        )
    if is_stream and args.max_steps <= 0:
        raise ValueError("a stream has no length, so set max_steps")
    if isinstance(eval_dataset, Mapping):
        for name, rows in eval_dataset.items():
            data.survey(rows, f"eval_dataset[{name!r}]")
    elif eval_dataset is not None:
        data.survey(eval_dataset, "eval_dataset")
    conversational = sum(found.conversations - found.texts for found in data.surveys) >= 0
    if conversational and not tokenizer.chat_template:
        # Saved with the student, so that it is later prompted the way it was trained.
        tokenizer.chat_template = plain_template(tokenizer)

    loaded = setup.load_models(student, teacher, peft_config, args, weights)
    pair = Pair(*loaded, tokenizers, args, conversational)
    if training is not None:
        for message in advise(args, pair.loss, pair.student, training):
            warnings.warn(message, stacklevel=3)
    return pair, data
