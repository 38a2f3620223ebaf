"""Fills in unset options, and keeps what was chosen and why, for the screen and for the run's record."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gold.config import CHECKPOINTING_NAMES, GOLDConfig
from gold.options.fields import TRL_DEFAULTS, is_unset

HEADING = "Chosen for this run. Set a flag to choose otherwise"
_TOPICS = (
    "rate",
    "adapter",
    "recipe",
    "prompts",
    "steps",
    "lengths",
    "batch",
    "precision",
    "held out",
    "student",
)
_WIDTH = 110


class Choice(NamedTuple):
    topic: str
    reason: str
    flags: dict[str, Any]
    """The options that would change it, with the values that they have."""


class Choices:
    """Sets options in `args`, the trainer's own copy. What the user has set is never changed."""

    def __init__(self, args: GOLDConfig, recorded: Mapping[str, Any] | None = None) -> None:
        """`recorded` are the settings of the run that is resumed, which win over any new choice."""
        self.args, self._copies = args, list[GOLDConfig]()
        self.made: list[Choice] = []
        self.replaced: dict[str, tuple[Any, Any]] = {}
        """By name, each option's value before and after it was chosen."""
        if recorded and args.defaults is None and recorded["defaults"]:
            self._assign("defaults", recorded["defaults"])
        self._fixed = recorded or (TRL_DEFAULTS if args.defaults == "trl" else {})
        self._source = "as when the run began" if recorded else "TRL's defaults"

    def share_with(self, copies: Sequence[GOLDConfig]) -> None:
        """Each of several teachers has a copy of the options, which must get the choices too."""
        self._copies = list(copies)
        for name, (_, value) in self.replaced.items():
            self._assign(name, value)

    @property
    def teachers_args(self) -> Sequence[GOLDConfig]:
        """The options as each teacher has them, with any of its own."""
        return self._copies or [self.args]

    def is_open(self, name: str) -> bool:
        """Whether gold is to work out the option `name`."""
        return is_unset(self.args, name) and name not in self._fixed

    def choose(self, topic: str, reason: str, **values: Any) -> None:
        """Gives those of `values` that are unset their value, and notes the `reason` under `topic`."""
        unset = [name for name in values if is_unset(self.args, name)]
        was_open = any(map(self.is_open, unset))
        self.fill(**values)
        if unset:
            flags = {name: getattr(self.args, name) for name in unset}
            self.note(topic, reason if was_open else self._source, **flags)

    def fill(self, **values: Any) -> None:
        """As `choose`, for options that merely follow from a choice and need no line of their own."""
        self.insist(**{name: self._fixed.get(name, value) for name, value in values.items()})

    def insist(self, **values: Any) -> None:
        """As `fill`, where this run could not work with TRL's value or with the recorded one."""
        for name, value in values.items():
            if is_unset(self.args, name):
                self._assign(name, value)

    def note(self, topic: str, reason: str, **flags: Any) -> None:
        self.made.append(Choice(topic, reason, flags))

    def differ_from(self, recorded: Mapping[str, Any]) -> bool:
        """Whether the run with the `recorded` settings had other values for options that are unset here."""
        names = {*self.replaced, *(["defaults"] if self.args.defaults is None else [])}
        return any(getattr(self.args, name) != recorded[name] for name in names)

    def undo(self) -> None:
        """Unsets the chosen options again, except those that the user has assigned to since."""
        for name, (before, chosen) in self.replaced.items():
            if getattr(self.args, name) == chosen:
                self._set(name, before)

    def text(self) -> str:
        """A line or two for each topic: the flags, and then the reason."""
        lines = []
        for topic in _TOPICS:
            made = [choice for choice in self.made if choice.topic == topic]
            flags = " ".join(
                _flag(*item) for choice in made for item in choice.flags.items() if item[1] is not None
            )
            reasons = "; ".join(dict.fromkeys(choice.reason for choice in made))
            for number, part in enumerate(filter(None, [flags, reasons])):
                label = ("" if number else topic).ljust(10)
                lines += textwrap.wrap(
                    part, _WIDTH - 2, initial_indent=label, subsequent_indent=" " * 10, break_on_hyphens=False
                )
        return "\n".join(lines)

    def _assign(self, name: str, value: object) -> None:
        before = self.replaced[name][0] if name in self.replaced else getattr(self.args, name)
        self.replaced[name] = before, value
        self._set(name, value)

    def _set(self, name: str, value: object) -> None:
        names = CHECKPOINTING_NAMES if name in CHECKPOINTING_NAMES else [name]
        for config in (self.args, *self._copies):
            for each in names:
                setattr(config, each, value)


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name} {str(value).lower()}"
    return f"--{name} {value:g}" if isinstance(value, float) else f"--{name} {value}"
