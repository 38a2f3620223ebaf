"""An objective with every default filled in, for one pair of heads."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gold.align import Aligner
from gold.loss.options import LossOptions


@dataclass(frozen=True, eq=False)
class Objective:
    """Pairs are (student, teacher)."""

    name: str
    widths: tuple[int, int]
    temperatures: tuple[float, float]
    beta: float
    bayesian: bool
    matches: NDArray[np.int64]
    """The ids that meet by identity under `hybrid`. Otherwise empty."""
    part_weights: tuple[float, float]
    """The weights of the matched and the unmatched ids."""


def resolve(name: str, options: LossOptions, aligner: Aligner, widths: tuple[int, int]) -> Objective:
    matches = np.empty((0, 2), np.int64)
    part_weights = (0.0, 1.0)
    if name == "hybrid":
        matches = aligner.matches[(aligner.matches < widths).all(axis=1)]
        matched, unmatched = options.uld_hybrid_matched_weight, options.uld_hybrid_unmatched_weight
        share = len(matches) / widths[1]
        part_weights = (share, 1 - share) if matched is None or unmatched is None else (matched, unmatched)
    temperatures = (options.uld_student_temperature, options.uld_teacher_temperature)
    return Objective(
        name=name,
        widths=widths,
        temperatures=(options.temperature, options.temperature) if name == "jsd" else temperatures,
        beta=0.5 if options.beta is None else options.beta,
        bayesian=options.uld_token_merge_strategy == "bayesian",
        matches=matches,
        part_weights=part_weights,
    )
