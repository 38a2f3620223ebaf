"""The CPU back end: the kernels of the Rust core, which read float32 or float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gold import _core
from gold.loss.chunks import Chunk, Scores
from gold.loss.objective import Objective


def widened(student_logits: Tensor, teacher_logits: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(student_logits.dtype, torch.float32)
    return student_logits.to(dtype), teacher_logits.to(dtype)


class RustBackend:
    def __init__(self, objective: Objective) -> None:
        self.objective = objective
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
        self, student_logits: Tensor, teacher_logits: Tensor, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        student_logits, teacher_logits = widened(student_logits, teacher_logits)
        logits = student_logits.numpy(), teacher_logits.numpy()
        threads = torch.get_num_threads()
        sides = zip(logits, (chunk.student_ids, chunk.teacher_ids), self.objective.matched, strict=True)
        statistics = [_core.row_statistics(*side, threads) for side in sides]
        terms = self._kernel.run(logits, chunk, needs_gradient, threads)
        return Scores(
            *map(torch.from_numpy, (terms, *statistics))
        ), student_logits if needs_gradient else None
