"""A rough estimate of the memory that training needs, from the models' shapes."""

from collections.abc import Sequence
from typing import Any

from gold.config import GOLDConfig
from gold.loss.backends import chunk_size_for
from gold.models.profile import Profile
from gold.models.sharing import frozen_weights
from gold.training.distiller import Pairing

# What a transformer layer keeps for its backward pass, in multiples of its input.
_SAVED_BY_A_LAYER = 20


def estimate(student: Any, pairings: Sequence[Pairing], args: GOLDConfig, length: int) -> dict[str, float]:
    """Bytes by purpose, for batches of rows that are `length` tokens long. Assumes Adam."""
    config = student.config.get_text_config()
    layers, element = config.num_hidden_layers, 2 if args.bf16 or args.fp16 else 4
    saved = layers + _SAVED_BY_A_LAYER if args.gradient_checkpointing else layers * _SAVED_BY_A_LAYER
    tokens = args.per_device_train_batch_size * length
    ids = Profile.of(student).head_width + max(pairing.teacher.profile.head_width for pairing in pairings)
    chunk = min(tokens, chunk_size_for(args.device.type, student.dtype, ids))
    return {
        "student": _weight_bytes(student, args.model_init_kwargs, held := set[Any]()),
        "gradients and optimizer": 3
        * sum(weight.nbytes for weight in student.parameters() if weight.requires_grad),
        **{
            "teacher" if id is None else f"teacher {id!r}": 0
            if teacher.model in (None, student)
            else _weight_bytes(
                teacher.model,
                args.teacher_model_init_kwargs,
                held if id or args.teacher_model_kind else set(),
            )
            for _, teacher, id in pairings
        },
        "activations": tokens * config.hidden_size * saved * element,
        "logits": chunk * ids * element,
    }


def _weight_bytes(model: Any, options: Any, held: set[Any]) -> float:
    """Without the frozen weights of a base that is `held` already, and which this one then joins."""
    frozen = {
        weight: (model.config.name_or_path, name, weight.dtype) for name, weight in frozen_weights(model)
    }
    shared = {weight for weight, key in frozen.items() if key in held and "lora_" not in key[1]}
    held.update(frozen.values())
    quantisation = (options or {}).get("quantization_config") or {}
    sizes = {"load_in_4bit": 0.5, "load_in_8bit": 1}
    packed = next((size for name, size in sizes.items() if dict(quantisation).get(name)), None)
    whole = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    return sum(
        weight.numel() * packed if packed and weight.ndim > 1 and weight not in whole else weight.nbytes
        for weight in model.parameters()
        if weight not in shared
    )
