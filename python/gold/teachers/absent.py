"""Stands in for the teacher of a run that learns from rewards alone."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from gold.loss.distributions import Distributions
from gold.loss.top_k import TopK
from gold.models.profile import Profile
from gold.teachers.protocol import Request


@dataclass
class NullTeacher:
    """It has no scores for any token, as a store of text has none."""

    profile: Profile
    model: Any = None
    is_remote, generator = False, None

    def submit(self, request: Request) -> AbstractContextManager[Distributions]:
        realised = request.input_ids.flatten()[request.positions + 1].tolist()
        none: list[Any] = [()] * len(realised)
        return nullcontext(
            TopK.of_lists(realised, none, none, self.profile.head_width, [0.0] * len(realised))
        )

    def describe(self) -> dict[str, Any]:
        return {"name": "rewards alone", "revision": None, "commit": None, "fingerprint": "none"}
