"""Drops messages of other libraries that say nothing about the user's run."""

import logging

_UNASKED = {
    # Each is said on import, which accelerate and peft do wherever the library is installed.
    "DeepSpeed": "Setting ",
    "bitsandbytes.backends.cpu.ops": "Failed to load CPU gemm_4bit_forward",
    # gold itself chooses the stop tokens.
    "transformers.trainer_utils": "The tokenizer has new PAD/BOS/EOS tokens",
}


def drop_unasked_messages() -> None:
    for name, start in _UNASKED.items():
        logging.getLogger(name).addFilter(lambda record, start=start: not str(record.msg).startswith(start))  # type: ignore[misc]
