"""The options that say how rows are read and cut."""

from dataclasses import dataclass, fields
from typing import Any

from gold.options.context import ContextOptions
from gold.options.fields import option, require_at_least, require_one_of, switch


@dataclass(eq=False, repr=False)
class ColumnOptions(ContextOptions):
    """The names that the user gave. They win over the shapes that gold knows."""

    dataset_text_field: str = option("text", "The column of plain text, for rows with no prompt or messages.")
    dataset_messages_field: str | None = option(None, "The column of conversations, if it has another name.")
    dataset_prompt_field: str | None = option(None, "The column of user's questions, if it has another name.")
    dataset_completion_field: str | None = option(None, "The column of answers, if it has another name.")
    chat_prompts: bool | None = switch(
        "Read prompts as a user's turn, or if false as raw text. Unset: raw only in `prompt`.", kw_only=True
    )
    image_folder: str | None = option(
        None, "Where images with relative paths are. Unset: beside the data.", kw_only=True
    )
    fetch_images: bool = option(False, "Download the images that the data gives as addresses.", kw_only=True)

    @staticmethod
    def columns_of(source: Any) -> "ColumnOptions":
        return ColumnOptions(**{entry.name: getattr(source, entry.name) for entry in fields(ColumnOptions)})


@dataclass
class DataOptions(ColumnOptions):
    max_length: int | None = option(1024, "The most tokens of prompt and completion that a model reads.")
    truncation_mode: str = option("keep_start", "Which end of a long row to keep: keep_start or keep_end.")
    chat_template_path: str | None = option(
        None, "A Jinja file, or a tokenizer, with the student's template."
    )
    dataset_num_proc: int | None = option(
        None, "Processes that tokenize rows: the same as dataloader_num_workers."
    )
    eos_token: str | None = option(None, "A token to make the student's EOS.")
    pad_token: str | None = option(None, "A token to pad the student's rows with.")
    shuffle_dataset: bool = option(False, "Shuffle streams and sequential runs too. Others always are.")
    pad_to_multiple_of: int | None = option(None, "Pad each batch's length up to a multiple of this.")
    completion_only_loss: bool | None = option(
        None, "Supervise no assistant turn of the prompt. False is an error."
    )
    assistant_only_loss: bool = option(False, "Require conversations. Other roles are never supervised.")
    reasoning: str | None = option(
        None, "keep or drop. Unset: kept wherever the data or a model writes it.", kw_only=True
    )

    def check_data_options(self) -> None:
        self.check_context_options()
        require_at_least(self, 2, "max_length")
        require_at_least(self, 1, "pad_to_multiple_of", "dataset_num_proc")
        if self.dataset_messages_field and (self.dataset_prompt_field or self.dataset_completion_field):
            raise ValueError(
                "dataset_messages_field holds whole conversations, so name no prompt or completion"
            )
        require_one_of(self, "truncation_mode", "keep_start", "keep_end")
        require_one_of(self, "reasoning", None, "keep", "drop")
