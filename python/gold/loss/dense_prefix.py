"""The definition of `prefix`, in plain torch, on the atom tables and the walk of the Rust core.

A distribution is a row of logarithms, with a column for each atom and one for REST.
"""

import torch
from torch import Tensor

from gold._core import Atoms
from gold.loss.chunks import Chunk

REST = 2
# Marks a class that has no token. It is far below the logarithm of any token, even a masked one.
ABSENT = -1e35


def pool(logs: Tensor, classes: Tensor, count: int) -> Tensor:
    """Sums each row's masses by class."""
    peaks = logs.new_full((len(logs), count), ABSENT).scatter_reduce(1, classes, logs.detach(), "amax")
    totals = torch.zeros_like(peaks).scatter_add(1, classes, (logs - peaks.gather(1, classes)).exp())
    return peaks + totals.where(totals > 0, 1).log()


def present(logs: Tensor) -> Tensor:
    return logs > ABSENT / 100


def next_atom(
    log_p: Tensor, first_atoms: Tensor, following: Tensor, candidates: Tensor, count: int
) -> Tensor:
    """One side's mass on each next atom, for every term, up to a factor for each."""
    term, row, token, atom = candidates.T
    # The tokens that begin with what is spelled so far go to their next atom, or to REST if they end.
    latest = pool(log_p[row, token][None], (term * count + atom)[None], len(following) * count).view(
        -1, count
    )
    is_rest = torch.arange(count, device=log_p.device) == REST
    # Where the realised token did end, the following row shares that mass out. At a start it has all.
    ended = latest[:, REST].where(present(latest[:, REST]), 0)
    handed_on = ended[:, None] + pool(log_p, first_atoms.expand_as(log_p), count)[following]
    return torch.where(
        following[:, None] < 0, latest, latest.masked_fill(is_rest, ABSENT).logaddexp(handed_on)
    )


def distributions(log_p: Tensor, log_q: Tensor, chunk: Chunk, atoms: Atoms) -> tuple[Tensor, Tensor, Tensor]:
    """Each term's group, and the student's and the teacher's distribution over its classes."""

    def tensor(indices: object) -> Tensor:
        return torch.as_tensor(indices, device=log_p.device)

    groups, walked = atoms.walk(chunk)
    atom = torch.arange(atoms.classes, device=log_p.device)
    classes, sides, realised = atom.expand(len(groups), -1), [], []
    for logs, first_atoms, (positions, candidates) in zip(
        (log_p, log_q), atoms.first_atoms(), walked, strict=True
    ):
        following, next_in_text = tensor(positions).T
        sides.append(next_atom(logs, tensor(first_atoms), following, tensor(candidates), atoms.classes))
        realised.append(next_in_text[:, None])
        # A side in mid-token knows nothing of the atoms that it cannot go on with.
        classes = classes.masked_fill((following[:, None] < 0) & ~present(sides[-1]), REST)
    # Two atoms that begin the same text are one class.
    classes = torch.where((atom == realised[0]) | (atom == realised[1]), realised[0], classes)
    log_s, log_t = (pool(side, classes, atoms.classes) for side in sides)
    dropped = ~(present(log_s) & present(log_t))
    log_s, log_t = (side.masked_fill(dropped, ABSENT).log_softmax(-1) for side in (log_s, log_t))
    return tensor(groups), log_s, log_t
