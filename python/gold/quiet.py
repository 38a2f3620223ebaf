"""Drops messages of other libraries that say nothing about the user's run."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_UNASKED = {
    # Each is said on import, which accelerate and peft do wherever the library is installed.
    "DeepSpeed": "Setting ",
    "bitsandbytes.backends.cpu.ops": "Failed to load CPU gemm_4bit_forward",
    # Said by each 8-bit layer at each pass.
    "bitsandbytes.autograd._functions": "MatMul8bitLt: inputs will be cast",
    # gold itself chooses the stop tokens.
    "transformers.trainer_utils": "The tokenizer has new PAD/BOS/EOS tokens",
}


@contextmanager
def without_unasked_messages() -> Iterator[None]:
    """Filters those loggers only while gold works, so that a user's own code finds them as they were."""
    with ExitStack() as stack:
        for name, start in _UNASKED.items():
            stack.enter_context(without_message(name, start))
        yield


@contextmanager
def without_message(logger: str, start: str) -> Iterator[None]:
    """Drops the messages of the `logger` with that name which begin with `start`."""

    def is_wanted(entry: logging.LogRecord) -> bool:
        return not str(entry.msg).startswith(start)

    logging.getLogger(logger).addFilter(is_wanted)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(is_wanted)
