"""Has a model answer held-out rows, and finds where its teacher would have written otherwise."""

import codecs
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from tqdm.auto import tqdm

from gold.data.collator import GOLDCollator
from gold.data.episode import Episode
from gold.data.parts import read_parts
from gold.data.rows import read_row
from gold.judging.options import final_answer
from gold.loss.criterion import Result
from gold.loss.plan import EpisodeBatch
from gold.rollout.answers import Row, in_shares
from gold.rollout.writer import Writer
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary
from gold.training.distiller import Distiller


class Answer(NamedTuple):
    text: str
    """Without the reasoning."""
    reasoning: str
    has_stopped: bool
    ids: list[int]


class Place(NamedTuple):
    """A stretch of an answer. `loss` is None where the objective skips it."""

    text: str
    loss: float | None = None
    wanted: str | None = None
    """The teacher's likeliest token there, if it is another than the text's."""


def _in_batches(
    title: str, work: Callable[[list[Any]], list[Any]], items: Sequence[Any], size: int
) -> list[Any]:
    def run(share: list[Any]) -> list[Any]:
        results, is_silent = [], None if PartialState().is_main_process else True
        with tqdm(desc=title, total=len(share), unit="row", leave=False, disable=is_silent) as progress:
            if progress.disable and not is_silent:
                progress.write(f"{title}, on {len(items):,} rows", sys.stderr)
            for first in range(0, len(share), size):
                results += work(share[first : first + size])
                progress.update(len(results) - progress.n)
        return results

    return in_shares(run, items) if items else []


def write_answers(name: str, writer: Writer, rows: Sequence[Row], batch_size: int) -> list[Answer]:
    def work(batch: list[Row]) -> list[Answer]:
        return list(map(_as_answer, writer.answer(batch)))

    return _in_batches(f"Answering with {name}", work, rows, batch_size)


def _as_answer(episode: Episode) -> Answer:
    assert episode.sample is not None
    reasoning = read_parts(episode.last_turn).reasoning if episode.last_turn else None
    return Answer(final_answer(episode), reasoning or "", not episode.is_cut_off, episode.sample.ids)


@torch.no_grad()
def find_disagreements(
    distiller: Distiller,
    student: Any,
    collator: GOLDCollator,
    rows: Sequence[Row],
    answers: Sequence[Answer] | None,
    batch_size: int,
) -> list[list[Place]]:
    """In the student's `answers`, or with None in the rows' own completions."""

    def work(numbers: list[int]) -> list[list[Place]]:
        batch, episodes = collator([rows[n] for n in numbers]), [read_row(rows[n], collator) for n in numbers]
        if answers is not None:
            batch = collator.with_completions(batch, [answers[n].ids for n in numbers])
            episodes = [replace(episode, stored=None) for episode in episodes]
        distiller.submit([EpisodeBatch(batch, episodes)])
        places: dict[int, tuple[float, list[Place]]] = {}
        for result, pairing in zip(
            distiller.score(student, batch, None).results, distiller.pairings, strict=True
        ):
            for row, found in enumerate(_places(result, pairing.criterion.aligner) if result else ()):
                # Of several teachers, the one with the largest share of the row speaks.
                share = 1 if result is None or result.plan.shares is None else result.plan.shares[row]
                if share > places.get(row, (0,))[0]:
                    places[row] = share, found
        return [places[row][1] for row in range(len(numbers))]

    return _in_batches("Comparing with the teacher", work, range(len(rows)), batch_size)


def _spelled(vocabulary: Vocabulary, ids: list[int]) -> list[bytes]:
    spellings = zip(ids, vocabulary.markup.spellings(ids), strict=True)
    return ["∎".encode() if id in vocabulary.stop_ids else spelling for id, spelling in spellings]


def _places(result: Result, aligner: Aligner) -> list[list[Place]]:
    plan, scores = result.plan, result.scores
    losses = (scores.terms @ scores.terms.new_tensor(result.objective.part_weights)).tolist()
    likeliest, spellings = (
        scores.teacher[:, 2].long().tolist(),
        _spelled(aligner.student, plan.student.ids.tolist()),
    )
    groups = {
        group[0]: (group[1], group[2], loss) for group, loss in zip(plan.groups.tolist(), losses, strict=True)
    }
    rows: list[list[Place]] = []
    for at, end in pairwise(plan.student.bounds.tolist()):
        rows.append([])
        # A character that is split over groups goes to the one that completes it.
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        while at < end:
            after, theirs, loss = groups.get(at, (at + 1, None, None))
            differs = theirs is not None and likeliest[theirs] != plan.teacher.ids[theirs]
            wanted = (
                _spelled(aligner.teacher, [likeliest[theirs]])[0].decode(errors="replace")
                if differs
                else None
            )
            rows[-1].append(Place(decoder.decode(b"".join(spellings[at:after])), loss, wanted))
            at = after
    return rows
