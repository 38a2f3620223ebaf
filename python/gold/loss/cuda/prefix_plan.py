"""Works out on the host which atoms each term of `prefix` tells apart, pools or drops.

A term singles out a few atoms: the realised ones, those that a latest token can go on with, and those
that begin no token on some side. The others are its bulk. A side's *sources* are the log-probabilities
that it reads, laid end to end: of single tokens, of pooled atoms, and of each term's bulk.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gold._core import Atoms
from gold.loss.chunks import Chunk
from gold.loss.cuda.first_atoms import Layout
from gold.loss.cuda.transfer import Arrays, for_role
from gold.loss.dense_prefix import REST

Indices = NDArray[np.int64]


class _Walk(NamedTuple):
    """One side. Candidates are rows of (term, row, token, next atom)."""

    following: Indices
    realised: Indices
    branches: Indices
    handing_on: Indices
    """The candidates that end here, and so hand their mass to the following row."""


class _Classes(NamedTuple):
    """Each singled-out atom has a term, an atom and a class. Each term's bulk has a class."""

    terms: Indices
    atoms: Indices
    of_atoms: Indices
    of_bulks: Indices
    of_branches: list[Indices]
    has_bulk: NDArray[np.bool_]


def plan_prefix(chunk: Chunk, atoms: Atoms, layout: Layout) -> Arrays:
    groups, walked = atoms.walk(chunk)
    # Terms with no following row need no mask of atoms, so they go last.
    has_row = (walked[0][0][:, 0] >= 0) | (walked[1][0][:, 0] >= 0)
    order = np.argsort(~has_row, kind="stable")
    walks = [_read_walk(*side, order) for side in walked]
    groups, masks = groups[order], int(has_row.sum())
    classes = _assign_classes(walks, layout)
    sides = [_plan_side(side, walk, classes, layout, masks) for side, walk in enumerate(walks)]

    # A class with no token on one side is dropped, by sending its entries to one past the last class.
    class_terms = np.append(classes.terms, np.arange(len(groups)))
    ours, theirs = (np.bincount(side["classes"], minlength=len(class_terms)) > 0 for side in sides)
    kept = ours & theirs
    renumbered = np.where(kept, kept.cumsum() - 1, kept.sum())
    for side in sides:
        side["classes"] = renumbered[side["classes"]]

    row_terms = np.full(len(chunk.student_ids), -1)
    (terms,) = np.nonzero(walks[0].following >= 0)
    row_terms[walks[0].following[terms]] = terms
    is_masked = classes.terms < masks
    return {
        **for_role(0, sides[0]),
        **for_role(1, sides[1]),
        "term_groups": groups,
        "term_weights": chunk.group_weights[groups].astype(np.float32),
        "row_terms": row_terms,
        "singled_out": (classes.terms * atoms.classes + layout.places[classes.atoms])[is_masked],
        "class_terms": class_terms[kept],
        "bulk_classes": renumbered[len(classes.terms) :][:masks],
        "singled_terms": classes.terms[kept[: len(classes.terms)]],
    }


def _read_walk(positions: Indices, candidates: Indices, order: Indices) -> _Walk:
    following, realised = positions[order].T
    terms = candidates[:, 0] = np.argsort(order)[candidates[:, 0]]
    hands_on = (candidates[:, 3] == REST) & (following[terms] >= 0)
    # With no branch, the following row gets all the mass, whatever the latest row says.
    has_branch = np.bincount(terms[~hands_on], minlength=len(order)) > 0
    return _Walk(following, realised, candidates[~hands_on], candidates[hands_on & has_branch[terms]])


def _assign_classes(walks: list[_Walk], layout: Layout) -> _Classes:
    """A class has the number of one of its singled-out atoms. Those of the bulks come after all these."""
    atom_count, term_count = len(layout.places), len(walks[0].following)
    starts = np.arange(term_count) * atom_count
    wanted = [
        starts + REST,
        *(starts + walk.realised for walk in walks),
        *(walk.branches[:, 0] * atom_count + walk.branches[:, 3] for walk in walks),
        np.add.outer(starts, layout.lacking_atoms).ravel(),
    ]
    keys, inverse = np.unique(np.concatenate(wanted), return_inverse=True)
    rest, ours, theirs, *branches, _ = np.split(inverse, np.cumsum([len(part) for part in wanted[:-1]]))
    terms, atoms = np.divmod(keys, atom_count)

    of_atoms = np.arange(len(keys))
    for walk, possible in zip(walks, branches, strict=True):
        impossible = walk.following[terms] < 0
        impossible[possible] = False
        of_atoms[impossible] = rest[terms[impossible]]
    of_atoms[ours] = of_atoms[theirs] = ours
    between_tokens = (walks[0].following >= 0) & (walks[1].following >= 0)
    of_bulks = np.where(between_tokens, len(keys) + np.arange(term_count), rest)
    has_bulk = np.bincount(terms, minlength=term_count) < atom_count
    return _Classes(terms, atoms, of_atoms, of_bulks, [of_atoms[side] for side in branches], has_bulk)


def _plan_side(side: int, walk: _Walk, classes: _Classes, layout: Layout, masks: int) -> dict[str, Indices]:
    """A side's entries are the parts of its following rows, and then its branches."""
    rows, places = walk.following[classes.terms], layout.places[classes.atoms]
    in_row = (rows >= 0) & (layout.token_counts[side][classes.atoms] > 0)
    (sole,) = np.nonzero(in_row & (places >= layout.pooled_atoms))
    (pooled,) = np.nonzero(in_row & (places < layout.pooled_atoms))
    (bulks,) = np.nonzero((walk.following >= 0) & classes.has_bulk)

    width = len(layout.first_atoms[side])
    read = [
        rows[sole] * width + layout.sole_ids(side, places[sole]),
        *(candidates[:, 1] * width + candidates[:, 2] for candidates in (walk.branches, walk.handing_on)),
    ]
    tokens, inverse = np.unique(np.concatenate(read), return_inverse=True)
    sole_sources, branch_sources, handing_sources = np.split(inverse, np.cumsum([len(sole), len(read[1])]))
    pooled_sources, bulk_sources = len(tokens) + np.arange(len(pooled)), len(tokens) + len(pooled) + bulks
    entry_classes = classes.of_atoms[sole], classes.of_atoms[pooled], classes.of_bulks[bulks]
    return {
        "following": walk.following[:masks],
        "tokens": tokens,
        "token_rows": tokens // width,
        "pooled": rows[pooled] * layout.pooled_atoms + places[pooled],
        "part_sources": np.concatenate([sole_sources, pooled_sources, bulk_sources]),
        "part_terms": np.concatenate([classes.terms[sole], classes.terms[pooled], bulks]),
        "handing_sources": handing_sources,
        "handing_terms": walk.handing_on[:, 0],
        "branch_sources": branch_sources,
        "classes": np.concatenate([*entry_classes, classes.of_branches[side]]),
    }
