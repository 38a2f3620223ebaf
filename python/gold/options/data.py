"""The options that say how rows are read and cut, and what only the teacher reads."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, NamedTuple

from gold.options.fields import (
    LENGTHS,
    UNSET_LENGTH,
    NonNegative,
    OneOf,
    PositiveInt,
    Reasoning,
    changed,
    chosen,
    option,
    refuse_without,
    switch,
)

# The options that say what only the teacher reads.


PROMPT, CONTEXT = "{prompt}", "{privileged_context}"
DEFAULT_TEMPLATE = f"{PROMPT}\n\n{CONTEXT}"
_RECORDED = ("teacher_system_prompt", "teacher_prompt_template", "use_privileged_context")


@dataclass(eq=False, repr=False, kw_only=True)
class ContextOptions:
    use_privileged_context: bool = option(False, "Show the teacher a column that the student never reads.")
    teacher_prompt_template: str | None = option(
        None, "The teacher's last user turn, made of {prompt} and {privileged_context}."
    )
    privileged_context_column: str = option("privileged_context", "The column that only the teacher reads.")
    teacher_system_prompt: str | None = option(
        None, "A system prompt for every row, which only the teacher reads."
    )

    @property
    def has_teacher_context(self) -> bool:
        return bool(self.use_privileged_context or self.teacher_system_prompt)

    @property
    def teacher_context(self) -> dict[str, Any]:
        """Those options that are set and decide what the teacher reads, as a store records them."""
        names = [*_RECORDED, *changed(self, ["privileged_context_column"])]
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def has_context_of(self, recorded: Mapping[str, Any] | None) -> bool:
        """Whether the teacher reads what it read for a store."""
        return all((getattr(self, name) or None) == (recorded or {}).get(name) for name in _RECORDED)

    def adopt_teacher_context(self, recorded: Mapping[str, Any]) -> None:
        """Has a live teacher read what it read for a store, except where it is given something else."""
        for name in _RECORDED:
            if recorded.get(name) and not getattr(self, name):
                setattr(self, name, recorded[name])

    def check_context_options(self) -> None:
        for name in CONTEXT_OPTIONS[1:]:
            text = getattr(self, name)
            if text is not None and not (isinstance(text, str) and text.strip()):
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


COLUMN_FIELDS = (
    "dataset_prompt_field",
    "dataset_completion_field",
    "dataset_messages_field",
    "dataset_text_field",
)
CONTEXT_OPTIONS = tuple(entry.name for entry in fields(ContextOptions))


# The options that say how rows are read and cut.


# How the chat templates of the common families open, as in <|im_start|>, [INST] and <start_of_turn>.
_TEMPLATE_OPENING = re.compile(r"\s*(<s>|<bos>)?\s*(<[|｜][^<>\s]+[|｜]>|\[INST\]|<start_of_turn>)")


def opens_a_template(text: str) -> bool:
    return bool(_TEMPLATE_OPENING.match(text))


class PromptRules(NamedTuple):
    """How a run reads the column `prompt`. The defaults are TRL's: raw text, which `completion` continues."""

    is_chat: bool = False
    """Whether some model has a chat template, so that a bare prompt is a user's turn."""
    template_endings: tuple[str, ...] = ()
    """What those templates write after a user's turn, up to where the answer begins."""
    answer_columns: tuple[str, ...] = ("completion",)
    is_strict: bool = False
    """Whether blank text counts as missing, and a column that a row plainly needs may not go unread."""
    are_open_chats_prompts: bool = False
    """Whether a conversation that ends on the user's turn is only a prompt, such as a few-shot one."""
    judged_column: str | None = None
    """The column of right answers, if the user names one. A false there does not mark a row as bad."""
    may_be_blank: bool = False
    """Whether an environment adds to each prompt, and so may give all of it."""

    def is_in_template(self, prompt: object) -> bool:
        """Whether `prompt` is text that is already written in a chat template."""
        if not (self.is_chat and isinstance(prompt, str)):
            return False
        return prompt.rstrip().endswith(self.template_endings) or opens_a_template(prompt)


@dataclass(eq=False, repr=False, kw_only=True)
class ColumnOptions(ContextOptions):
    """The names that the user gave. They win over the shapes that gold knows."""

    dataset_text_field: str = option("text", "The column of plain text, for rows with no prompt or messages.")
    dataset_messages_field: str | None = option(None, "The column of conversations, if it has another name.")
    dataset_prompt_field: str | None = option(None, "The column of user's questions, if it has another name.")
    dataset_completion_field: str | None = option(None, "The column of answers, if it has another name.")
    chat_prompts: bool | None = switch(
        "Read prompts as a user's turn, or if false as raw text. Unset: a turn, if a model has a template."
    )
    image_folder: str | None = option(None, "Where images with relative paths are. Unset: beside the data.")
    fetch_images: bool = option(False, "Download the images that the data gives as addresses.")

    # Not an option: whoever has loaded the tokenizers sets it.
    prompt_rules = PromptRules()

    @staticmethod
    def columns_of(source: Any, rules: PromptRules | None = None) -> "ColumnOptions":
        """A copy of `source`'s column options, which reads by `rules`, or else by those of `source`."""
        names = [entry.name for entry in fields(ColumnOptions)]
        columns = ColumnOptions(**{name: getattr(source, name) for name in names})
        own = source.prompt_rules
        columns.prompt_rules = own if rules is None else rules._replace(judged_column=own.judged_column)
        return columns


@dataclass(kw_only=True)
class DataOptions(ColumnOptions):
    max_length: int | None = option(
        UNSET_LENGTH, "The most tokens of prompt and completion that a model reads. Unset: from the data."
    )
    truncation_mode: Annotated[str, OneOf(None, "split", "keep_start", "keep_end")] = chosen(
        "Which end of a long row to keep: keep_start or keep_end. Unset: split, which is keep_start "
        "except that a long document is taught in windows."
    )
    chat_template_path: str | None = option(
        None, "A Jinja file, or a tokenizer, with the student's template."
    )
    dataset_num_proc: PositiveInt | None = option(
        None, "Processes that tokenize rows: the same as dataloader_num_workers."
    )
    eos_token: str | None = option(None, "A token to make the student's EOS.")
    pad_token: str | None = option(None, "A token to pad the student's rows with.")
    shuffle_dataset: bool = option(False, "Shuffle streams and sequential runs too. Others always are.")
    pad_to_multiple_of: PositiveInt | None = option(None, "Pad each batch's length up to a multiple of this.")
    completion_only_loss: bool | None = option(
        None, "Supervise no assistant turn of the prompt. False is an error."
    )
    assistant_only_loss: bool = option(False, "Require conversations. Other roles are never supervised.")
    reasoning: Reasoning = option(
        None, "keep, keep_unfinished or drop. Unset: kept wherever the data or a model writes it."
    )
    dataset_test_size: NonNegative = chosen(
        "Hold out this share of the prompts, or this many. Unset: a tenth."
    )

    def check_data_options(self) -> None:
        self.check_context_options()
        if self.max_length != UNSET_LENGTH:
            LENGTHS.check("max_length", self.max_length)
        if self.dataset_messages_field and (self.dataset_prompt_field or self.dataset_completion_field):
            raise ValueError(
                "dataset_messages_field holds whole conversations, so name no prompt or completion"
            )
