"""Adds the text that only the teacher reads, and keeps that and any images out of truncation's way."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

from gold.data.encoder import Encoder
from gold.data.example import Encoded, EncodedTurn, Example
from gold.data.messages import RefusedRowError
from gold.options.data import CONTEXT, DEFAULT_TEMPLATE, PROMPT, ContextOptions
from gold.tokens.chat import shared_length

_KEPT_ENDING = 4


def stages(example: Example, options: ContextOptions) -> list[Example]:
    """`example`, and then with each piece of the teacher's text added, from left to right."""
    template, context = options.teacher_prompt_template or DEFAULT_TEMPLATE, example.privileged_context
    around = [[""] * 2]
    if options.use_privileged_context and context:
        pieces = [piece.replace(CONTEXT, context) for piece in template.split(PROMPT)]
        around += [[pieces[0], ""], pieces]
    found = [example]
    for pieces in around:
        stage = _with_system(_wrapped(example, pieces), options.teacher_system_prompt)
        if stage != found[-1]:
            found.append(stage)
    return found


def for_teacher(example: Example, options: ContextOptions) -> Example:
    return stages(example, options)[-1]


def _wrapped(example: Example, pieces: list[str]) -> Example:
    # A document has no prompt, and would otherwise run on from the context.
    if example.prompt == "" and (text := "".join(pieces)):
        return replace(example, prompt=text.strip("\n") + "\n\n")
    return example.with_question(lambda question: question.join(pieces))


def _with_system(example: Example, text: str | None) -> Example:
    if not text:
        return example
    if isinstance(example.prompt, str):
        return replace(example, prompt=f"{text}\n\n{example.prompt}")
    first, *rest = example.prompt
    if first["role"] == "system":
        return replace(example, prompt=[{**first, "content": f"{text}\n\n{first['content']}"}, *rest])
    opening = {"role": "system", "content": text}
    return replace(example, prompt=[opening, first, *rest], prompt_turns=example.prompt_turns + 1)


class Reading:
    """An example in one model's ids, with the context in `options`. It can read `positions` at most."""

    def __init__(
        self,
        encoder: Encoder,
        example: Example,
        options: ContextOptions,
        positions: int | None,
        completion_only: bool = False,
    ) -> None:
        self._encoder, self._positions, self._completion_only = encoder, positions, completion_only
        self._images = example.images
        *self._earlier, last = stages(example, options)
        self._earlier_ids: list[Encoded] = []
        whole, shift = encoder.encode(last, completion_only), len(last.prompt) - len(example.prompt)
        # Turns are paired with the student's by their place.
        self.encoded = replace(whole, turns={place - shift: turn for place, turn in whole.turns.items()})

    def prompt(self, max_length: int, reserve: int) -> list[int]:
        """Cut so that `reserve` tokens can follow."""
        if len(self.encoded.prompt) <= max_length - reserve:
            return self.encoded.prompt
        stages = [stage.prompt for stage in self._stages()]
        aside = SetAside(
            [EncodedTurn(stages[-1], [])],
            stages,
            self._images,
            self._encoder,
            max_length,
            self._positions,
            reserve,
        )
        ((context, _),) = aside.turns
        kept = self._encoder.keep_end(context, max(aside.limit - reserve, 1))
        return aside.restore([EncodedTurn(kept, [])], len(context) - len(kept))[0].context

    def set_aside(self, turns: Sequence[EncodedTurn], max_length: int) -> "SetAside":
        stages = self._flat_stages()
        return SetAside(turns, stages, self._images, self._encoder, max_length, self._positions)

    def tokens_before_context(self) -> int:
        """How many supervised tokens come before some piece of the context, and so do not reflect it."""
        pairs = pairwise(self._flat_stages())
        last = max((shared_length(old, new) for old, new in pairs), default=0)
        is_supervised = [
            flag
            for context, ids in self.encoded.turns.values()
            for flag in [0] * len(context) + [1] * len(ids)
        ]
        return sum(is_supervised[:last])

    def _flat_stages(self) -> list[list[int]]:
        return [list(chain(*chain(*stage.turns.values()))) for stage in self._stages()]

    def _stages(self) -> list[Encoded]:
        if not self._earlier_ids:
            self._earlier_ids = [self._encoder.encode(each, self._completion_only) for each in self._earlier]
        return [*self._earlier_ids, self.encoded]


class SetAside:
    """`turns` lack the images and what `stages` add, and may be cut to `limit` before `restore`."""

    def __init__(
        self,
        turns: Sequence[EncodedTurn],
        stages: Sequence[list[int]],
        images: Sequence[Any],
        encoder: Encoder,
        max_length: int,
        positions: int | None,
        reserve: int = 0,
    ) -> None:
        self._bos = int(encoder.has_bos(stages[-1]))
        added = {place for pair in pairwise(stages) for place in _difference(*pair) if place >= self._bos}
        vision, flat = encoder.vocabulary.vision if images else None, list(chain(*chain(*turns)))
        pictured = set(chain.from_iterable(vision.find(flat, images) if vision else ()))
        added |= pictured
        self._hidden: dict[int, list[int]] = {}
        """By the place of the id that they stand before."""
        self.turns, start, shown = [], 0, 0
        for context, completion in turns:
            kept: list[int] = []
            for place, id in enumerate(context, start):
                if place in added and place < start + len(context) - 1:
                    self._hidden.setdefault(shown + len(kept), []).append(id)
                else:
                    kept.append(id)
            self.turns.append(EncodedTurn(kept, completion))
            start, shown = start + len(context) + len(completion), shown + len(kept) + len(completion)
        self.limit = max_length + max(len(stages[-1]) - self._count - (len(stages[0]) - len(pictured)), 0)
        self.most = sys.maxsize
        """What the model's positions alone allow."""
        if positions is not None:
            room = positions - min(shown + reserve, max(positions // 2, reserve + 1))
            if pictured and self._count > room:
                raise RefusedRowError(
                    f"its images take {len(pictured)} of the {positions} tokens that the "
                    f"{encoder.vocabulary.role} can read, which leaves too few for the text"
                )
            self._shorten(room, positions)
            self.most = positions - self._count
            self.limit = min(self.limit, self.most)

    @property
    def _count(self) -> int:
        return sum(map(len, self._hidden.values()))

    def _shorten(self, room: int, positions: int) -> None:
        count = self._count
        if count > room:
            warnings.warn(
                f"the teacher reads only {positions} tokens, so the end of its own context is cut",
                stacklevel=1,
            )
            for at, ids in self._hidden.items():
                # Its last ids may hold what parts it from the next turn.
                share = len(ids) * room // count
                ending = min(_KEPT_ENDING, share // 2)
                self._hidden[at] = ids[: share - ending] + ids[len(ids) - ending :]

    def restore(self, turns: Sequence[EncodedTurn], dropped: int) -> list[EncodedTurn]:
        """`turns` have lost `dropped` ids at their start. What stood among those comes first."""
        if not self._hidden:
            return list(turns)
        first = dropped + self._bos
        early = [id for at, ids in self._hidden.items() if at <= first for id in ids]
        restored: list[EncodedTurn] = []
        start = dropped
        for context, completion in turns:
            ids = [
                each
                for at, id in enumerate(context, start)
                for each in (*(self._hidden.get(at, ()) if at > first else ()), id)
            ]
            if not restored:
                ids[self._bos : self._bos] = early
            restored.append(EncodedTurn(ids, completion))
            start += len(context) + len(completion)
        return restored


def _difference(before: list[int], after: list[int]) -> range:
    """Where `after` has something new."""
    start = shared_length(before, after)
    return range(start, len(after) - shared_length(before[start:][::-1], after[start:][::-1]))
