"""The training methods that the quality benchmarks compare, behind one function."""

import tempfile
from importlib.util import find_spec
from typing import Any

from datasets import Dataset
from transformers import PrinterCallback, Trainer, TrainingArguments

from gold import GOLDCollator, GOLDConfig, GOLDTrainer

GOLD_OPTIONS = {
    "prefix": {"objective": "prefix"},
    # The same beta as prefix, so that only the objective differs.
    "hybrid": {"objective": "hybrid", "beta": 0.0},
    "jsd": {"objective": "jsd", "beta": 0.0},
    "uld": {"objective": "uld"},
}
LABELS = {
    "jsd": "ceiling: `jsd`, beta 0, same tokenizer",
    "prefix": "`prefix`",
    "hybrid": "`hybrid`, beta 0",
    "uld": "`uld`",
    "fine-tuning": "fine-tuning",
    "trl": "TRL hybrid, beta 0.5",
}
METHODS = ["prefix", "hybrid", "uld", "fine-tuning", *(["trl"] if find_spec("trl") else [])]


def train(
    method: str,
    student: Any,
    teacher: Any,
    collator: GOLDCollator,
    rows: list[dict[str, Any]],
    schedule: dict[str, Any],
    distillation: dict[str, Any],
) -> None:
    """Trains `student` in place. `schedule` holds TrainingArguments, and `distillation` the rest."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "save_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": True,
            **schedule,
        }
        pair = {
            "model": student,
            "teacher_model": teacher,
            "processing_class": collator.aligner.student.tokenizer,
        }
        if method == "fine-tuning":

            def student_side(rows: list[dict[str, Any]]) -> dict[str, Any]:
                batch = collator(rows)
                return {key: batch[key] for key in ("input_ids", "attention_mask", "labels")}

            args = TrainingArguments(**settings, remove_unused_columns=False)
            trainer = Trainer(student, args, student_side, rows)
        elif method == "trl":
            from trl.experimental import gold as trl

            hybrid = {"use_uld_loss": True, "uld_use_hybrid_loss": True, "bf16": False}
            args = trl.GOLDConfig(**settings, **distillation, **hybrid, gradient_checkpointing=False)
            trainer = trl.GOLDTrainer(**pair, args=args, train_dataset=Dataset.from_list(rows))
        else:
            args = GOLDConfig(
                **settings, **{**GOLD_OPTIONS[method], **distillation}, gradient_checkpointing=False
            )
            trainer = GOLDTrainer(**pair, args=args, data_collator=collator, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
