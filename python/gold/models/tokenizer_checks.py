"""Whether a tokenizer is the one that a model's embeddings were trained with."""

import math
import random
import warnings
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from gold.models.sharding.weights import is_sharded
from gold.tokens.vocabulary import load_tokenizer

_PLAIN_TEXT = (
    "The weather was fine in the morning, so we went for a walk along the river. On the way back it began "
    "to rain, and we had to wait under a bridge. When we got home, my sister made a pot of tea, and we sat "
    "by the window and talked about what we would do the next day."
)
_WRITTEN_TOKENS = 16
# As shares of a uniform guess's entropy, and of the loss on the same tokens in a random order.
_ENTROPY_OF_A_TRAINED_MODEL = 0.4
_LOSS_OF_A_READER = 0.9


def check_against_own(tokenizer: Any, name: str, options: dict[str, Any], role: str, option: str) -> None:
    """Refuses a `tokenizer` whose ids mean something else in the one that is saved with the model `name`.

    It may have more tokens, and other special ones, as a chat model's has beside its base's.
    """
    try:
        own = load_tokenizer(name, **options)
    except (OSError, ValueError):
        return
    if not (hasattr(own, "backend_tokenizer") and hasattr(tokenizer, "backend_tokenizer")):
        return
    added = own.added_tokens_decoder.keys() | tokenizer.added_tokens_decoder.keys()
    given = {id: token for token, id in tokenizer.get_vocab().items()}
    differing = {
        id: token
        for token, id in own.get_vocab().items()
        if id not in added and given.get(id, token) != token
    }
    if differing:
        id = min(differing)
        raise ValueError(
            f"{option} is not the tokenizer of the {role} {name!r}: {len(differing):,} ids differ, and the "
            f"model reads id {id} as {differing[id]!r}, not {given[id]!r}. Leave it out, since gold needs no "
            "shared tokenizer. To change a model's tokenizer, give the model embeddings for the new one, "
            "save both into one folder with save_pretrained, and pass that folder"
        )


def check_nameless_teacher(teacher: Any, tokenizer: Any) -> None:
    """Refuses the student's `tokenizer` for a teacher that has learnt some language but cannot read it."""
    can_run = not is_sharded(teacher) and hasattr(tokenizer, "backend_tokenizer")
    can_read = _can_read(teacher, tokenizer) if can_run else None
    if can_read is None:
        warnings.warn(
            "the teacher has no name, so it is taken to share the student's tokenizer. Its predictions "
            "cannot confirm that. If it does not, set teacher_tokenizer_name_or_path",
            stacklevel=3,
        )
    elif not can_read:
        raise ValueError(
            "the teacher has no name to load a tokenizer from, and in the student's tokenizer it predicts "
            "plain English no better than shuffled tokens: set teacher_tokenizer_name_or_path"
        )


@torch.no_grad()
def _can_read(model: Any, tokenizer: Any) -> bool | None:
    """Whether the order of a text's tokens helps the model. None if it is too little trained to tell."""
    ids = tokenizer(_PLAIN_TEXT)["input_ids"]
    ids = ids[: getattr(model.config.get_text_config(), "max_position_embeddings", len(ids))]
    shuffled = ids[:1] + random.Random(0).sample(ids[1:], len(ids) - 1)
    if max(ids) >= model.get_input_embeddings().num_embeddings:
        return False

    def logits(tokens: list[int]) -> torch.Tensor:
        inputs = torch.tensor([tokens], device=model.device)
        output = model(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False)
        return output.logits[0, -len(tokens) :].float().cpu()

    def loss(tokens: list[int]) -> float:
        return float(cross_entropy(logits(tokens)[:-1], torch.tensor(tokens[1:])))

    if loss(ids) < _LOSS_OF_A_READER * loss(shuffled):
        return True
    # A trained model is sure of the text that it writes itself, whatever its tokenizer.
    written, entropy = ids[:1], 0.0
    for _ in range(min(_WRITTEN_TOKENS, len(ids) - 1)):
        last = logits(written)[-1]
        entropy += float(torch.special.entr(last.softmax(-1)).sum()) / math.log(len(last))
        written.append(int(last.argmax()))
    return False if entropy < _ENTROPY_OF_A_TRAINED_MODEL * (len(written) - 1) else None
