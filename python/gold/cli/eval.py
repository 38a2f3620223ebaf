"""`gold eval`: bits per byte and exact match for any model."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from accelerate import PartialState

from gold.cli.arguments import parse
from gold.data.collator import GOLDCollator
from gold.data.rows import ColumnOptions, read_row
from gold.data.sources import open_splits, pick_split
from gold.models import setup
from gold.models.backbone import Backbone, head_width
from gold.models.generation import sampling_config
from gold.models.loading import load_model
from gold.options.fields import option, require_at_least, require_one_of
from gold.rollout import answers as evaluation
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import load_tokenizer, tokenizer_source
from gold.training import metrics
from gold.training.distillation_loss import DistillationLoss


@dataclass
class EvalArguments(ColumnOptions):
    model: str | None = option(None, "A hub name, or a folder with a model or an adapter.")
    dataset_name: str | None = option(None, "A hub name, a folder or a file.")
    dataset_config: str | None = option(None, "The configuration of a hub data set.")
    dataset_test_split: str = option("test", "The split to score. A single file is this split.")
    answer_column: str | None = option(None, "Generate greedily, and report exact match against this column.")
    answer_pattern: str | None = option(None, "Compare only the last match of this regular expression.")
    max_length: int = option(1024, "The most tokens of prompt and completion that the model reads.")
    max_completion_length: int = option(128, "The most tokens to generate.")
    batch_size: int = option(8, "Rows at a time.")
    dtype: str = option("float32", "auto, float32, bfloat16 or float16.")
    trust_remote_code: bool = option(False, "Let the model and its tokenizer run their own code.")

    def __post_init__(self) -> None:
        for name in ("model", "dataset_name"):
            if getattr(self, name) is None:
                raise ValueError(f"--{name} is required")
        require_at_least(self, 1, "batch_size")
        require_one_of(self, "dtype", "auto", "float32", "bfloat16", "float16")
        if self.answer_pattern is not None and self.answer_column is None:
            raise ValueError("--answer_pattern needs --answer_column")
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise ValueError(f"--answer_pattern {self.answer_pattern!r} is malformed: {error}") from None


def main(argv: Sequence[str]) -> None:
    (args,) = parse(argv, "gold eval", "Score a model, and print the results as JSON.", EvalArguments)
    splits = open_splits(args.dataset_name, args.dataset_config, False, args.dataset_test_split)
    rows = list(pick_split(splits, args.dataset_test_split, "dataset_test_split"))
    examples = [_checked(row, index, args) for index, row in enumerate(rows)]
    completed = [row for row, example in zip(rows, examples, strict=True) if example.completion]
    if not rows or not (completed or args.answer_column):
        raise ValueError("nothing to score: give rows with completions, or an --answer_column")

    options = {"trust_remote_code": args.trust_remote_code}
    tokenizer = load_tokenizer(tokenizer_source(args.model), **options)
    model = load_model(args.model, "model", {"dtype": args.dtype, **options}).to(PartialState().device).eval()
    body = Backbone(model, "model")
    stop_ids = setup.stop_ids(model, head_width(model))
    aligner = Aligner(tokenizer, tokenizer, student_stop_ids=stop_ids, student_head_width=head_width(model))
    collator = GOLDCollator(
        aligner,
        max_length=setup.usable_length(
            args.max_length, args.max_completion_length if args.answer_column else 0, model
        ),
        max_completion_length=args.max_completion_length,
        **{entry.name: getattr(args, entry.name) for entry in fields(ColumnOptions)},
    )
    results: dict[str, float] = {"rows": len(rows)}
    if completed:
        results |= _text_metrics(model, body, collator, completed, args.batch_size)
    if args.answer_column:
        sampling = sampling_config(aligner.student, collator.max_completion_length)
        answers = evaluation.answer(model, rows, collator, sampling, args.batch_size)
        matches = [
            _agree(text, row[args.answer_column], args.answer_pattern)
            for text, row in zip(answers, rows, strict=True)
        ]
        results["exact_match"] = sum(matches) / len(rows)
    print(json.dumps(results))


def _checked(row: dict[str, Any], index: int, args: EvalArguments) -> Any:
    try:
        if args.answer_column is not None and row.get(args.answer_column) is None:
            raise ValueError(f"there is no {args.answer_column!r}; the columns are {list(row)}")
        return read_row(row, args)
    except ValueError as error:
        raise ValueError(f"row {index}: {error}") from None


@torch.no_grad()
def _text_metrics(
    model: Any, body: Backbone, collator: GOLDCollator, rows: list[Any], batch_size: int
) -> dict[str, float]:
    """Scores the model against itself, so that these are the very numbers that training reports."""
    loss, meter = DistillationLoss(collator.aligner), metrics.Meter(model.device)
    for start in range(0, len(rows), batch_size):
        batch = {
            key: values.to(model.device) for key, values in collator(rows[start : start + batch_size]).items()
        }
        batch["teacher_labels"] = batch["labels"]
        states = body.states(model, batch["input_ids"], batch["attention_mask"])
        result = loss._score(states, states, batch, (body.head, body.head), None)
        meter.add(metrics.row_sums(result, batch, collator.aligner))
    summary = metrics.summarise(meter.totals, loss, meter.seconds)
    return {name: summary[name] for name in ("bits_per_byte", "truncation_rate") if name in summary}


def _agree(completion: str, expected: Any, pattern: str | None) -> bool:
    # One decimal in a column makes floats of its whole numbers.
    expected = str(
        int(expected) if isinstance(expected, float) and expected.is_integer() else expected
    ).strip()
    if pattern is None:
        return completion.strip() == expected
    ours, theirs = ([match[0] for match in re.finditer(pattern, text)] for text in (completion, expected))
    return ours[-1:] == (theirs[-1:] or [expected])
