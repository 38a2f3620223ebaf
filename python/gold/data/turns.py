"""The ids that the models read for a row."""

from collections.abc import Sequence
from typing import NamedTuple


class EncodedTurn(NamedTuple):
    """What one model reads for one turn."""

    context: list[int]
    completion: list[int]


Turns = Sequence[Sequence[EncodedTurn]]
"""A row: for each supervised turn, the student's sample and the teacher's."""
