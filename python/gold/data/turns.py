"""One model's ids for an episode, and the turns that two models have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class EncodedTurn(NamedTuple):
    context: list[int]
    completion: list[int]


@dataclass(frozen=True)
class Encoded:
    prompt: list[int]
    """The ids from which the model would generate. Never empty."""
    turns: dict[int, EncodedTurn]
    """The supervised turns, by their place in the conversation."""
    unread: int = 0
    """How many tokens of the assistant's turns the template has left out."""


Turns = Sequence[Sequence[EncodedTurn]]
"""A row: for each supervised turn, the student's ids and the teacher's."""


def shared_turns(sides: Sequence[Encoded]) -> Turns:
    """A turn that only one template writes becomes context."""
    rows: list[list[EncodedTurn]] = []
    for side in sides:
        rows.append([])
        before: list[int] = []
        for place, (context, completion) in side.turns.items():
            if all(place in other.turns for other in sides):
                rows[-1].append(EncodedTurn(before + context, completion))
                before = []
            else:
                before += context + completion
    return list(zip(*rows, strict=True)) or [[EncodedTurn(side.prompt, []) for side in sides]]
