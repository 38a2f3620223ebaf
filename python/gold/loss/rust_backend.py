"""The CPU back end: the kernels of the Rust core, which read float32 or float64."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from gold import _core
from gold.loss import tail
from gold.loss.chunks import Chunk, Scores
from gold.loss.objective import Objective
from gold.loss.projections import LogitBuffer
from gold.loss.top_k import TopK


def widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class RustBackend:
    def __init__(self, objective: Objective) -> None:
        self.objective, self._filled = objective, LogitBuffer()
        settings, matches = (objective.temperatures, objective.beta), objective.matches
        if objective.atoms is not None:
            self._kernel = _core.Kernel.prefix(objective.atoms, *settings)
        elif objective.name == "jsd":
            swapped = next((tuple(pair) for pair in matches.tolist() if pair[0] != pair[1]), None)
            self._kernel = _core.Kernel.jsd(objective.widths, *settings, swapped)
        else:
            matches = matches if objective.name == "hybrid" else matches[:0]
            self._kernel = _core.Kernel.hybrid(
                objective.widths, *settings, matches, objective.part_weights, objective.bayesian
            )

    def prepare(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        """The kernels read each chunk's arrays where they are."""

    def __call__(
        self, student_logits: Tensor, teacher: Tensor | TopK, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        student_logits = widened(student_logits)
        if isinstance(teacher, TopK):
            teacher = self.fill(teacher, student_logits, chunk)
        logits = student_logits.numpy(), teacher.to(student_logits.dtype).numpy()
        threads = torch.get_num_threads()
        sides = zip(logits, (chunk.student_ids, chunk.teacher_ids), self.objective.matched, strict=True)
        statistics = [_core.row_statistics(*side, threads) for side in sides]
        terms = self._kernel.run(logits, chunk, needs_gradient, threads)
        return Scores(
            *map(torch.from_numpy, (terms, *statistics))
        ), student_logits if needs_gradient else None

    def fill(self, top: TopK, student_logits: Tensor, chunk: Chunk) -> Tensor:
        """The teacher's whole rows, in one kernel. The next call reuses their memory."""
        filled = self._filled.take(*top.shape, student_logits)
        floats = student_logits, top.log_probabilities, top.log_tails, filled
        arrays = tuple(values.to(student_logits.dtype).numpy() for values in floats)
        self._tail.fill(arrays, top.ids.numpy(), tail.student_rows(chunk).tolist(), torch.get_num_threads())
        return filled

    @cached_property
    def _tail(self) -> _core.Tail:
        carriers, owners = tail.classes(self.objective)
        return _core.Tail(carriers.tolist(), owners.tolist(), self.objective.temperatures)
