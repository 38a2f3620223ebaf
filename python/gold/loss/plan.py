"""From a batch's labels to the positions and groups that the loss supervises."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from gold.data.tensors import ADVANTAGE, IGNORE_INDEX, SHARE, Tensors
from gold.loss import forced_tokens
from gold.options.loss import LossOptions
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Tokens:
    """One side's completion tokens, with all rows laid end to end."""

    ids: NDArray[np.int64]
    rows: NDArray[np.int64]
    positions: NDArray[np.int64]
    """The index, in the flattened [rows × length] states, of the state that predicts each token."""
    bounds: NDArray[np.int64]
    """Where each row starts, and where the last one ends."""

    @classmethod
    def from_labels(cls, labels: torch.Tensor) -> "Tokens":
        ids, rows = labels.numpy(force=True), np.arange(len(labels) + 1)
        is_labelled = ids != IGNORE_INDEX
        # Nothing predicts a row's first position.
        is_labelled[:, :1] = False
        places = np.flatnonzero(is_labelled)
        bounds = np.searchsorted(places, rows * ids.shape[1])
        labelled = ids.take(places).astype(np.int64, copy=False)
        return cls(labelled, rows[:-1].repeat(np.diff(bounds)), places - 1, bounds)

    def by_row(self) -> list[NDArray[np.int64]]:
        return [self.ids[start:end] for start, end in pairwise(self.bounds)]

    def ends_with(self, stop_ids: tuple[int, ...]) -> NDArray[np.bool_]:
        """For each row, whether its last token is one of `stop_ids`."""
        return np.array([len(ids) > 0 and ids[-1] in stop_ids for ids in self.by_row()], dtype=bool)

    @cached_property
    def follows(self) -> NDArray[np.bool_]:
        """Whether each token comes right after the one before it, in the same turn."""
        follows = np.zeros(len(self.positions), bool)
        follows[1:] = self.positions[1:] == self.positions[:-1] + 1
        return follows

    def later_turns(self, stop_ids: tuple[int, ...]) -> NDArray[np.int64]:
        """The tokens that begin a turn after a row's first: they follow a stop token and some context."""
        starts = np.flatnonzero(~self.follows[1:]) + 1
        after_stop = np.array([id in stop_ids for id in self.ids[starts - 1].tolist()], dtype=bool)
        return starts[after_stop & (self.rows[starts] == self.rows[starts - 1])]


@dataclass(frozen=True, eq=False)
class Plan:
    """A batch's alignment and weights, on the host. Counting and scoring share it."""

    student: Tokens
    teacher: Tokens
    groups: NDArray[np.int64]
    """[groups, 4]: the student's first token and the one after its last, then the same for the teacher."""
    row_weights: NDArray[np.float64]
    forced: NDArray[np.bool_]
    """Whether each student token is its template's markup.

    Such a token is taught by cross-entropy, and counts as one group in the loss's mean.
    """
    sampled_ids: NDArray[np.int64]
    """The student's tokens as the batch has them. Those in `student` may have been corrected."""
    shares: NDArray[np.float64]
    """This teacher's share of each row. Unlike a weight, it scales the counts too."""
    advantages: NDArray[np.float64] | None = None
    """What each row's sampled tokens count for in the policy gradient."""
    importance: NDArray[np.float64] | None = None
    """A further weight for each student token, if older weights sampled it."""

    @property
    def counts(self) -> list[float]:
        """The supervised groups and the completion tokens, which the loss's two terms are means over."""
        tokens = self.shares[self.student.rows]
        return [float(tokens[self.groups[:, 0]].sum() + tokens[self.forced].sum()), float(tokens.sum())]

    @cached_property
    def group_rows(self) -> NDArray[np.int64]:
        return self.student.rows[self.groups[:, 0]]

    @property
    def taught_tokens(self) -> NDArray[np.int64]:
        """How many student tokens each row teaches: none if it has no weight."""
        taught = self.forced | is_paired(self.groups, len(self.forced))
        return np.bincount(self.student.rows[taught], minlength=len(self.row_weights)) * (
            self.row_weights != 0
        )

    @property
    def continues(self) -> NDArray[np.bool_]:
        """Whether each group directly follows the one before, in the same turn."""
        later, earlier = self.groups[1:].T, self.groups[:-1].T
        touches = (later[0] == earlier[1]) & (later[2] == earlier[3])
        return np.append(False, touches)[: len(self.groups)] & self.student.follows[self.groups[:, 0]]

    def weights(
        self, group_weight: float, token_weight: float
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """What each group's term and each student token's cross-entropy count for."""
        own = self._weight_by_token * (1 if self.importance is None else self.importance)
        return group_weight * own[self.groups[:, 0]], (token_weight + group_weight * self.forced) * own

    def policy_weights(self) -> NDArray[np.float64]:
        """What each sampled token counts for in the policy gradient. The plan must have advantages."""
        assert self.advantages is not None
        return self._weight_by_token * self.advantages[self.student.rows]

    @property
    def _weight_by_token(self) -> NDArray[np.float64]:
        return (self.row_weights * self.shares)[self.student.rows]


def make_plan(batch: Tensors, aligner: Aligner, objective: str, options: LossOptions) -> Plan:
    missing = [key for key in ("labels", "teacher_labels") if key not in batch]
    if missing:
        raise ValueError(f"the batch has no {' or '.join(missing)}; its keys are {list(batch)}")
    rows = len(batch["labels"])
    # Copies, since a worker moves its tensors to shared memory and would leave a view dangling.
    weights = batch["weight"].double().numpy().copy() if "weight" in batch else np.ones(rows)
    if len(batch["teacher_labels"]) != rows or weights.shape != (rows,):
        raise ValueError(
            f"labels has {rows} rows, but teacher_labels has {len(batch['teacher_labels'])} "
            f"and weight has shape {weights.shape}"
        )
    shares = batch[SHARE].double().numpy().copy() if SHARE in batch else np.ones(rows)
    advantages = batch[ADVANTAGE].double().numpy().copy() if ADVANTAGE in batch else None
    student, teacher = Tokens.from_labels(batch["labels"]), Tokens.from_labels(batch["teacher_labels"])
    # The ids that are taught may be changed below, but the policy's term is for those that were sampled.
    sampled_ids = student.ids.copy()
    for tokens, vocabulary in ((student, aligner.student), (teacher, aligner.teacher)):
        if vocabulary.renamed_stop is not None:
            is_last = np.append(~tokens.follows[1:], True)[: len(tokens.ids)]
            tokens.ids[is_last & (tokens.ids == vocabulary.renamed_stop)] = vocabulary.stop_ids[0]
    skip_stop = objective in ("uld", "hybrid") and (
        options.uld_skip_student_eos or options.uld_skip_teacher_eos
    )
    turns = _as_turns(student, teacher, aligner)
    if objective == "jsd":
        groups = _same_tokens(*turns, aligner)
    elif options.use_extended_uld:
        groups = _by_text(*turns, aligner, skip_stop)
    else:
        groups = _by_position(*turns, aligner, skip_stop)
    forced = np.zeros(len(student.ids), bool)
    # Pairing by position says nothing about which tokens only the student's template has.
    if objective == "jsd" or options.use_extended_uld:
        groups, forced = _force_template_tokens(student, turns[0].bounds, groups, batch, aligner.student)
    if skip_stop:
        forced &= ~np.isin(student.ids, aligner.student.stop_ids)
    return Plan(student, teacher, groups, weights, forced, sampled_ids, shares, advantages)


def is_paired(groups: NDArray[np.int64], tokens: int) -> NDArray[np.bool_]:
    steps = np.bincount(groups[:, 0], minlength=tokens + 1) - np.bincount(groups[:, 1], minlength=tokens + 1)
    return steps.cumsum()[:-1] > 0


def _force_template_tokens(
    student: Tokens,
    turns: NDArray[np.int64],
    groups: NDArray[np.int64],
    batch: Tensors,
    vocabulary: Vocabulary,
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Returns the groups that are left, and whether each student token is forced.

    Where a sample fails to open the reasoning that its template requires, this replaces the first wrong id in
    `student`, and drops that turn's groups up to it.
    """
    conversational, on_policy, must_reason = (
        batch[key].tolist() if key in batch else [False] * len(batch["labels"])
        for key in ("conversational", "on_policy", "must_reason")
    )
    forced = np.zeros(len(student.ids), bool)
    if not any(conversational) and not any(must_reason):
        return groups, forced
    paired = is_paired(groups, len(student.ids))
    for start, end in pairwise(np.unique(turns)):
        row, ids = student.rows[start], student.ids[start:end]
        if must_reason[row] and (mistake := forced_tokens.first_mistake(vocabulary, ids.tolist())):
            place = start + mistake[0]
            student.ids[place], forced[start : place + 1] = mistake[1], True
            groups = groups[(groups[:, 1] <= start) | (groups[:, 0] > place)]
        elif (must_reason[row] or (conversational[row] and not on_policy[row])) and not paired[
            start:end
        ].all():
            forced[start:end] = forced_tokens.find_forced(
                vocabulary, ids.tolist(), paired[start:end], on_policy[row]
            )
    return groups, forced


def check_shape(batch: Tensors, key: str, shape: tuple[int, ...]) -> None:
    """`shape` is that of a model's input or output, without its features."""
    if shape != batch[key].shape:
        raise ValueError(
            f"{key} has shape {tuple(batch[key].shape)}, but that model has {tuple(shape)} rows and positions"
        )


def _as_turns(student: Tokens, teacher: Tokens, aligner: Aligner) -> tuple[Tokens, Tokens]:
    """Both sides with each turn as a row. A row stays whole if the sides count its turns differently."""
    sides = student, teacher
    starts = student.later_turns(aligner.student.stop_ids), teacher.later_turns(aligner.teacher.stop_ids)
    if not any(map(len, starts)):
        return sides
    counts = [np.diff(np.searchsorted(later, side.bounds)) for side, later in zip(sides, starts, strict=True)]
    turns = []
    for side, later in zip(sides, starts, strict=True):
        bounds = np.sort(np.append(side.bounds, later[(counts[0] == counts[1])[side.rows[later]]]))
        turns.append(replace(side, bounds=bounds, rows=np.arange(len(bounds) - 1).repeat(np.diff(bounds))))
    return turns[0], turns[1]


def _by_text(student: Tokens, teacher: Tokens, aligner: Aligner, skip_stop: bool) -> NDArray[np.int64]:
    ours, theirs = student.by_row(), teacher.by_row()
    skipped = [_own_block_length(*turns, aligner) for turns in zip(ours, theirs, strict=True)]
    alignment = aligner.align([ids[skip:] for ids, skip in zip(ours, skipped, strict=True)], theirs)
    spans = alignment.spans
    if any(skipped):
        # Each group moves on by what was skipped in its own turn and in those before.
        shifts = np.cumsum(skipped)[teacher.rows[spans[:, 2]]]
        spans = spans + shifts[:, None] * [1, 1, 0, 0]
    if not skip_stop:
        return spans
    return np.delete(spans, alignment.offsets[1:, 0][alignment.stopped] - 1, axis=0)


def _own_block_length(ours: NDArray[np.int64], theirs: NDArray[np.int64], aligner: Aligner) -> int:
    """Returns the length of an empty think block that only the student's turn has.

    It stays out of the alignment, so that both answers still begin a turn and their leading spaces can pair.
    """
    length = aligner.student.empty_block_length(ours)
    return 0 if length and forced_tokens.begins_with_block(aligner.teacher, theirs.tolist()) else length


def _by_position(student: Tokens, teacher: Tokens, aligner: Aligner, skip_stop: bool) -> NDArray[np.int64]:
    lengths = np.minimum(
        np.diff(student.bounds) - (student.ends_with(aligner.student.stop_ids) & skip_stop),
        np.diff(teacher.bounds) - (teacher.ends_with(aligner.teacher.stop_ids) & skip_stop),
    )
    offsets = np.arange(len(student.ids)) - student.bounds[student.rows]
    students = np.flatnonzero(offsets < lengths[student.rows])
    teachers = teacher.bounds[student.rows[students]] + offsets[students]
    return np.stack([students, students + 1, teachers, teachers + 1], axis=1)


def _same_tokens(student: Tokens, teacher: Tokens, aligner: Aligner) -> NDArray[np.int64]:
    """By position. Where two templates wrote a turn differently, only the tokens that both have."""
    groups = _by_position(student, teacher, aligner, skip_stop=False)
    student_ids, teacher_ids = student.ids[groups[:, 0]], teacher.ids[groups[:, 2]]
    both_stop = np.isin(student_ids, aligner.student.stop_ids) & np.isin(
        teacher_ids, aligner.teacher.stop_ids
    )
    differing = student.rows[groups[(student_ids != teacher_ids) & ~both_stop, 0]]
    if not len(differing):
        return groups
    aligned = _by_text(student, teacher, aligner, skip_stop=False)
    aligned = aligned[(aligned[:, 1::2] - aligned[:, 0::2] == 1).all(axis=1)]
    # Two templates' tags can pair, but this objective compares ids as they are.
    is_equal = student.ids[aligned[:, 0]] == teacher.ids[aligned[:, 2]]
    aligned = aligned[is_equal | np.isin(student.ids[aligned[:, 0]], aligner.student.stop_ids)]
    kept = groups[~np.isin(student.rows[groups[:, 0]], differing)]
    return np.unique(np.concatenate([kept, aligned[np.isin(student.rows[aligned[:, 0]], differing)]]), axis=0)
