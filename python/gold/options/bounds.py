"""The values that an option may take. They stand in its annotation, and `check_bounds` reads them there."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, get_args


@dataclass(frozen=True)
class Range:
    """Finite numbers between two limits. None passes too, since it means that the option is unset."""

    least: float = -math.inf
    most: float = math.inf
    allows_least: bool = True

    def check(self, name: str, value: Any) -> None:
        if value is None:
            return
        if not isinstance(value, Real) or not math.isfinite(value):
            raise ValueError(f"{name} must be a finite number, got {value!r}")
        if not self.allows_least and float(value) <= self.least:
            raise ValueError(f"{name} must be above {self.least}, got {value!r}")
        if not self.least <= float(value) <= self.most:
            wanted = (
                f"between {self.least} and {self.most}" if self.most < math.inf else f"at least {self.least}"
            )
            raise ValueError(f"{name} must be {wanted}, got {value!r}")


class OneOf:
    def __init__(self, *choices: str | None) -> None:
        self._choices = list(choices)

    def check(self, name: str, value: object) -> None:
        if value not in self._choices:
            raise ValueError(f"{name} must be one of {self._choices}, got {value!r}")


Finite = Annotated[float, Range()]
NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(0, allows_least=False)]
Share = Annotated[float, Range(0, 1)]
PositiveShare = Annotated[float, Range(0, 1, allows_least=False)]
NonNegativeInt = Annotated[int, Range(0)]
PositiveInt = Annotated[int, Range(1)]
Port = Annotated[int, Range(1, 65535)]
# One token to read, and one to predict.
LENGTHS = Range(2)
Length = Annotated[int, LENGTHS]

_DTYPES = "auto", "float32", "bfloat16", "float16"
Dtype = Annotated[str, OneOf(*_DTYPES)]
OptionalDtype = Annotated[str | None, OneOf(None, *_DTYPES)]
Reasoning = Annotated[str | None, OneOf(None, "keep", "drop")]


def check_bounds(options: object) -> None:
    """Raises for an attribute of `options` whose value its annotation does not allow.

    A field's metadata cannot hold the bounds, since transformers' parser hands all of that to argparse.
    """
    for cls in type(options).__mro__:
        for name, annotation in inspect.get_annotations(cls).items():
            for bound in _bounds_in(annotation):
                bound.check(name, getattr(options, name))


def _bounds_in(annotation: object) -> Iterator[Range | OneOf]:
    for part in get_args(annotation):
        if isinstance(part, Range | OneOf):
            yield part
        else:
            yield from _bounds_in(part)
