"""Works out on the host which atoms each term of `prefix` tells apart, pools or drops.

A term singles out a few atoms: the realised ones, those that a branch goes on with, and those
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
from gold.loss.walk import REST, Indices, Walk, walk_chunk


class _Classes(NamedTuple):
    """Each singled-out atom has a term, an atom and a class. Each term's bulk has a class."""

    terms: Indices
    atoms: Indices
    of_atoms: Indices
    of_bulks: Indices
    of_realised: Indices
    of_branches: list[Indices]
    has_bulk: NDArray[np.bool_]


def plan_prefix(chunk: Chunk, atoms: Atoms, layout: Layout) -> Arrays:
    groups, earlier, walks = walk_chunk(chunk, atoms)
    # Terms with no following row need no mask of atoms.
    masks = int(((walks[0].following >= 0) | (walks[1].following >= 0)).sum())
    classes = _assign_classes(walks, layout)
    ids = chunk.student_ids, chunk.teacher_ids
    sides = [_plan_side(side, walks[side], ids[side], classes, layout, masks) for side in (0, 1)]

    # A class with no token of the student's is dropped, by sending its entries to one past the last class.
    class_terms = np.append(classes.terms, np.arange(len(groups)))
    kept = np.bincount(sides[0]["classes"], minlength=len(class_terms)) > 0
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
        "earlier_terms": earlier,
        "realised_classes": renumbered[classes.of_realised],
        "row_terms": row_terms,
        "singled_out": (classes.terms * atoms.classes + layout.places[classes.atoms])[is_masked],
        "class_terms": class_terms[kept],
        "bulk_classes": renumbered[len(classes.terms) :][:masks],
        "singled_terms": classes.terms[kept[: len(classes.terms)]],
    }


def _assign_classes(walks: list[Walk], layout: Layout) -> _Classes:
    """A class has the number of one of its singled-out atoms. Those of the bulks come after all these."""
    atom_count, term_count = len(layout.places), len(walks[0].following)
    starts = np.arange(term_count) * atom_count
    wanted = [
        starts + REST,
        *(starts + walk.realised for walk in walks),
        *(walk.ends[: len(walk.atoms), 0] * atom_count + walk.atoms for walk in walks),
        np.add.outer(starts, layout.lacking_atoms).ravel(),
    ]
    keys, inverse = np.unique(np.concatenate(wanted), return_inverse=True)
    rest, realised, teacher_realised, *branches, _ = np.split(
        inverse, np.cumsum([len(part) for part in wanted[:-1]])
    )
    terms, atoms = np.divmod(keys, atom_count)

    of_atoms = np.arange(len(keys))
    for walk, possible in zip(walks, branches, strict=True):
        impossible = walk.following[terms] < 0
        impossible[possible] = False
        of_atoms[impossible] = rest[terms[impossible]]
    of_atoms[realised] = of_atoms[teacher_realised] = realised
    between_tokens = (walks[0].following >= 0) & (walks[1].following >= 0)
    of_bulks = np.where(between_tokens, len(keys) + np.arange(term_count), rest)
    has_bulk = np.bincount(terms, minlength=term_count) < atom_count
    return _Classes(
        terms, atoms, of_atoms, of_bulks, realised, [of_atoms[side] for side in branches], has_bulk
    )


def _plan_side(
    side: int, walk: Walk, ids: Indices, classes: _Classes, layout: Layout, masks: int
) -> dict[str, Indices]:
    """A side's entries are the parts of its following rows, and then its branches."""
    rows, places = walk.following[classes.terms], layout.places[classes.atoms]
    in_row = (rows >= 0) & (layout.token_counts[side][classes.atoms] > 0)
    (sole,) = np.nonzero(in_row & (places >= layout.pooled_atoms))
    (pooled,) = np.nonzero(in_row & (places < layout.pooled_atoms))
    (bulks,) = np.nonzero((walk.following >= 0) & classes.has_bulk)

    width = len(layout.first_atoms[side])
    reached, passed = walk.steps.T
    read = [
        rows[sole] * width + layout.sole_ids(side, places[sole]),
        walk.ends[:, 1] * width + walk.ends[:, 2],
        passed * width + ids[passed],
    ]
    tokens, inverse = np.unique(np.concatenate(read), return_inverse=True)
    sole_sources, end_sources, step_sources = np.split(inverse, np.cumsum([len(sole), len(read[1])]))
    pooled_sources, bulk_sources = len(tokens) + np.arange(len(pooled)), len(tokens) + len(pooled) + bulks
    entry_classes = classes.of_atoms[sole], classes.of_atoms[pooled], classes.of_bulks[bulks]
    return {
        "following": walk.following[:masks],
        "tokens": tokens,
        "token_rows": tokens // width,
        "pooled": rows[pooled] * layout.pooled_atoms + places[pooled],
        "part_sources": np.concatenate([sole_sources, pooled_sources, bulk_sources]),
        "part_terms": np.concatenate([classes.terms[sole], classes.terms[pooled], bulks]),
        "end_sources": end_sources,
        "end_terms": walk.ends[:, 0],
        "onward_terms": walk.ends[len(walk.atoms) :, 0],
        "step_sources": step_sources,
        "step_ends": reached,
        "classes": np.concatenate([*entry_classes, classes.of_branches[side]]),
    }
