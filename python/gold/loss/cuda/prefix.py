"""`prefix`: the Rust core plans a batch's terms, and kernels compare their sides and write the gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gold._core import Atoms, Planner
from gold.loss.chunks import Chunk
from gold.loss.cuda.classes import weigh_classes
from gold.loss.cuda.comparison import Comparison, compare_bulks, compare_terms, sum_groups
from gold.loss.cuda.elements import slices_of
from gold.loss.cuda.first_atoms import AtomRows, Layout
from gold.loss.cuda.gradient import find_row_slopes, prefix_gradient
from gold.loss.cuda.launch import ALIGNMENT, Arrays, DeviceArrays, for_role, launch
from gold.loss.cuda.terms import COLUMNS, Terms


class PrefixLoss:
    def __init__(self, atoms: Atoms, beta: float) -> None:
        self._beta, self._planner = float(beta), Planner(atoms)
        self.layout = Layout(atoms, self._planner.places())
        self.tables: Arrays = {
            **for_role(0, self.layout.tables(0)),
            **for_role(1, self.layout.tables(1)),
            "partners": self.layout.partners(),
        }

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

    def __call__(
        self, sides: list[AtomRows], indices: DeviceArrays, groups: int, needs_gradient: bool
    ) -> Tensor:
        student, teacher = sides
        like, width = student.pooled, student.rows.width
        count, slices = len(indices["records"]) // COLUMNS.value, slices_of(width)
        flags = width + student.pooled_atoms
        flags += -flags % ALIGNMENT
        terms = Terms(
            **{name: indices[name] for name in ("records", "places", "bounds", "entries")},
            scratch=like.new_empty(indices["scratch"], dtype=torch.float64),
            singled_out=like.new_zeros((count, flags), dtype=torch.int8),
            flags=flags,
            atoms=len(self.layout.places),
        )
        pooled_slopes = torch.empty_like(like)
        comparison = Comparison(
            student, teacher, terms, indices["partners"], slices, pooled_slopes, self._beta
        )
        values = like.new_empty((groups, 2))
        launch(weigh_classes, count, student, teacher, terms, warps=4)
        launch(compare_bulks, count * slices, comparison)
        launch(compare_terms, count, comparison, indices["group_weights"])
        launch(sum_groups, groups, terms, indices["group_bounds"], values, warps=1)
        if needs_gradient:
            by_row = indices["row_terms"], like.new_empty((len(like), 2))
            launch(find_row_slopes, len(like), comparison, *by_row)
            launch(prefix_gradient, len(like) * slices, comparison, *by_row, indices["token_weights"])
        return values
