"""Metrics as ratios of sums, so that they are exact over any batches and processes."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gold.data.example import Example
from gold.data.tensors import SAMPLER_SCORES, Tensors
from gold.loss.criterion import Criterion, Result, Scored
from gold.loss.plan import Tokens
from gold.models.transfer import to_device
from gold.rollout.tools import FAILURES
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary
from gold.training.distiller import Pairing

_SIDE_SUMS = ("tokens", "matched_mass", "text_bits", "text_bytes")
_POLICY_SUMS = ("terms", "groups", "nll", "student_tokens")
SUMS = (
    *("rows", "stopped", "truncated", "taught_tokens", "agreements", "sampler_gap", "sampler_tokens"),
    *("terms", "divergence", "sorted_distance", "groups", "pairs", "nll", "turn_tokens"),
    *("top_k_mass", "top_k_tokens", "importance", "weighted_tokens", "unscored_bytes"),
    *(f"{role}_{name}" for role in ("student", "teacher") for name in _SIDE_SUMS),
    *(f"on_policy_{name}" for name in _POLICY_SUMS),
)
"""The columns of `row_sums`."""
_OF_DISTILLATION = (
    *("distillation_loss", "supervised_share", "top1_agreement"),
    *("matched_mass", "teacher_matched_mass", "teacher_top_k_mass", "teacher_bits_per_byte"),
)
_MOST_UNSCORED_SHARE = 0.05
_TEXT_COLUMNS = [
    SUMS.index(f"{role}_text_{unit}") for role in ("student", "teacher") for unit in ("bits", "bytes")
]


Entry = tuple[str, float]
"""One value of a metric that is known on the host, such as a reward."""


def measure(scored: Scored, views: Sequence[Tensors], pairings: Sequence[Pairing]) -> Tensor:
    """Returns each row's sums for the whole run, weighted by the teachers' shares, and then for each one."""
    blocks, weighted = {}, []
    for index, result in enumerate(scored.results):
        if result is not None:
            blocks[index] = sums = row_sums(result, views[index], pairings[index].criterion.aligner)
            weighted.append(sums * to_device(result.plan.shares[:, None], sums.device, sums.dtype))
    total = sum(weighted[1:], weighted[0])
    by_teacher = [
        blocks[index] if index in blocks else torch.zeros_like(total) for index in range(len(pairings))
    ]
    return torch.cat([total, *by_teacher], dim=1)


def row_sums(result: Result, batch: Tensors, aligner: Aligner) -> Tensor:
    """[rows, len(SUMS)], for a `batch` on the host. Nothing is read back from the device of the loss."""
    plan, scores, device = result.plan, result.scores, result.scores.terms.device

    def tensor(values: Any) -> Tensor:
        return to_device(values, device, scores.terms.dtype)

    def index(values: np.ndarray) -> Tensor:
        return to_device(values, device)

    def by_row(rows: np.ndarray, values: Any) -> Tensor:
        if not isinstance(values, Tensor):
            return tensor(np.bincount(rows, np.broadcast_to(values, rows.shape), len(weights)))
        return torch.zeros_like(weights).index_add_(0, index(rows), tensor(values))

    weights, groups = tensor(plan.row_weights), plan.groups
    on_policy = tensor(batch["on_policy"])
    filled = tensor(np.diff(plan.student.bounds) > 0)
    divergence, distance = (weights * by_row(plan.group_rows, part) for part in scores.terms.T)
    is_forced = tensor(plan.forced) > 0
    forced_nll = weights * by_row(plan.student.rows, scores.student[:, 0].where(is_forced, 0))
    likeliest = scores.student[index(groups[:, 0]), 2].long(), scores.teacher[index(groups[:, 2]), 2]
    sums = {
        "rows": filled,
        "stopped": tensor(plan.student.ends_with(aligner.student.stop_ids)),
        "truncated": filled * tensor(batch["truncated"]),
        "taught_tokens": tensor(plan.taught_tokens),
        "turn_tokens": tensor(np.diff(plan.student.bounds)) + tensor(batch.get("unread_tokens", 0)),
        "agreements": by_row(
            plan.group_rows, tensor(result.objective.partners)[likeliest[0]] == likeliest[1]
        ),
        "terms": result.objective.part_weights[0] * divergence
        + result.objective.part_weights[1] * distance
        + forced_nll,
        "divergence": divergence,
        "sorted_distance": distance,
        "pairs": by_row(plan.group_rows, 1),
        "groups": by_row(plan.group_rows, 1) + by_row(plan.student.rows, plan.forced),
        "nll": weights * by_row(plan.student.rows, scores.student[:, 0]),
    }
    gaps = tensor(np.full(len(plan.student.ids), np.nan))
    if SAMPLER_SCORES in batch:
        sampled = batch[SAMPLER_SCORES].flatten()[plan.student.positions + 1]
        gaps = (tensor(sampled) + scores.student[:, 0]).abs().masked_fill(is_forced, torch.nan)
    sums["sampler_gap"] = by_row(plan.student.rows, gaps.nan_to_num(0))
    sums["sampler_tokens"] = by_row(plan.student.rows, ~gaps.isnan())
    is_weighted = on_policy * (plan.importance is not None)
    sums["importance"] = is_weighted * by_row(
        plan.student.rows, 0 if plan.importance is None else plan.importance
    )
    sums["weighted_tokens"] = is_weighted * by_row(plan.student.rows, 1)
    is_top_k = scores.teacher.shape[1] > 3
    covered = scores.teacher[:, 3] if is_top_k else torch.zeros_like(scores.teacher[:, 0])
    sums["top_k_mass"] = by_row(plan.teacher.rows, covered.nan_to_num(0))
    sums["top_k_tokens"] = by_row(plan.teacher.rows, ~covered.isnan()) * is_top_k
    sides = (
        (aligner.student, plan.student, scores.student),
        (aligner.teacher, plan.teacher, scores.teacher),
    )
    for vocabulary, tokens, by_token in sides:
        is_text, sizes = text_sizes(vocabulary, tokens, batch["conversational"].numpy())
        is_scored = ~covered.isnan() if vocabulary is aligner.teacher else True
        bits = by_token[:, 0].where(tensor(is_text) > 0, 0) / math.log(2)
        if vocabulary is aligner.teacher:
            sums["unscored_bytes"] = (1 - on_policy) * by_row(tokens.rows, tensor(sizes) * covered.isnan())
        values = 1, by_token[:, 1], bits * is_scored, tensor(sizes) * is_scored
        for name, column in zip(_SIDE_SUMS, values, strict=True):
            # The student's own samples say nothing about how well it models text.
            counted = 1 - on_policy if name.startswith("text") else 1
            sums[f"{vocabulary.role}_{name}"] = counted * by_row(tokens.rows, column)
    sums |= {f"on_policy_{name}": on_policy * sums[name] for name in _POLICY_SUMS}
    return torch.stack([sums[name] for name in SUMS], dim=1)


def text_sizes(
    vocabulary: Vocabulary, tokens: Tokens, conversational: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each token is text and not a stop, and its bytes less the space that a template adds."""
    is_text = ~np.isin(tokens.ids, vocabulary.stop_ids)
    for first in np.flatnonzero(~tokens.follows):
        # An empty think block is the template's, whether it is taught or only read.
        is_text[first : first + vocabulary.empty_block_length(tokens.ids[first:])] = False
    sizes = vocabulary.core.byte_lengths(tokens.ids.tolist()) * is_text
    if vocabulary.turn.lead:
        for first in np.flatnonzero(~tokens.follows & conversational[tokens.rows]):
            sizes[first] -= vocabulary.core.token_bytes(tokens.ids[first]).startswith(b" ")
    return is_text, sizes


def tool_entries(example: Example) -> list[Entry]:
    """Returns the metrics of the calls in one of the student's samples. Any other example has none."""
    if example.sample is None or not (example.is_tool_loop and example.is_on_policy) or example.is_filler:
        return []
    entries = [("tools/call_frequency", float(len(example.sample.outcomes)))]
    for outcome in example.sample.outcomes:
        entries.append(("tools/failure_frequency", float(outcome in FAILURES)))
        entries += [(f"tools/{failure}", float(outcome == failure)) for failure in FAILURES]
    return entries


def _means(entries: Iterable[Entry]) -> dict[str, float]:
    """Returns the mean of each name's entries. A reward function's also gets its standard deviation."""
    values = defaultdict(list)
    for name, value in entries:
        values[name].append(value)
    spreads = {
        name.removesuffix("mean") + "std": statistics.stdev(own)
        for name, own in values.items()
        if name.startswith("rewards/") and name.endswith("/mean") and len(own) > 1
    }
    return {name: statistics.fmean(own) for name, own in values.items()} | spreads


def _ratios(sums: dict[str, float], criterion: Criterion, is_hybrid: bool) -> dict[str, float]:
    def total_loss(terms: float, groups: float, nll: float, tokens: float) -> float:
        group_weight, token_weight = criterion.weights(groups, tokens)
        return group_weight * terms + token_weight * nll

    metrics = {"loss": total_loss(*(sums[name] for name in _POLICY_SUMS))}
    on_policy = [sums[f"on_policy_{name}"] for name in _POLICY_SUMS]
    off_policy = [sums[name] - sums[f"on_policy_{name}"] for name in _POLICY_SUMS]
    for name, share in (("on_policy_loss", on_policy), ("off_policy_loss", off_policy)):
        if share[-1]:
            metrics[name] = total_loss(*share)
    hybrid = {"matched_loss": ("divergence", "groups"), "unmatched_loss": ("sorted_distance", "groups")}
    ratios = {
        "distillation_loss": ("terms", "groups"),
        **(hybrid if is_hybrid else {}),
        "cross_entropy": ("nll", "student_tokens"),
        "bits_per_byte": ("student_text_bits", "student_text_bytes"),
        "teacher_bits_per_byte": ("teacher_text_bits", "teacher_text_bytes"),
        "supervised_share": ("taught_tokens", "turn_tokens"),
        "matched_mass": ("student_matched_mass", "student_tokens"),
        "teacher_matched_mass": ("teacher_matched_mass", "teacher_tokens"),
        "teacher_top_k_mass": ("top_k_mass", "top_k_tokens"),
        "top1_agreement": ("agreements", "pairs"),
        "sampler_gap": ("sampler_gap", "sampler_tokens"),
        "importance_weight": ("importance", "weighted_tokens"),
        "completion_length": ("student_tokens", "rows"),
        "stop_rate": ("stopped", "rows"),
        "truncation_rate": ("truncated", "rows"),
        "tokens_per_second": ("student_tokens", "seconds"),
    }
    # A figure for only a part of the text could not stand beside the student's.
    if sums["unscored_bytes"] > _MOST_UNSCORED_SHARE * sums["teacher_text_bytes"]:
        del ratios["teacher_bits_per_byte"]
    if criterion.options.is_fine_tuning:
        ratios = {name: parts for name, parts in ratios.items() if name not in _OF_DISTILLATION}
    return metrics | {
        name: sums[above] / sums[below] for name, (above, below) in ratios.items() if sums[below]
    }


class Meter:
    """Adds up what `measure` returns, other entries, and the time spent on them."""

    def __init__(self, device: torch.device, pairings: Sequence[Pairing]) -> None:
        self._texts: list[Tensor] = []
        self._pairings, width = pairings, len(SUMS) * (1 + len(pairings))
        self.entries: list[Entry] = []
        # Apple's GPUs have no float64.
        self.totals = torch.zeros(
            width, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device
        )
        self.seconds = 0.0
        self._started: float | None = None

    def add(self, sums: Tensor) -> None:
        self.totals += sums.to(self.totals).sum(dim=0)

    def add_held_out(self, sums: Tensor) -> None:
        """As `add`, and keeps each row's part in the bits per byte, which their interval needs."""
        self.add(sums)
        self._texts.append(sums[:, _TEXT_COLUMNS])

    def bits_and_bytes(self, role: str) -> list[list[float]]:
        """Returns both for each held-out row, as the student or the teacher has read it."""
        columns = slice(0, 2) if role == "student" else slice(2, 4)
        return [row for batch in self._texts for row in batch[:, columns].tolist()]

    def start(self) -> None:
        self.stop()
        self._started = time.perf_counter()

    def stop(self) -> None:
        if self._started is not None:
            self.seconds += time.perf_counter() - self._started
        self._started = None

    def summary(self) -> dict[str, float]:
        """Returns the metrics. One with nothing to average over is left out."""
        whole, *blocks = (
            dict(zip(SUMS, sums, strict=True)) for sums in self.totals.view(-1, len(SUMS)).tolist()
        )
        criteria = [pairing.criterion for pairing in self._pairings]
        is_hybrid = all(criterion.objective == "hybrid" for criterion in criteria)
        metrics = _means(self.entries) | _ratios(whole | {"seconds": self.seconds}, criteria[0], is_hybrid)
        for (criterion, _, id), sums in zip(self._pairings, blocks, strict=True):
            if id is None:
                continue
            own = (
                _ratios(sums | {"seconds": 0}, criterion, criterion.objective == "hybrid")
                if sums["rows"]
                else {}
            )
            own["row_share"] = sums["rows"] / (whole["rows"] or 1)
            metrics |= {f"{name}/{id}": value for name, value in own.items()}
        return metrics
