"""A rough estimate of the memory that training needs, from the models' shapes."""

from typing import Any

from gold.config import GOLDConfig
from gold.loss.backends import chunk_size_for
from gold.models.profile import Profile
from gold.teachers.protocol import Teacher

# What a transformer layer keeps for its backward pass, in multiples of its input.
_SAVED_BY_A_LAYER = 20


def estimate(student: Any, teacher: Teacher, args: GOLDConfig, length: int) -> dict[str, float]:
    """Bytes by purpose, for batches of rows that are `length` tokens long. Assumes Adam."""
    config = student.config.get_text_config()
    layers, element = config.num_hidden_layers, 2 if args.bf16 or args.fp16 else 4
    saved = layers + _SAVED_BY_A_LAYER if args.gradient_checkpointing else layers * _SAVED_BY_A_LAYER
    tokens = args.per_device_train_batch_size * length
    ids = Profile.of(student).head_width + teacher.profile.head_width
    chunk = min(tokens, chunk_size_for(args.device.type, student.dtype, ids))
    return {
        "student": _weight_bytes(student, args.model_init_kwargs),
        "gradients and optimizer": 3
        * sum(weight.nbytes for weight in student.parameters() if weight.requires_grad),
        "teacher": _weight_bytes(teacher.model, args.teacher_model_init_kwargs) if teacher.model else 0,
        "activations": tokens * config.hidden_size * saved * element,
        "logits": chunk * ids * element,
    }


def _weight_bytes(model: Any, options: Any) -> float:
    quantisation = (options or {}).get("quantization_config") or {}
    sizes = {"load_in_4bit": 0.5, "load_in_8bit": 1}
    packed = next((size for name, size in sizes.items() if dict(quantisation).get(name)), None)
    whole = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    return sum(
        weight.numel() * packed if packed and weight.ndim > 1 and weight not in whole else weight.nbytes
        for weight in model.parameters()
    )
