"""`gold eval`: bits per byte and exact match for any model."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from torch.nn.functional import cross_entropy

from gold.cli.arguments import parse
from gold.data.batch import IGNORE_INDEX
from gold.data.collator import GOLDCollator
from gold.data.rows import read_row
from gold.data.sources import open_splits, pick_split
from gold.loss.distributions import HeadDistributions
from gold.loss.plan import Tokens
from gold.loss.projections import LogitBuffer, project
from gold.models.backbone import Backbone
from gold.models.generation import sampling_config
from gold.models.loading import load_model
from gold.models.profile import Profile, usable_length
from gold.options.data import ColumnOptions
from gold.options.fields import option, require_at_least, require_one_of
from gold.rollout.answers import answer
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import load_tokenizer, tokenizer_source
from gold.training.metrics import text_sizes

_TOKENS_AT_A_TIME = 256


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
    episodes = [_checked(row, index, args) for index, row in enumerate(rows)]
    completed = [row for row, episode in zip(rows, episodes, strict=True) if episode.completion]
    if not rows or not (completed or args.answer_column):
        raise ValueError("nothing to score: give rows with completions, or an --answer_column")

    options = {"trust_remote_code": args.trust_remote_code}
    tokenizer = load_tokenizer(tokenizer_source(args.model), **options)
    model = load_model(args.model, "model", {"dtype": args.dtype, **options}).to(PartialState().device).eval()
    profile = Profile.of(model)
    aligner = Aligner(
        tokenizer, tokenizer, student_stop_ids=profile.stop_ids, student_head_width=profile.head_width
    )
    collator = GOLDCollator(
        aligner,
        max_length=usable_length(
            args.max_length, args.max_completion_length if args.answer_column else 0, profile
        ),
        max_completion_length=args.max_completion_length,
        **{entry.name: getattr(args, entry.name) for entry in fields(ColumnOptions)},
    )
    results: dict[str, float] = {"rows": len(rows)}
    if completed:
        results |= _text_metrics(model, collator, completed, args.batch_size)
    if args.answer_column:
        sampling = sampling_config(aligner.student, collator.max_completion_length)
        answers = answer(model, rows, collator, sampling, args.batch_size)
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
def _text_metrics(model: Any, collator: GOLDCollator, rows: list[Any], batch_size: int) -> dict[str, float]:
    """As training reports them."""
    backbone, buffer, totals = Backbone(model, "model"), LogitBuffer(), np.zeros(4)
    for start in range(0, len(rows), batch_size):
        batch = collator(rows[start : start + batch_size])
        tokens = Tokens.from_labels(batch["labels"])
        hidden_states = backbone.hidden_states(model, batch["input_ids"], batch["attention_mask"])
        predictions = HeadDistributions(
            hidden_states, tokens.positions, project(backbone.head, buffer, False)
        )
        is_text, sizes = text_sizes(collator.aligner.student, tokens, batch["conversational"].numpy())
        labels = torch.as_tensor(np.where(is_text, tokens.ids, IGNORE_INDEX))
        for first in range(0, len(labels), _TOKENS_AT_A_TIME):
            logits = predictions.logits(chunk := slice(first, first + _TOKENS_AT_A_TIME)).float()
            totals[0] += cross_entropy(logits, labels[chunk].to(logits.device), reduction="sum").item()
        filled = np.diff(tokens.bounds) > 0
        totals[1:] += sizes.sum(), batch["truncated"].numpy()[filled].sum(), filled.sum()
    ratios = {"bits_per_byte": (totals[0] / np.log(2), totals[1]), "truncation_rate": (totals[2], totals[3])}
    return {name: float(above / below) for name, (above, below) in ratios.items() if below}


def _agree(completion: str, expected: Any, pattern: str | None) -> bool:
    # One decimal in a column makes floats of its whole numbers.
    expected = str(expected).strip()
    if re.fullmatch(r"-?\d+\.0", expected) and expected not in completion:
        expected = expected.removesuffix(".0")
    if pattern is None:
        return completion.strip() == expected
    found, wanted = ([match[0] for match in re.finditer(pattern, text)] for text in (completion, expected))
    return found[-1:] == (wanted[-1:] or [expected])
