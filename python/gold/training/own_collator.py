"""Makes a run and a collator that the user gave it agree."""

import copy
from typing import Any

from gold.config import GOLDConfig
from gold.data.collator import GOLDCollator
from gold.options.defaults import is_unset
from gold.options.fields import changed
from gold.tokens.aligner import Aligner
from gold.training.pairing import COLLATOR_OPTIONS


def adopt_settings(collator: GOLDCollator, args: GOLDConfig) -> None:
    """Where `args` has its default, the run takes the collator's value."""
    settings = {name: getattr(collator, name) for name in COLLATOR_OPTIONS}
    for name in (name for name in changed(args, settings) if getattr(args, name) != settings[name]):
        raise ValueError(f"{name} is {getattr(args, name)!r} in args but {settings[name]!r} in data_collator")
    if collator.max_length is not None and args.can_sample:
        settings["max_completion_length"] = collator.max_completion_length = collator._reserve(
            collator.max_length
        )
    for name, value in settings.items():
        setattr(args, name, value)


def is_trls_chat_collator(collator: Any) -> bool:
    """TRL's GOLD builds its batches with this one, whose job `GOLDCollator` does here."""
    kind = type(collator)
    return kind.__name__ == "DataCollatorForChatML" and kind.__module__.startswith("trl.")


def with_settings_of_trls_collator(collator: Any, args: GOLDConfig) -> GOLDConfig:
    """Returns a copy of `args` in which that collator's length and columns fill in what is unset."""
    args = copy.copy(args)
    if is_unset(args, "max_length"):
        args.max_length = collator.max_length
    if collator.messages_key != "messages" and args.dataset_messages_field is None:
        args.dataset_messages_field = collator.messages_key
    return args


def check_tokenizers(given: Aligner, aligner: Aligner, args: GOLDConfig) -> None:
    for vocabulary, expected in ((given.student, aligner.student), (given.teacher, aligner.teacher)):
        if not vocabulary.core.spells_like(expected.core):
            raise ValueError(f"data_collator's aligner has another tokenizer than the {expected.role}'s")
        if expected.processor is not None:
            vocabulary.processor = expected.processor = vocabulary.processor or expected.processor
    for name, attribute in (("chat_template_path", "chat_template"), ("eos_token", "eos_token")):
        if (
            getattr(args, name)
            and len({getattr(side.student.tokenizer, attribute) for side in (given, aligner)}) > 1
        ):
            raise ValueError(f"{name} is set in args, but data_collator's tokenizer has another {attribute}")
