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
from transformers import PreTrainedModel

from gold.data.example import Example, read_parts
from gold.data.samples import with_sample
from gold.data.tokenize import ExampleTokenizer
from gold.evaluation.options import final_answer
from gold.loss.criterion import Result
from gold.rollout.answers import Row, in_shares
from gold.rollout.rollout import Writer
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary
from gold.training.batch import StepBatch
from gold.training.distiller import Distiller


class Answer(NamedTuple):
    text: str
    """Without the reasoning."""
    reasoning: str
    has_stopped: bool
    ids: list[int]
    reward: float | None = None
    """In a run with rewards. NaN if they all left the row out."""
    question: str | None = None
    """In a run with environments, the user's turn with the text that `reset` added for this answer."""
    was_prompt_cut: bool = False
    """Whether the prompt was too long, and lost its start."""

    @property
    def as_reference(self) -> str | None:
        """None for an answer that was cut off before it began, which any other such answer would equal."""
        return self.text if self.has_stopped or self.text.strip() else None


class Place(NamedTuple):
    """A stretch of an answer. `loss` is None where the objective skips it."""

    text: str
    loss: float | None = None
    wanted: str | None = None
    """The teacher's likeliest token there, if it is another than the text's."""


def in_batches(
    title: str, work: Callable[[list[Any]], list[Any]], items: Sequence[Any], size: int
) -> list[Any]:
    """Shares `items` out among the processes, shows the progress, and gives all processes all results."""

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


def write_answers(
    name: str,
    writer: Writer,
    rows: Sequence[Row],
    batch_size: int,
    reward: Callable[[list[Example]], list[float | None]] | None = None,
) -> list[Answer]:
    def work(batch: list[Row]) -> list[Answer]:
        asked = writer.tokenizer.tokenize_rows(batch)
        examples = writer.submit(asked)()
        # At once, since an environment is used again for the next batch.
        rewards = reward(examples) if reward else [None] * len(examples)
        are_cut = (any(pair and pair.prompt_truncated for pair in row.pairs) for row in asked)
        return [
            as_answer(example)._replace(reward=own, was_prompt_cut=is_cut)
            for example, own, is_cut in zip(examples, rewards, are_cut, strict=True)
        ]

    return in_batches(f"Answering with {name}", work, rows, batch_size)


def _as_served(example: Example) -> str:
    """The final answer, with U+FFFD for any bytes that are no character. An example's text lacks them."""
    answer, sample = final_answer(example), example.sample
    if sample is None or "\ufffd" not in sample.text:
        return answer
    served = read_parts({"content": sample.text}).answer.strip() if example.conversational else sample.text
    # A tool call or a turn in another form stays as gold has parsed it.
    return served if served.replace("\ufffd", "").strip() == answer.strip() else answer


def as_answer(example: Example) -> Answer:
    """Of an example that a model has finished, or that a store holds."""
    reasoning = read_parts(example.last_turn).reasoning if example.last_turn else None
    ids = example.sample.ids if example.sample else []
    answer = Answer(_as_served(example), reasoning or "", not example.is_cut_off, ids)
    if example.sample is None or example.sample.environment is None:
        return answer
    return answer._replace(question=replace(example, prompt=example.prompt[: example.prompt_turns]).question)


@torch.no_grad()
def find_disagreements(
    distiller: Distiller,
    student: PreTrainedModel,
    tokenizer: ExampleTokenizer,
    rows: Sequence[Row],
    answers: Sequence[Answer] | None,
    batch_size: int,
) -> list[list[Place]]:
    """In the student's `answers`, or with None in the rows' own completions."""

    def work(numbers: list[int]) -> list[list[Place]]:
        batch = StepBatch.of_rows(tokenizer, [rows[number] for number in numbers])
        if answers is not None:
            answered = [
                with_sample(tokenizer.encoder(None), row.example, row.prompt(None), answers[number].ids)
                for row, number in zip(batch.rows, numbers, strict=True)
            ]
            batch = batch.with_examples(answered, tokenizer)
        places: dict[int, tuple[float, list[Place]]] = {}
        for result, pairing in zip(
            distiller.loss(student, batch, None).results, distiller.pairings, strict=True
        ):
            if result is None:
                continue
            for row, found in enumerate(_places(result, pairing.criterion.aligner)):
                # Of several teachers, the one with the largest share of the row speaks.
                if result.plan.shares[row] > places.get(row, (0,))[0]:
                    places[row] = result.plan.shares[row], found
        return [places[row][1] for row in range(len(numbers))]

    return in_batches("Comparing with the teacher", work, range(len(rows)), batch_size)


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
