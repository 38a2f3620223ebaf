"""What the other parts need to know of a model, found without running it."""

import os
from contextlib import suppress
from typing import Any, NamedTuple

from transformers import AutoConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from gold.tokens.adapters import without_adapter
from gold.tokens.vocabulary import Vocabulary

_UNSTATED_LENGTH, _LEAST_ROTARY_LENGTH = 32_768, 1024


class Profile(NamedTuple):
    head_width: int
    """How many logits the model gives."""
    stop_ids: list[int]
    context_length: int | None
    """The most positions that it can read. Rotary embeddings have no hard limit."""

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Profile":
        config, ids = model.config.get_text_config(), model.generation_config.eos_token_id
        head = model.get_output_embeddings()
        # With `ensure_weight_tying`, peft's copy of the head has its two sizes the wrong way round.
        head = getattr(head, "original_module", head)
        width = getattr(head, "out_features", None) or config.vocab_size
        is_rotary = getattr(config, "rope_parameters", None)
        return cls(
            width, _stops(ids, width), None if is_rotary else getattr(config, "max_position_embeddings", None)
        )

    @classmethod
    def without_weights(
        cls, name: str, tokenizer: PreTrainedTokenizerBase, options: dict[str, Any]
    ) -> "Profile":
        """From the configuration files beside a tokenizer, or an adapter's base, as far as there are any."""
        width, positions = len(tokenizer), None
        stop_ids = generation_defaults(name, options).eos_token_id
        with suppress(OSError, ValueError):
            name, options = without_adapter(name, options)
        if stop_ids is None:
            stop_ids = generation_defaults(name, options).eos_token_id
        with suppress(OSError, ValueError, AttributeError):
            config = AutoConfig.from_pretrained(os.path.expanduser(name), **options).get_text_config()
            width, positions = config.vocab_size, config.max_position_embeddings
        return cls(width, _stops(stop_ids, width), positions)


def _stops(ids: int | list[int] | None, width: int) -> list[int]:
    # Small models are often built from a config whose default EOS they do not have.
    return [id for id in ([ids] if isinstance(ids, int) else ids or []) if 0 <= id < width]


def generation_defaults(name: str, options: dict[str, Any]) -> GenerationConfig:
    with suppress(OSError, ValueError):
        return GenerationConfig.from_pretrained(os.path.expanduser(name), **options)
    return GenerationConfig()


def first_misfit(vocabulary: Vocabulary, width: int) -> int | None:
    """Returns an id that the tokenizer can emit, and that a model with so many does not have."""
    beyond = (id for id in range(width, len(vocabulary.core)) if vocabulary.core.token_bytes(id))
    needed = (id for id in (*vocabulary.stop_ids, vocabulary.tokenizer.pad_token_id or 0) if id >= width)
    return next(beyond, None) or next(needed, None)


def check_fit(vocabulary: Vocabulary, width: int) -> None:
    """Refuses a tokenizer that can emit ids which the model does not have."""
    id = first_misfit(vocabulary, width)
    if id is not None:
        raise ValueError(
            f"the {vocabulary.role}'s tokenizer {vocabulary.tokenizer.name_or_path!r} uses id {id}, "
            f"but the model has only {width} ids. It is another model's, or the embeddings need resizing"
        )


def trained_length(model: Any) -> int:
    """The most tokens that `model` was trained to read. A rotary one can read more, but badly."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return Profile.of(model).context_length or max(positions or _UNSTATED_LENGTH, _LEAST_ROTARY_LENGTH)


def usable_length(max_length: int | None, sampled_tokens: int, *readers: Profile) -> int | None:
    """`max_length`, lowered to what every model can read. It must leave room for a prompt."""
    length = min(filter(None, [max_length, *(reader.context_length for reader in readers)]), default=None)
    if length is not None and sampled_tokens >= length:
        raise ValueError(
            f"max_completion_length={sampled_tokens} leaves no room for a prompt in {length} positions"
        )
    return length
