"""The flags of `gold derive`, which are also the keywords of `gold.derive`."""

from dataclasses import dataclass

from gold.options.data import CONTEXT_OPTIONS, ColumnOptions
from gold.options.fields import NonNegativeInt, PositiveInt, changed, check_bounds, option, refuse_without

CHANGES = ("tokenizer", "add_tokens", "drop_unused_tokens", "num_layers", "intermediate_size")
ABOUT_THE_DATA = (
    *("dataset_config", "dataset_train_split", "dataset_text_field", "dataset_messages_field"),
    *("dataset_prompt_field", "dataset_completion_field", "chat_prompts"),
)
_WHOLE_NUMBERS = ("add_tokens", "num_layers", "intermediate_size", "num_texts", "seed")


@dataclass(kw_only=True)
class DeriveOptions(ColumnOptions):
    model: str | None = option(None, "The source: a hub name or a folder. It is never changed.")
    output_dir: str | None = option(None, "A new or empty folder.")
    tokenizer: str | None = option(None, "Another tokenizer: a hub name or a folder.")
    add_tokens: PositiveInt | None = option(None, "Add so many tokens: those that shorten the data most.")
    drop_unused_tokens: bool = option(False, "Drop the tokens that the data never needs.")
    num_layers: PositiveInt | None = option(None, "Keep so many layers.")
    intermediate_size: PositiveInt | None = option(None, "Keep so many neurons in each MLP.")
    dataset_name: str | None = option(None, "A hub name, a folder or a file. Unset: the model writes texts.")
    dataset_config: str | None = option(None, "The configuration of a hub data set.")
    dataset_train_split: str = option("train", "The split to fit the student to.")
    num_texts: PositiveInt = option(2048, "How many texts the model writes, where there is no data.")
    seed: NonNegativeInt = option(0, "Picks the rows that are measured, and seeds what the model writes.")
    trust_remote_code: bool = option(False, "Let the model and the tokenizers run their own code.")

    def __post_init__(self) -> None:
        check_bounds(self)
        for name in ("model", "output_dir"):
            if not getattr(self, name):
                raise ValueError(f"--{name} is required")
        for name in _WHOLE_NUMBERS:
            if not isinstance(getattr(self, name), int | None):
                raise ValueError(f"{name} must be a whole number, got {getattr(self, name)!r}")
        if not changed(self, CHANGES):
            raise ValueError(f"say what to change, with any of --{', --'.join(CHANGES)}")
        for name in changed(self, [*CONTEXT_OPTIONS, "image_folder", "fetch_images"]):
            raise ValueError(f"{name} is only for training. Give it to gold train")

    def check_source_of_text(self, has_data: bool) -> None:
        if has_data and changed(self, ["num_texts"]):
            raise ValueError("num_texts is for a model that writes its own texts. Leave out that or the data")
        if not has_data:
            refuse_without(self, "a dataset_name", ["add_tokens", "drop_unused_tokens", *ABOUT_THE_DATA])

    @property
    def hub_options(self) -> dict[str, bool]:
        return {"trust_remote_code": self.trust_remote_code}
