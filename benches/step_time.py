"""Times training steps against a plain step and against TRL's.

A plain step is the student's cross-entropy step plus the teacher's forward pass, with both heads on
completion positions only. Every step is float32 and without gradient checkpointing.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from common import make_rows, median_seconds, print_table
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback

from gold import GOLDConfig, GOLDTrainer

OBJECTIVES = ("uld", "hybrid", "prefix")
Step = Callable[[], object]


def completion_logits(model: Any, batch: dict[str, torch.Tensor], prefix: str) -> torch.Tensor:
    body = model.base_model(batch[f"{prefix}input_ids"], batch[f"{prefix}attention_mask"], use_cache=False)
    supervised = batch[f"{prefix}labels"][:, 1:] != -100
    return model.get_output_embeddings()(body.last_hidden_state[:, :-1][supervised])


def plain_step(models: Sequence[Any], batch: dict[str, torch.Tensor]) -> None:
    with torch.no_grad():
        completion_logits(models[1], batch, "teacher_")
    labels = batch["labels"]
    torch.nn.functional.cross_entropy(
        completion_logits(models[0], batch, ""), labels[labels != -100]
    ).backward()


def products_step(models: Sequence[Any], batch: dict[str, torch.Tensor]) -> Step:
    """Only the products of a plain step's linear layers, written to memory that is already in use."""
    products = []
    for model, prefix in zip(models, ("", "teacher_"), strict=True):
        for layer in (part for part in model.modules() if isinstance(part, torch.nn.Linear)):
            is_head = layer is model.get_output_embeddings()
            tokens = (batch[f"{prefix}labels"] != -100 if is_head else batch[f"{prefix}attention_mask"]).sum()
            weight = layer.weight.detach()
            outputs, inputs = (torch.randn(tokens, width) for width in weight.shape)
            products.append((inputs, weight.T, outputs))
            if model is models[0]:
                products += [(outputs, weight, inputs.clone()), (outputs.T, inputs, weight.clone())]
    return lambda: [torch.mm(left, right, out=out) for left, right, out in products]


def gold_step(trainer: GOLDTrainer, rows: list[dict[str, str]]) -> None:
    (batch,), counts = trainer.get_batch_samples(iter([trainer.data_collator(rows)]), 1, trainer.args.device)
    trainer.compute_loss(trainer.model, batch, num_items_in_batch=counts).backward()


@dataclass
class Contest:
    title: str
    models: Sequence[Any]
    tokenizers: Sequence[str]
    with_trl: bool

    def __post_init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(self.tokenizers[0])
        self.with_trl = self.with_trl and find_spec("trl") is not None
        self._folder = tempfile.TemporaryDirectory()

    def trainer(self, method: str, rows: list[dict[str, Any]], **options: Any) -> Any:
        if method == "trl":
            from trl.experimental import gold as trl

            classes = trl.GOLDConfig, trl.GOLDTrainer
            options |= {"use_uld_loss": True, "uld_use_hybrid_loss": True}
        else:
            classes = GOLDConfig, GOLDTrainer
            options |= {"objective": method}
        args = classes[0](
            output_dir=self._folder.name,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            max_length=8192,
            teacher_tokenizer_name_or_path=self.tokenizers[1],
            **{"lmbda": 0.0, **options},
        )
        trainer = classes[1](
            *self.models, args, train_dataset=Dataset.from_list(rows), processing_class=self.tokenizer
        )
        trainer.remove_callback(PrinterCallback)
        self.models[0].train()
        return trainer

    def off_policy(self, lengths: list[int], repeats: int, mixed: Sequence[int] = ()) -> None:
        """Without the optimizer. `mixed` are other lengths with the same sum."""
        rows = make_rows(self.tokenizer, lengths)
        trainers = {name: self.trainer(name, rows) for name in OBJECTIVES}
        collator = trainers["prefix"].data_collator
        steps: dict[str, Step] = {
            "plain step": partial(plain_step, self.models, collator(rows)),
            "its matrix products alone": products_step(self.models, collator(rows)),
            **{f"gold `{name}`": partial(gold_step, trainer, rows) for name, trainer in trainers.items()},
        }
        if self.with_trl:
            trl = self.trainer("trl", rows)
            batch = trl.data_collator(list(trl.train_dataset))
            steps["TRL hybrid"] = lambda: trl.compute_loss(trl.model, dict(batch)).backward()
        if mixed:
            uneven = make_rows(self.tokenizer, mixed)
            steps[f"plain step, lengths {mixed}"] = partial(plain_step, self.models, collator(uneven))
            steps[f"gold `prefix`, lengths {mixed}"] = partial(gold_step, trainers["prefix"], uneven)
        self._report(f"lengths {lengths}", steps, repeats)

    def on_policy(self, rows: int, tokens: int, repeats: int) -> None:
        """Whole steps through `train`, in which every row generates `tokens` tokens."""
        prompts = [{**row, "prompt": row["completion"]} for row in make_rows(self.tokenizer, [24] * rows)]
        options = {"lmbda": 1.0, "max_completion_length": tokens, "per_device_train_batch_size": rows}
        options |= {"max_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        methods = {"TRL hybrid": "trl"} if self.with_trl else {}
        methods |= {f"gold `{name}`": name for name in OBJECTIVES}
        head, stop_id = self.models[0].get_output_embeddings(), self.tokenizer.eos_token_id

        def never_stop(layer: Any, inputs: Any, logits: torch.Tensor) -> None:
            logits[..., stop_id] = -torch.inf

        def generate_in_full(*args: Any, generate: Any = self.models[0].generate, **kwargs: Any) -> Any:
            with head.register_forward_hook(never_stop):
                return generate(*args, **kwargs)

        self.models[0].generate = generate_in_full
        steps = {label: self.trainer(name, prompts, **options).train for label, name in methods.items()}
        self._report(f"on-policy, {rows} × {tokens} tokens", steps, repeats)

    def _report(self, setting: str, steps: dict[str, Step], repeats: int) -> None:
        medians = median_seconds(steps, repeats, before=self.models[0].zero_grad)
        first = next(iter(medians))
        table = [[name, f"{time:.2f}", f"{time / medians[first]:.2f}"] for name, time in medians.items()]
        print_table(f"{self.title}, {setting}", ["step", "seconds", f"× {first}"], table)
