"""The options that gold chooses when they are left unset, and what TRL has for them."""

from typing import Any

UNSET_LENGTH = -1
"""An unset `max_length`. None is taken: it means no limit."""

TRL_DEFAULTS: dict[str, Any] = {
    "learning_rate": 1e-7,
    "warmup_steps": 0,
    "num_train_epochs": 3.0,
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "gradient_checkpointing": True,
    "lmbda": 0.5,
    "lmbda_warmup_steps": 0,
    "seq_kd": False,
    "uld_crossentropy_weight": 0.0,
    "max_length": 1024,
    "max_completion_length": 128,
    "truncation_mode": "keep_start",
    "dataset_test_size": 0,
    "eval_strategy": "no",
    "eval_steps": None,
    "eval_on_start": False,
    "save_strategy": "steps",
    "save_steps": 500,
    "save_total_limit": None,
    "load_best_model_at_end": False,
    "metric_for_best_model": None,
    "greater_is_better": None,
}


def is_unset(options: Any, name: str) -> bool:
    """Whether the user has left the option `name` for gold to choose."""
    value = getattr(options, name)
    return value == UNSET_LENGTH if name == "max_length" else value is None
