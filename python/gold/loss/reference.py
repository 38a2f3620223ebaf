"""The definition of each objective, in plain torch. The fast kernels are tested against it.

Vectors are held as logarithms, one row a group.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from gold._core import Atoms
from gold.loss.chunks import REST, Chunk, Indices, Scores, Walk, walk_chunk
from gold.loss.objective import Objective

# The definition of `prefix`, in plain torch, on the atom tables and the walk of the Rust core.
#
# A distribution is a row of logarithms, with a column for each atom and one for REST.


# Marks a class that has no token. It is far below the logarithm of any token, even a masked one.
ABSENT = -1e37


def pool(logs: Tensor, classes: Tensor, count: int) -> Tensor:
    """Sums each row's masses by class."""
    peaks = logs.new_full((len(logs), count), ABSENT).scatter_reduce(1, classes, logs.detach(), "amax")
    totals = torch.zeros_like(peaks).scatter_add(1, classes, (logs - peaks.gather(1, classes)).exp())
    return peaks + totals.where(totals > 0, 1).log()


def present(logs: Tensor) -> Tensor:
    return logs > ABSENT / 100


def from_peak(logs: Tensor, terms: Tensor, count: int) -> Tensor:
    """With each term's largest at zero, so that adding a row to them loses no digits."""
    peaks = logs.new_full((count,), ABSENT).scatter_reduce(0, terms, logs.detach(), "amax")
    return logs - peaks.index_select(0, terms)


def next_atom(log_p: Tensor, ids: Indices, first_atoms: Indices, side: Walk, count: int) -> Tensor:
    """One side's mass on each next atom, for every term, up to a factor for each."""
    tensor = partial(torch.as_tensor, device=log_p.device)
    following, _, ends, atoms, steps = map(tensor, side)
    (term, row, token), (reached, passed) = ends.T, steps.T
    logs = log_p[row, token].index_add(0, reached, log_p[passed, tensor(ids)[passed]])
    logs, split = from_peak(logs, term, len(following)), len(atoms)
    branches = pool(logs[None, :split], (term[:split] * count + atoms)[None], len(following) * count)
    onward = logs.new_zeros(len(following)).index_copy(0, term[split:], logs[split:])
    begun = onward[:, None] + pool(log_p, tensor(first_atoms).expand_as(log_p), count)[following]
    return branches.view(-1, count).logaddexp(begun.masked_fill(following[:, None] < 0, ABSENT))


def reach(log_realised: Tensor, earlier: Tensor) -> Tensor:
    """The teacher's chance of getting to each term from the start of the student's token."""
    return torch.zeros_like(log_realised).index_add(0, earlier[:, 0], log_realised[earlier[:, 1]]).exp()


def distributions(log_p: Tensor, log_q: Tensor, chunk: Chunk, atoms: Atoms) -> tuple[Tensor, ...]:
    """Each term's group and weight, and the student's and the teacher's distribution over its classes."""
    tensor = partial(torch.as_tensor, device=log_p.device)
    groups, earlier, walks = walk_chunk(chunk, atoms)
    atom = torch.arange(atoms.classes, device=log_p.device)
    classes, sides = atom.expand(len(groups), -1), []
    for logs, ids, first_atoms, side in zip(
        (log_p, log_q), (chunk.student_ids, chunk.teacher_ids), atoms.first_atoms(), walks, strict=True
    ):
        sides.append(next_atom(logs, ids, first_atoms, side, atoms.classes))
        # A side in mid-token knows nothing of the atoms that it cannot go on with.
        classes = classes.masked_fill((tensor(side.following)[:, None] < 0) & ~present(sides[-1]), REST)
    # Two atoms that begin the same text are one class.
    student_atom, teacher_atom = (tensor(side.realised)[:, None] for side in walks)
    classes = torch.where((atom == student_atom) | (atom == teacher_atom), student_atom, classes)
    log_s, log_t = (pool(side, classes, atoms.classes) for side in sides)
    log_t = log_t.masked_fill(~present(log_s), ABSENT).log_softmax(-1)
    log_t = log_t.masked_fill(present(log_s) & ~present(log_t), Atoms.LOG_FLOOR).log_softmax(-1)
    return (
        tensor(groups),
        reach(log_t.gather(1, student_atom)[:, 0], tensor(earlier)),
        log_s.log_softmax(-1),
        log_t,
    )


# Stands in for ln 0, so that 0 · ln 0 is 0 in values and in gradients.
LOG_ZERO = -1e30


def log_probabilities(logits: Tensor, temperature: float) -> Tensor:
    # Subtracting first keeps the division exact for models whose logits share a large offset.
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    return (shifted / temperature).log_softmax(-1).clamp(min=LOG_ZERO)


def divergence(log_s: Tensor, log_t: Tensor, beta: float) -> Tensor:
    s, t = log_s.exp(), log_t.exp()
    if beta == 0:
        return (t * (log_t - log_s) - t + s).sum(-1)
    if beta == 1:
        return (s * (log_s - log_t) - s + t).sum(-1)
    log_m = torch.logaddexp(log_t + math.log(beta), log_s + math.log1p(-beta))
    return (beta * t * (log_t - log_m) + (1 - beta) * s * (log_s - log_m)).sum(-1)


def sorted_l1(log_s: Tensor, log_t: Tensor) -> Tensor:
    width = max(log_s.shape[-1], log_t.shape[-1])
    s, t = (
        pad(logs.exp().sort(descending=True, stable=True).values, (0, width - logs.shape[-1]))
        for logs in (log_s, log_t)
    )
    return (s - t).abs().sum(-1)


def merge(log_p: Tensor, ids: Tensor, spans: Tensor, bayesian: bool) -> Tensor:
    """One token's distribution times the probabilities of the group's other tokens."""
    starts, ends = spans[:, :1], spans[:, 1:]
    base = ends - 1 if bayesian else starts
    position = torch.arange(len(ids), device=ids.device)
    others = (starts <= position) & (position < ends) & (position != base)
    return log_p[base[:, 0]] + torch.where(others, log_p[position, ids], 0).sum(-1, keepdim=True)


def terms(student_logits: Tensor, teacher_logits: Tensor, chunk: Chunk, objective: Objective) -> Tensor:
    """[groups, 2]: the divergence and the sorted distance. An objective weighs the two."""
    groups, student_ids, teacher_ids, matches = (
        torch.as_tensor(indices, device=student_logits.device)
        for indices in (chunk.groups, chunk.student_ids, chunk.teacher_ids, objective.matches)
    )
    shared = len(matches) if objective.name == "jsd" else None
    log_p = log_probabilities(student_logits[:, :shared], objective.temperatures[0])
    log_q = log_probabilities(teacher_logits[:, :shared], objective.temperatures[1])
    zeros = log_p.new_zeros(len(groups))
    if objective.atoms is not None:
        of_term, weights, log_s, log_t = distributions(log_p, log_q, chunk, objective.atoms)
        parts = zeros.index_add(0, of_term, weights * divergence(log_s, log_t, objective.beta)), zeros
    elif objective.name == "jsd":
        parts = divergence(log_p[groups[:, 0]], log_q[groups[:, 2]][:, matches[:, 1]], objective.beta), zeros
    else:
        log_s = merge(log_p, student_ids, groups[:, :2], objective.bayesian)
        log_t = merge(log_q, teacher_ids, groups[:, 2:], objective.bayesian)
        # `uld` is `hybrid` with no id matched.
        student_ids, teacher_ids = (matches if objective.name == "hybrid" else matches[:0]).T
        parts = (
            divergence(log_s[:, student_ids], log_t[:, teacher_ids], objective.beta),
            sorted_l1(_without(log_s, student_ids), _without(log_t, teacher_ids)),
        )
    return torch.stack(parts, dim=1)


def row_statistics(logits: Tensor, ids: Tensor, matched: Tensor) -> Tensor:
    """[tokens, 3]: −ln P(token), the probability of the matched ids, and the likeliest id."""
    matched_mass = logits.detach().softmax(-1) @ matched.to(logits)
    return torch.stack([cross_entropy(logits, ids, reduction="none"), matched_mass, logits.argmax(-1)], dim=1)


def scores(student_logits: Tensor, teacher_logits: Tensor, chunk: Chunk, objective: Objective) -> Scores:
    sides = zip(
        (student_logits, teacher_logits),
        (chunk.student_ids, chunk.teacher_ids),
        objective.matched,
        strict=True,
    )
    student, teacher = (
        row_statistics(logits, torch.as_tensor(ids, device=logits.device), torch.as_tensor(matched))
        for logits, ids, matched in sides
    )
    return Scores(terms(student_logits, teacher_logits, chunk, objective), student, teacher)


def _without(logs: Tensor, ids: Tensor) -> Tensor:
    keep = torch.ones(logs.shape[-1], dtype=torch.bool, device=logs.device)
    return logs[:, keep.index_fill(0, ids, False)]
