"""A row as text, which any model can read."""

from dataclasses import dataclass, field
from typing import Any

from gold.tokens.chat import Message


@dataclass(frozen=True)
class Episode:
    prompt: str | list[Message]
    completion: str | None
    last_turn: Message | None = None
    """The completion's whole message, if a template writes more of it than its content."""
    prompt_turns: int = 0
    """How many messages the data calls the prompt."""
    template_options: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0
    columns: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The names, in lower case, that the text came from."""
    sampled_by: str | None = None
    """The role of the model that wrote the completion. Earlier turns are then only context."""
    is_cut_off: bool = False
    """Whether the completion ends without a stop token."""

    @property
    def conversational(self) -> bool:
        return not isinstance(self.prompt, str)
