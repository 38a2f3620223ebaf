"""A batch's loss from the definition, with none of gold's planning, chunking or weighting."""

from itertools import pairwise

import numpy as np
import torch

from gold.loss import reference
from gold.loss.chunks import Chunk
from gold.loss.objective import resolve


def turns(labels):
    """Each run of labels in a row, as its positions."""
    found = []
    for position, label in enumerate(labels):
        if position and label != -100:
            if not found or found[-1][-1] != position - 1:
                found.append([])
            found[-1].append(position)
    return found


def groups_of(loss, student_ids, teacher_ids):
    options, pair = loss.options, loss.aligner
    skips = loss.objective in ("uld", "hybrid") and (
        options.uld_skip_student_eos or options.uld_skip_teacher_eos
    )
    stops = student_ids[-1] in pair.student.stop_ids, teacher_ids[-1] in pair.teacher.stop_ids
    if loss.objective == "jsd" or not options.use_extended_uld:
        length = min(len(student_ids) - (skips and stops[0]), len(teacher_ids) - (skips and stops[1]))
        return [(index, index + 1, index, index + 1) for index in range(length)]
    groups = pair.align([student_ids], [teacher_ids]).groups(0)
    return groups[:-1] if skips and all(stops) else groups


def dense_loss(loss, student, teacher, batch):
    """One turn at a time, in float64."""
    options, terms, surprisals = loss.options, [], []
    objective = resolve(loss.objective, options, loss.aligner, (student.shape[-1], teacher.shape[-1]))
    for row, weight in enumerate(batch["weight"].tolist()):
        labels = batch["labels"][row].tolist(), batch["teacher_labels"][row].tolist()
        for places in zip(*map(turns, labels), strict=True):
            ids = [[side[place] for place in turn] for side, turn in zip(labels, places, strict=True)]
            logits = [
                side[row, np.array(turn) - 1].double()
                for side, turn in zip((student, teacher), places, strict=True)
            ]
            surprisal = torch.nn.functional.cross_entropy(logits[0], torch.tensor(ids[0]), reduction="none")
            surprisals.extend(weight * surprisal)
            if not (groups := groups_of(loss, *ids)):
                continue
            touches = [False, *(a[1::2] == b[0::2] for a, b in pairwise(groups))]
            weights = np.ones(len(groups)), np.ones(len(ids[0]))
            chunk = Chunk(
                slice(None), slice(None), *map(np.array, (*ids, groups, touches)), *weights, (0, 0, 0)
            )
            parts = reference.scores(*logits, chunk, objective).terms
            terms.extend(weight * (parts @ parts.new_tensor(objective.part_weights)))
    total = options.uld_distillation_weight * sum(terms) / max(len(terms), 1)
    return total + (
        options.uld_crossentropy_weight
        and options.uld_crossentropy_weight * sum(surprisals) / len(surprisals)
    )
