"""The definition of each objective, in plain torch. The fast kernels are tested against it.

Vectors are held as logarithms, one row a group.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from gold.loss import reference_prefix
from gold.loss.chunks import Chunk, Scores
from gold.loss.objective import Objective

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
        of_term, weights, log_s, log_t = reference_prefix.distributions(log_p, log_q, chunk, objective.atoms)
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
