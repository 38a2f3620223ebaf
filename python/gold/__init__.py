"""Distil a language model into a student with another tokenizer."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gold.config import GOLDConfig
    from gold.data.collator import GOLDCollator
    from gold.derivation.derive import derive
    from gold.evaluation.evaluate import evaluate
    from gold.tokens.aligner import Aligner, Alignment
    from gold.training.custom_loops import DistillationLoss, save_student
    from gold.training.trainer import GOLDTrainer

__all__ = [
    "Aligner",
    "Alignment",
    "DistillationLoss",
    "GOLDCollator",
    "GOLDConfig",
    "GOLDTrainer",
    "derive",
    "evaluate",
    "save_student",
]
__version__ = version("gold-distill")

# Imported on first use, because torch and transformers take seconds to load.
_MODULES = {
    "Aligner": "gold.tokens.aligner",
    "Alignment": "gold.tokens.aligner",
    "DistillationLoss": "gold.training.custom_loops",
    "GOLDCollator": "gold.data.collator",
    "GOLDConfig": "gold.config",
    "GOLDTrainer": "gold.training.trainer",
    "derive": "gold.derivation.derive",
    "evaluate": "gold.evaluation.evaluate",
    "save_student": "gold.training.custom_loops",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gold' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
