"""The training methods that the quality benchmarks compare, behind one function."""

import tempfile
from importlib.util import find_spec
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, Trainer, TrainingArguments

from gold import GOLDCollator, GOLDConfig, GOLDTrainer
from gold.data.order import RepeatingSampler
from gold.models.backbone import Backbone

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
TRL_OPTIONS = {
    "trl": {"use_uld_loss": True, "uld_use_hybrid_loss": True},
    "p_kl": {"xtoken_loss_type": "p_kl"},
    "h_kl": {"xtoken_loss_type": "h_kl"},
}
METHODS = ["prefix", "hybrid", "uld", "fine-tuning", *(["trl"] if find_spec("trl") else [])]


class FineTuning(Trainer):
    """Cross-entropy. As in gold, there is no dropout, and no work is spent on padding or prompts' logits."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        for module in self.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        self.backbone = Backbone(self.model, "student")

    def compute_loss(self, model: Any, inputs: Any, **_: Any) -> torch.Tensor:
        states = self.backbone.hidden_states(model, inputs["input_ids"], inputs["attention_mask"])[:, :-1]
        labels = inputs["labels"][:, 1:]
        logits = self.backbone.head(states[labels != -100])
        return torch.nn.functional.cross_entropy(logits, labels[labels != -100])


def train(
    method: str,
    student: Any,
    teacher: Any,
    collator: GOLDCollator,
    rows: list[dict[str, Any]],
    schedule: dict[str, Any],
    distillation: dict[str, Any],
    paired: bool = False,
) -> None:
    """Trains `student` in place. `schedule` holds TrainingArguments, and `distillation` the rest.

    If `paired`, a seed gives every method the same order of rows, which is gold's.
    """
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "save_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": True,
            **schedule,
        }
        tokenizer = collator.aligner.student.tokenizer
        pair = {"model": student, "teacher_model": teacher, "processing_class": tokenizer}
        if method == "fine-tuning":
            args = TrainingArguments(**settings, remove_unused_columns=False)
            trainer = FineTuning(student, args, collator, rows)
        elif method in TRL_OPTIONS:
            from trl.experimental import gold as trl

            # TRL needs a pad token, which GPT-2 lacks.
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            options = {**TRL_OPTIONS[method], **distillation}
            args = trl.GOLDConfig(**settings, **options, bf16=False, gradient_checkpointing=False)
            trainer = trl.GOLDTrainer(**pair, args=args, train_dataset=Dataset.from_list(rows))
        else:
            args = GOLDConfig(
                **settings,
                **{**GOLD_OPTIONS[method], **distillation},
                defaults="trl",
                gradient_checkpointing=False,
            )
            trainer = GOLDTrainer(**pair, args=args, data_collator=collator, train_dataset=rows)
        if paired and not isinstance(trainer, GOLDTrainer):
            trainer._get_train_sampler = lambda *_: RepeatingSampler(len(rows), 1, args.seed)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
