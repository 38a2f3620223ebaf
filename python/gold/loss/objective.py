"""An objective with every default filled in, for one pair of heads."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gold._core import Atoms
from gold.options.loss import LossOptions
from gold.tokens.aligner import Aligner


@dataclass(frozen=True, eq=False)
class Objective:
    """Pairs are (student, teacher)."""

    name: str
    widths: tuple[int, int]
    temperatures: tuple[float, float]
    beta: float
    bayesian: bool
    matches: NDArray[np.int64]
    """The ids that stand for the same thing. Under `jsd`, every id that both heads have."""
    part_weights: tuple[float, float]
    """The weights of the divergence and of the sorted distance."""
    atoms: Atoms | None
    """Only for `prefix`."""

    @cached_property
    def partners(self) -> NDArray[np.int64]:
        """The teacher id that each student id matches, or -1."""
        partners = np.full(self.widths[0], -1)
        partners[self.matches[:, 0]] = self.matches[:, 1]
        return partners

    @cached_property
    def matched(self) -> list[NDArray[np.bool_]]:
        """For each side, whether each id has a match."""
        return [
            np.isin(np.arange(width), ids) for width, ids in zip(self.widths, self.matches.T, strict=True)
        ]


def resolve(name: str, options: LossOptions, aligner: Aligner, widths: tuple[int, int]) -> Objective:
    if name == "jsd":
        matches = _identical_ids(aligner, min(widths))
        temperatures = options.temperature, options.temperature
    else:
        matches = aligner.matches[(aligner.matches < widths).all(axis=1)]
        temperatures = options.uld_student_temperature, options.uld_teacher_temperature
    part_weights = (0.0, 1.0) if name == "uld" else (1.0, 0.0)
    if name == "hybrid":
        matched, unmatched = options.uld_hybrid_matched_weight, options.uld_hybrid_unmatched_weight
        share = len(matches) / widths[1]
        part_weights = (share, 1 - share) if matched is None or unmatched is None else (matched, unmatched)
    return Objective(
        name=name,
        widths=widths,
        temperatures=temperatures,
        beta=options.beta_for(name),
        bayesian=options.uld_token_merge_strategy == "bayesian",
        matches=matches,
        part_weights=part_weights,
        atoms=_atoms(aligner, widths) if name == "prefix" else None,
    )


def _atoms(aligner: Aligner, widths: tuple[int, int]) -> Atoms:
    return Atoms(
        *aligner.cores, widths, (aligner.student.has_whole_indents, aligner.teacher.has_whole_indents)
    )


def _identical_ids(aligner: Aligner, width: int) -> NDArray[np.int64]:
    """Each id with itself, but the main stops with each other: a base model's is not its chat sibling's."""
    matches = np.arange(width).repeat(2).reshape(width, 2)
    stops = [*aligner.student.stop_ids[:1], *aligner.teacher.stop_ids[:1]]
    if len(stops) == 2 and max(stops) < width:
        matches[stops, 1] = stops[::-1]
    return matches
