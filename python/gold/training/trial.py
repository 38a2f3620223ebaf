"""Tokenizes and aligns rows from all over the training data, before any step."""

import math
import warnings
from collections import Counter
from typing import Any, NamedTuple

from gold.data.batch import PREFIXES
from gold.data.collator import GOLDCollator
from gold.data.images import without_images
from gold.data.order import UsableRows
from gold.loss.criterion import Criterion

_ROWS, _BATCH = 1000, 32


class Trial(NamedTuple):
    rows: list[Any]
    lengths: list[list[int]]
    """The student's and the teacher's."""
    totals: Counter[str]


def try_rows(usable: UsableRows, collator: GOLDCollator, criterion: Criterion, teaches_data: bool) -> Trial:
    """Without `teaches_data` every step samples, so it does not matter what the data's answers lose."""
    rows = [usable[position] for position in range(0, len(usable), math.ceil(len(usable) / _ROWS))]
    lengths: list[list[int]] = [[], []]
    counts: Counter[str] = Counter()
    for start in range(0, len(rows), _BATCH):
        batch = collator(rows[start : start + _BATCH])
        for side, prefix in zip(lengths, PREFIXES.values(), strict=True):
            side += batch[f"{prefix}attention_mask"].sum(dim=1).tolist()
        plan = criterion.plan(batch)
        counts["groups"] += len(plan.groups)
        counts["supervised tokens"] += int(plan.taught_tokens.sum())
        counts["completion tokens"] += len(plan.student.ids)
        counts["unread tokens"] += int(batch["unread_tokens"].sum())
        counts["truncated"] += int(batch["truncated"].sum())
    if counts["completion tokens"] and not (counts["groups"] or criterion.options.uld_crossentropy_weight):
        raise ValueError("the two models read no text in common, so there is nothing to learn from")
    counts["completion tokens"] += counts["unread tokens"]
    unread = counts["unread tokens"]
    if unread and teaches_data:
        warnings.warn(
            f"the student's chat template has no place for {unread / counts['completion tokens']:.0%} of the "
            "assistant's tokens, such as the text beside a call or the reasoning of a stored row's earlier "
            "turns, so they are not taught. Set chat_template_path to a template that keeps them",
            stacklevel=2,
        )
    if collator.has_teacher_context and teaches_data:
        _check_context(rows, collator)
    if counts["truncated"] > len(rows) / 2 and teaches_data:
        warnings.warn(
            f"most rows are cut at max_length={collator.max_length}, and so never stop", stacklevel=2
        )
    return Trial(rows, lengths, counts)


def _check_context(rows: list[Any], collator: GOLDCollator) -> None:
    """Warns of conversations that had to stay whole, as in a run with rewards."""
    late = sum(collator._lost_tokens(without_images(collator._read(row)))[1] for row in rows)
    if late:
        warnings.warn(
            f"{late:,} supervised tokens are in earlier turns, which the teacher scores before it has read "
            "its own context. Give each turn a row of its own, or set completion_only_loss",
            stacklevel=3,
        )
