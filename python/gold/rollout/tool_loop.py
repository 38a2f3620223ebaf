"""Samples turn after turn, and gives the model the results of its calls in between."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gold.data.encoder import Encoder
from gold.data.example import Encoded, EncodedTurn, Example, Parts, Sample
from gold.data.samples import parse_sample, with_turn
from gold.data.tokenize import TokenizedExample
from gold.models.collectives import in_background, on_any_process
from gold.rollout.functions import fail_together
from gold.rollout.rollout import Pending, Writer
from gold.rollout.surroundings import USERS_FOLDER
from gold.rollout.tools import Session, Toolbox
from gold.tokens.calls import Tools
from gold.tokens.chat import TAG


class _Running:
    """One sample. Its ids only ever grow, so those that were sampled are never encoded again."""

    def __init__(
        self, example: Example, session: Session, prompt: list[int], encoder: Encoder, room: int
    ) -> None:
        self.example, self.session, self._encoder, self.room = example, session, encoder, room
        self.ids, self._prompt = copy.copy(prompt), prompt
        self._turn = EncodedTurn(prompt, [])
        self._turns: dict[int, EncodedTurn] = {}
        self._scores: list[float] = []
        self.is_done = self._is_out_of_room = False

    def take(
        self, ids: list[int], scores: Sequence[float], limit: int, most_turns: int | None
    ) -> Callable[[], None] | None:
        """Adds what was sampled up to `limit`. The result runs its calls, if the turn has ended with any."""
        body, stop = self._encoder.vocabulary.split_at_stop(ids[: self.room])
        for grown in (self.ids, self._turn.completion):
            grown += body + stop
        self._scores += scores[: len(body + stop)]
        self.room -= len(body + stop)
        if not stop and self.room and len(body) == limit:
            return None
        before = self.ids[: len(self.ids) - len(self._turn.completion)]
        tools = self.example.template_options.get("tools") or ()
        parts, is_malformed = _read_turn(self._encoder, before, self._turn.completion, tools)
        self._turns[len(self.example.prompt)] = self._turn
        self.example, self.is_done = with_turn(self.example, parts, not stop), True
        if not (parts.calls or is_malformed) or (most_turns is not None and len(self._turns) > most_turns):
            return None
        return partial(self._run, parts)

    def _run(self, parts: Parts) -> None:
        self._results = self.session.answer(parts.calls) if parts.calls else self.session.refuse_malformed()

    def go_on(self) -> None:
        """With the results, unless they leave no room for an answer."""
        example = self.example
        assert example.last_turn is not None
        turns: list[Any] = [*example.prompt, example.last_turn, *self._results]
        example = replace(example, prompt=turns, completion=None, last_turn=None)
        # A vast result would take long to tokenize, and could never fit.
        between = self._encoder.after_last_turn(example.shortened(self.room + 1))
        if len(between) < self.room:
            self.example, self._turn, self.is_done = example, EncodedTurn(between, []), False
            self.ids += between
            self.room -= len(between)
        else:
            self._is_out_of_room = True

    def finished(self, teacher: int | None) -> Example:
        ids, session = self.ids[len(self._prompt) :], self.session
        text = self._encoder.vocabulary.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        turns = Encoded(self._prompt, self._turns)
        is_short = self._is_out_of_room or self.example.is_cut_off
        sample = Sample(
            ids, text, self._scores, turns, tuple(session.outcomes), session.environment, is_short, teacher
        )
        return replace(self.example, sample=sample, sampled_by=self._encoder.vocabulary.role)


def _read_turn(encoder: Encoder, prompt: list[int], ids: list[int], tools: Tools) -> tuple[Parts, bool]:
    """Its parts, and whether it tries to make a call that does not parse."""
    turn, (body, stop) = encoder.vocabulary.turn, encoder.vocabulary.split_at_stop(ids)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "a tool call of the")
        parts = parse_sample(encoder, prompt, body, stop, tools)
    if parts.calls or not (stop and parts.is_closed):
        return parts, False
    said = encoder.markup.decode(body).rpartition(turn.reasoning.end_tag)[2]
    said = said.replace(turn.preamble, "", 1)
    # Some templates refuse an empty turn, which is what special tokens alone would leave.
    broken = parts._replace(answer=parts.answer or encoder.markup.content(encoder.markup.escape(said)))
    try:
        # Under a template that writes no calls, they are lines of JSON.
        found = turn.calls.parse(said, tools)
    except (ValueError, RecursionError):
        return broken, True
    if found is not None:
        return parts._replace(
            answer=encoder.markup.content(found[0]).rstrip(), calls=encoder.markup.unescape(found[1])
        ), False
    # An opening that begins as other turns do, like a channel of gpt-oss, is no sign by itself.
    opening = turn.calls.opening.strip()
    tag = TAG.match(opening)
    sign = (
        tag[0]
        if tag and tag[0] not in turn.preamble + turn.reasoning.opening + turn.reasoning.closing
        else opening
    )
    # JSON with no tag is an answer, unless it names a tool.
    signs = [sign + tool["function"]["name"] for tool in tools] if sign.startswith("{") else [sign]
    return (broken, True) if sign and any(each in said for each in signs) else (parts, False)


@dataclass(frozen=True)
class ToolLoop(Writer):
    """A writer whose `config.max_new_tokens` limits all of an example's turns and results together."""

    toolbox: Toolbox
    most_turns: int | None
    seed: tuple[int, ...] = ()
    """For the environments' tasks."""

    def submit(self, rows: Sequence[TokenizedExample]) -> Pending:
        self.toolbox.release()
        started = fail_together(lambda: [self.toolbox.start(row.example, self.seed) for row in rows])
        room = self.config.max_new_tokens
        loops = [
            _Running(example, session, self._prompt(self._after_reset(row, example)), self.encoder, room)
            for row, (example, session) in zip(rows, started, strict=True)
        ]
        longest = max((len(loop.ids) + loop.room for loop in loops), default=0)
        while on_any_process(not all(loop.is_done for loop in loops)):
            self._take_turns([loop for loop in loops if not loop.is_done], longest)
        return lambda: [loop.finished(self.teacher) for loop in loops]

    def _after_reset(self, row: TokenizedExample, example: Example) -> TokenizedExample:
        """Returns `row` with the ids of `example`, whose prompt its environment may have added to."""
        if example.prompt == row.example.prompt:
            return row
        row = self.tokenizer.tokenize(example)
        if any(pair.prompt_truncated for pair in row.pairs if pair is not None):
            warnings.warn(
                "with the text from its environment's reset, a prompt is too long for max_length, and "
                "loses its start",
                stacklevel=1,
            )
        return row

    def _take_turns(self, rows: list[_Running], longest: int) -> None:
        config = copy.copy(self.config)
        # No row may outgrow what the model was going to read anyway.
        spare = min((longest - len(row.ids) for row in rows), default=1)
        config.max_new_tokens = limit = min(max((row.room for row in rows), default=1), spare)
        ids, scores = self.generator.generate([row.ids for row in rows], config)
        calling = {
            row: run
            for row, own, own_scores in zip(rows, ids, scores or [[]] * len(ids), strict=True)
            if (run := row.take(own, own_scores, limit, self.most_turns))
        }
        with USERS_FOLDER.entered():
            results = [
                in_background(run).result if row.session.can_overlap else run for row, run in calling.items()
            ]
            fail_together(lambda: [finish() for finish in results])
        for row in calling:
            row.go_on()
