"""`prefix`: kernels handle each term's bulk, and torch the few entries that it singles out."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gold._core import Atoms
from gold.loss import reference, reference_prefix
from gold.loss.chunks import Chunk
from gold.loss.cuda.bulk import Bulks, Comparison, compare_bulks, prefix_gradient, sum_bulk
from gold.loss.cuda.first_atoms import AtomRows, Layout, pool_rows
from gold.loss.cuda.launch import launch
from gold.loss.cuda.prefix_plan import plan_prefix
from gold.loss.cuda.rows import PEAK, TOP, Rows
from gold.loss.cuda.transfer import Arrays, Tensors, for_role, of_role


class PrefixLoss:
    def __init__(self, atoms: Atoms, beta: float) -> None:
        self._atoms, self._beta, self._layout = atoms, float(beta), Layout(atoms)
        self.tables: Arrays = {**for_role(0, self._layout.tables(0)), **for_role(1, self._layout.tables(1))}

    def plan(self, chunk: Chunk) -> Arrays:
        return plan_prefix(chunk, self._atoms, self._layout)

    def __call__(self, sides: list[Rows], indices: Tensors, groups: int, needs_gradient: bool) -> Tensor:
        plans = of_role(0, indices), of_role(1, indices)
        student, teacher = (pool_rows(sides[side], self._layout, side, plans[side]) for side in (0, 1))
        terms, masks = len(indices["term_groups"]), len(indices["bulk_classes"])
        singled_out = student.pooled.new_zeros((masks, self._atoms.classes), dtype=torch.int8)
        singled_out.view(-1).index_fill_(0, indices["singled_out"], 1)
        bulks = Bulks(singled_out, self._atoms.classes)
        totals = _sum_bulks(student, bulks, plans[0]), _sum_bulks(teacher, bulks, plans[1])

        sources = _sources(student, totals[0], plans[0]).requires_grad_(needs_gradient)
        # Zeros that stand for each row's total. It cancels but where a path passes through the row.
        row_totals = sources.new_zeros(len(student.pooled)).requires_grad_(needs_gradient)
        class_terms, teacher_logs = indices["class_terms"], _sources(teacher, totals[1], plans[1])
        log_t = _classes(teacher_logs, teacher_logs, plans[1], class_terms, terms)
        log_t = _normalise(log_t.where(reference_prefix.present(log_t), Atoms.LOG_FLOOR), class_terms, terms)
        reach = reference_prefix.reach(log_t[indices["realised_classes"]], indices["earlier_terms"])
        with torch.set_grad_enabled(needs_gradient):
            token_rows = plans[0]["token_rows"]
            tokens = sources[: len(token_rows)] - row_totals.index_select(0, token_rows)
            log_s = _classes(sources, tokens, plans[0], class_terms, terms)
            values = reach * _compare_singled(log_s, log_t, indices["singled_terms"], terms, self._beta)
            student_shares = _bulk_shares(log_s, indices)
            # What turns the logarithms of the bulk's atoms in their row into those in the term.
            shifts = student_shares - sources[len(sources) - masks :]

        shares = student_shares.detach().float(), _bulk_shares(log_t, indices).float()
        following = plans[0]["following"], plans[1]["following"]
        comparison = Comparison((student, teacher), bulks, following, totals, shares, self._beta)
        within_bulks = totals[0].new_zeros((masks, 2))
        launch(compare_bulks, masks, comparison, within_bulks)
        if needs_gradient:
            weights = indices["term_weights"].double()
            seeds = weights, weights[:masks] * within_bulks[:, 1]
            slopes, row_slopes = torch.autograd.grad((values, shifts), (sources, row_totals), seeds)
            _write_gradient(comparison, slopes.float(), row_slopes.float(), indices)
        values = values.detach() + pad(within_bulks[:, 0], (0, terms - masks))
        by_group = values.new_zeros(groups).index_add_(0, indices["term_groups"], values)
        return pad(by_group.float()[:, None], (0, 1))


def _sum_bulks(side: AtomRows, bulks: Bulks, plan: Tensors) -> Tensor:
    totals = side.pooled.new_zeros(len(plan["following"]))
    launch(sum_bulk, len(totals), side, bulks, plan["following"], totals)
    return totals


def _sources(side: AtomRows, totals: Tensor, plan: Tensors) -> Tensor:
    """In float64, which costs nothing for so few."""
    rows = side.rows
    logits = rows.logits.view(-1).index_select(0, plan["tokens"]).double()
    norms = rows.norms.index_select(0, plan["token_rows"])
    tokens = (logits - norms[:, PEAK.value]) * rows.inverse_temperature + norms[:, TOP.value]
    pooled = side.pooled.view(-1).index_select(0, plan["pooled"])
    return torch.cat([tokens.clamp(min=reference.LOG_ZERO), pooled, totals])


def _pool(logs: Tensor, classes: Tensor, count: int) -> Tensor:
    return reference_prefix.pool(logs[None], classes[None], count)[0]


def _normalise(logs: Tensor, terms: Tensor, count: int) -> Tensor:
    """Each term's log-softmax."""
    shifted = reference_prefix.from_peak(logs, terms, count)
    totals = logs.new_zeros(count).index_add(0, terms, shifted.exp())
    return shifted - totals.index_select(0, terms).log()


def _classes(sources: Tensor, tokens: Tensor, plan: Tensors, class_terms: Tensor, terms: int) -> Tensor:
    """One side's log-probability of every class of every term. Its ends are read from `tokens`."""
    ends, steps = (tokens.index_select(0, plan[f"{name}_sources"]) for name in ("end", "step"))
    ends = reference_prefix.from_peak(ends.index_add(0, plan["step_ends"], steps), plan["end_terms"], terms)
    branches, onward = ends.tensor_split([len(ends) - len(plan["onward_terms"])])
    onward = ends.new_zeros(terms).index_copy(0, plan["onward_terms"], onward)
    parts = _normalise(sources.index_select(0, plan["part_sources"]), plan["part_terms"], terms)
    entries = torch.cat([parts + onward.index_select(0, plan["part_terms"]), branches])
    return _normalise(_pool(entries, plan["classes"], len(class_terms) + 1)[:-1], class_terms, terms)


def _compare_singled(log_s: Tensor, log_t: Tensor, class_terms: Tensor, terms: int, beta: float) -> Tensor:
    """Each term's divergence over the first classes, which are those of `class_terms`."""
    shares = reference.divergence(log_s[: len(class_terms), None], log_t[: len(class_terms), None], beta)
    return shares.new_zeros(terms).index_add(0, class_terms, shares)


def _bulk_shares(logs: Tensor, indices: Tensors) -> Tensor:
    """Meaningless for a term whose bulk is no class of its own."""
    return pad(logs, (0, 1)).index_select(0, indices["bulk_classes"])


def _write_gradient(comparison: Comparison, slopes: Tensor, row_slopes: Tensor, indices: Tensors) -> None:
    student, plan = comparison.sides[0], of_role(0, indices)
    of_tokens, of_pooled, of_totals = slopes.split(
        [len(plan[name]) for name in ("tokens", "pooled", "following")]
    )
    pooled_slopes = torch.empty_like(student.pooled)
    pooled_slopes.view(-1).index_copy_(0, plan["pooled"], of_pooled)
    weights = indices["term_weights"]
    # A copy is aligned, and so spares the kernel a second compilation.
    arguments = plan["places"], indices["row_terms"], weights, of_totals.clone(), pooled_slopes, row_slopes
    launch(prefix_gradient, len(student.pooled), comparison, *arguments, indices["token_weights"])
    gradient = student.rows.logits.view(-1)
    summed = gradient.index_select(0, plan["tokens"]) + of_tokens * student.rows.inverse_temperature
    gradient.index_copy_(0, plan["tokens"], summed.to(gradient.dtype))
