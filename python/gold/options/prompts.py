"""The options that have a model write new prompts, which training and `gold generate` share."""

from dataclasses import dataclass

from gold.options.bounds import NonNegativeInt
from gold.options.fields import option, refuse_without

MOST_NEW_PROMPTS = 100_000


@dataclass(kw_only=True)
class NewPromptOptions:
    new_prompts: NonNegativeInt = option(0, "How many more prompts a model writes, like those of the data.")
    prompt_writer: str | None = option(None, "The hub name or folder of that model. Unset: the teacher.")
    task_description: str | None = option(None, "Tells that model what the prompts ask for.")

    def check_new_prompt_options(self) -> None:
        if not self.new_prompts:
            refuse_without(self, "new_prompts", ["prompt_writer", "task_description"])
        if "://" in (self.prompt_writer or ""):
            raise ValueError(
                "prompt_writer is a hub name or a folder. For a server to write prompts, make it the teacher"
            )
        if self.new_prompts > MOST_NEW_PROMPTS:
            raise ValueError(f"new_prompts is over the limit of {MOST_NEW_PROMPTS:,}")
