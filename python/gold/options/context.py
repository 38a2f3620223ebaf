"""The options that say what only the teacher reads."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from gold.options.fields import option, refuse_without

PROMPT, CONTEXT = "{prompt}", "{privileged_context}"
DEFAULT_TEMPLATE = f"{PROMPT}\n\n{CONTEXT}"
_RECORDED = ("teacher_system_prompt", "teacher_prompt_template", "use_privileged_context")


@dataclass(eq=False, repr=False)
class ContextOptions:
    use_privileged_context: bool = option(False, "Show the teacher a column that the student never reads.")
    teacher_prompt_template: str | None = option(
        None, "The teacher's last user turn, made of {prompt} and {privileged_context}."
    )
    privileged_context_column: str = option("privileged_context", "The column that only the teacher reads.")
    teacher_system_prompt: str | None = option(
        None, "A system prompt for every row, which only the teacher reads.", kw_only=True
    )

    @property
    def has_teacher_context(self) -> bool:
        return bool(self.use_privileged_context or self.teacher_system_prompt)

    @property
    def teacher_context(self) -> dict[str, Any]:
        """Those options that are set and decide what the teacher reads, as a store records them."""
        return {name: getattr(self, name) for name in _RECORDED if getattr(self, name)}

    def adopt_teacher_context(self, recorded: Mapping[str, Any]) -> None:
        """Has a live teacher read what it read for a store, except where it is given something else."""
        for name in _RECORDED:
            if recorded.get(name) and not getattr(self, name):
                setattr(self, name, recorded[name])

    def check_context_options(self) -> None:
        for name in CONTEXT_OPTIONS[1:]:
            if (text := getattr(self, name)) is not None and not (isinstance(text, str) and text.strip()):
                raise ValueError(f"{name} must be text that is not blank, got {text!r:.80}")
        if not self.use_privileged_context:
            refuse_without(self, "use_privileged_context=True", CONTEXT_OPTIONS[1:3])
        template = self.teacher_prompt_template or DEFAULT_TEMPLATE
        if PROMPT not in template:
            raise ValueError(f"teacher_prompt_template must contain {PROMPT}, got {template!r:.80}")
        if CONTEXT not in template:
            raise ValueError(
                f"teacher_prompt_template has no {CONTEXT}, so no model would read the column "
                f"{self.privileged_context_column!r}. Add it, or give an instruction that is the same for "
                "all rows as teacher_system_prompt"
            )


CONTEXT_OPTIONS = tuple(entry.name for entry in fields(ContextOptions))
