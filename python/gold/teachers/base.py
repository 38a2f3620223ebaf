"""A teacher is anything that can say how likely each next token of a text is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from gold.config import GOLDConfig
from gold.data.example import Example
from gold.data.tensors import Pixels
from gold.generation.base import Generator
from gold.loss.projections import Distributions
from gold.loss.top_k import TopK
from gold.models.profile import Profile
from gold.vllm.scoring import Text

T = TypeVar("T")


class Request(NamedTuple):
    """One batch in the teacher's own ids, padded on the right, with the examples that it was made from."""

    input_ids: Tensor
    attention_mask: Tensor
    positions: NDArray[np.int64]
    """In the flattened rows, the positions whose next token is to be predicted."""
    examples: Sequence[Example]
    pixels: Pixels | None = None

    def only(self, rows: NDArray[np.int64]) -> "Request":
        """Returns the request for just those `rows`, which are in order and hold all of the positions."""
        if len(rows) == len(self.input_ids):
            return self
        width = self.input_ids.shape[1]
        positions = np.searchsorted(rows, self.positions // width) * width + self.positions % width
        examples = [self.examples[row] for row in rows] if self.examples else ()
        return Request(self.input_ids[rows], self.attention_mask[rows], positions, examples, self.pixels)

    def texts(self) -> list[Text]:
        """Every row without its padding. One may have nothing to score."""
        rows, columns = np.divmod(self.positions + 1, self.input_ids.shape[1])
        is_real = self.attention_mask.cpu().numpy() != 0
        places = is_real.cumsum(axis=1) - 1
        return [
            Text(ids[is_real[row]].tolist(), places[row, columns[rows == row]].tolist())
            for row, ids in enumerate(self.input_ids.cpu().numpy())
        ]


class UnavailableError(ConnectionError):
    """All processes have given up on a teacher or on vLLM, before the step changed any weight."""


def or_unavailable(action: Callable[[], T]) -> T:
    """Runs `action`, which fails on all processes or on none. Its failure has the trainer save its steps."""
    try:
        return action()
    except (OSError, ValueError) as error:
        raise UnavailableError(str(error)) from error


class Teacher(Protocol):
    """All processes make each call together."""

    @property
    def model(self) -> Any:
        """The weights that this process holds, or None."""

    @property
    def is_remote(self) -> bool:
        """Whether it works while this process does. It is then asked a step ahead, and waited for late."""

    @property
    def profile(self) -> Profile:
        """The size of its vocabulary, its stop tokens and how much it can read."""

    def submit(self, request: Request) -> AbstractContextManager[Distributions]:
        """May start the work, ahead of the step. Entering the result waits for it."""

    @property
    def generator(self) -> Generator | None:
        """What writes its own completions, if it can."""

    def describe(self) -> dict[str, Any]:
        """For the record: a `name`, `revision`, `commit` and `fingerprint`."""


class ExternalTeacher(ABC):
    """A `Teacher` that is no transformers model, such as a server. It is opened before any model loads."""

    tokenizer: PreTrainedTokenizerBase
    profile: Profile
    generator: Generator | None = None
    model: Any = None
    is_remote = False

    @staticmethod
    @abstractmethod
    def is_chosen(name: object, args: GOLDConfig) -> bool:
        """Whether the teacher's `name`, which may be None, or its options ask for this kind."""

    @staticmethod
    @abstractmethod
    def open(name: Any, args: GOLDConfig) -> "ExternalTeacher": ...

    @abstractmethod
    def submit(self, request: Request) -> AbstractContextManager[Distributions]:
        """Entering the result gives a `TopK`, or an object whose `logits` takes a slice of the positions."""

    @abstractmethod
    def describe(self) -> dict[str, Any]: ...


@dataclass
class NullTeacher:
    """Has no scores for any token. It is the teacher in fine-tuning, and where only rewards teach."""

    profile: Profile
    identity: dict[str, Any]
    model: Any = None
    generator: Generator | None = None
    is_remote = False

    @classmethod
    def named(cls, name: str, profile: Profile) -> "NullTeacher":
        return cls(profile, {"name": name, "revision": None, "commit": None, "fingerprint": "none"})

    @classmethod
    def only_writing(cls, teacher: Teacher) -> "NullTeacher":
        """Returns a teacher that writes answers as `teacher` does, and is never run to score them."""
        return cls(teacher.profile, teacher.describe(), teacher.model, teacher.generator)

    def submit(self, request: Request) -> AbstractContextManager[Distributions]:
        realised = request.input_ids.flatten()[request.positions + 1].tolist()
        none: list[Any] = [()] * len(realised)
        return nullcontext(
            TopK.of_lists(realised, none, none, self.profile.head_width, [0.0] * len(realised))
        )

    def describe(self) -> dict[str, Any]:
        return self.identity
