"""The definition of `prefix`, in plain torch, on the atom tables and the walk of the Rust core.

A distribution is a row of logarithms, with a column for each atom and one for REST.
"""

from functools import partial

import torch
from torch import Tensor

from gold._core import Atoms
from gold.loss.chunks import Chunk
from gold.loss.walk import REST, Indices, Walk, walk_chunk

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
