"""`prefix`: the Rust core plans a batch's terms, and a few kernels score each chunk."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gold._core import Atoms, Planner
from gold.loss.chunks import Chunk
from gold.loss.cuda.classes import pool_classes, weigh_entries
from gold.loss.cuda.comparison import Comparison, compare_terms, prefix_gradient, sum_groups
from gold.loss.cuda.first_atoms import Layout, pool_rows
from gold.loss.cuda.launch import launch
from gold.loss.cuda.rows import Rows
from gold.loss.cuda.terms import COLUMNS, Terms, mark_singled_out
from gold.loss.cuda.transfer import Arrays, DeviceArrays, for_role, of_role


class PrefixLoss:
    def __init__(self, atoms: Atoms, beta: float) -> None:
        self._beta, self._planner = float(beta), Planner(atoms)
        self._layout = Layout(atoms, self._planner.places())
        self.tables: Arrays = {**for_role(0, self._layout.tables(0)), **for_role(1, self._layout.tables(1))}

    def plan(self, chunks: Sequence[Chunk]) -> list[Arrays]:
        """What the chunks share, and then each one's own."""
        shared, planned = self._planner.plan(chunks)
        return [
            dict(zip(("places", "bounds", "entries"), shared, strict=True)),
            *(
                dict(zip(("records", "row_terms", "group_bounds", "scratch"), own, strict=True))
                for own in planned
            ),
        ]

    def __call__(self, sides: list[Rows], indices: DeviceArrays, groups: int, needs_gradient: bool) -> Tensor:
        student, teacher = (
            pool_rows(sides[side], self._layout, side, of_role(side, indices)) for side in (0, 1)
        )
        count, atoms, like = (
            len(indices["records"]) // COLUMNS.value,
            len(self._layout.places),
            student.pooled,
        )
        terms = Terms(
            **{name: indices[name] for name in ("records", "places", "bounds", "entries")},
            scratch=like.new_empty(indices["scratch"], dtype=torch.float64),
            singled_out=like.new_zeros((count, atoms), dtype=torch.int8),
            atoms=atoms,
        )
        comparison = Comparison(student, teacher, terms, torch.empty_like(like), self._beta)
        values = like.new_empty((groups, 2))
        launch(mark_singled_out, count, terms)
        launch(weigh_entries, count, student, teacher, terms)
        launch(pool_classes, count, terms, warps=4)
        launch(compare_terms, count, comparison, indices["group_weights"])
        launch(sum_groups, groups, terms, indices["group_bounds"], values, warps=1)
        if needs_gradient:
            tables = indices["student.places"], indices["row_terms"], indices["token_weights"]
            launch(prefix_gradient, len(like), comparison, *tables)
        return values
