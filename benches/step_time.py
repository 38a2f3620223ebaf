"""Times training steps against a plain step and against TRL's.

A plain step is the student's cross-entropy step plus the teacher's forward pass, with both heads on
completion positions only, in torch as it comes. No step has gradient checkpointing.
"""

import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from common import make_rows, median_seconds, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList, PrinterCallback

from gold import GOLDConfig, GOLDTrainer
from gold.generation import local
from gold.models.cpu_matmul import torch_optimizations

OBJECTIVES = ("uld", "hybrid", "prefix")
Step = Callable[[], object]


def completion_logits(model: Any, batch: dict[str, torch.Tensor], prefix: str) -> torch.Tensor:
    ids, mask = batch[f"{prefix}input_ids"], batch[f"{prefix}attention_mask"]
    body = model.base_model(input_ids=ids, attention_mask=mask, use_cache=False)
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
    loaded = trainer._run.hooks.collation.collate(rows)
    (batch,), counts = trainer.get_batch_samples(iter([loaded]), 1, trainer.args.device)
    with torch_optimizations(trainer.args):
        trainer.compute_loss(
            trainer.model, trainer._prepare_inputs(batch), num_items_in_batch=counts
        ).backward()


def end_rows(logits: torch.Tensor, ends: torch.Tensor, stop_id: int) -> torch.Tensor:
    """Makes the stop token certain in the rows that end here, and impossible in the others."""
    logits[:, stop_id] = (logits.amax(dim=1) + 100).where(ends, -torch.inf)
    return logits


@contextmanager
def stopping_after(student: Any, tokenizer: Any, prompts: list[str], lengths: list[int]) -> Iterator[None]:
    """Ends each prompt's completion after exactly its given length, in gold's loop and in transformers'."""
    stop_id, padding, generate = tokenizer.eos_token_id, set(tokenizer.all_special_ids), student.generate
    by_prompt = dict(zip(map(tuple, tokenizer(prompts)["input_ids"]), lengths, strict=True))

    def lengths_of(rows: Sequence[list[int]]) -> torch.Tensor:
        texts = (tuple(id for id in row if id not in padding) for row in rows)
        return torch.tensor([by_prompt[text] for text in texts])

    class Stopping(local.Decoder):
        def __init__(self, model: Any, prompts: Sequence[list[int]], limit: int) -> None:
            super().__init__(model, prompts, limit)
            self.left = lengths_of(prompts)

        def logits(self) -> torch.Tensor:
            self.left -= 1
            return end_rows(super().logits(), self.left <= 0, stop_id)

        def keep(self, rows: Sequence[int]) -> None:
            super().keep(rows)
            self.left = self.left[rows]

    def generate_in_full(input_ids: torch.Tensor, **options: Any) -> Any:
        totals = input_ids.shape[1] + lengths_of(input_ids.tolist())
        stops = LogitsProcessorList(
            [lambda ids, scores: end_rows(scores, ids.shape[1] + 1 >= totals, stop_id)]
        )
        return generate(input_ids=input_ids, **{**options, "logits_processor": stops})

    with patch.object(student, "generate", generate_in_full), patch.object(local, "Decoder", Stopping):
        yield


def make_trainer(
    method: str, models: Sequence[Any], tokenizers: Sequence[str], rows: list[dict[str, Any]], **options: Any
) -> Any:
    """`method` is one of gold's objectives, or "trl" for TRL's hybrid."""
    data: Any = rows
    if method == "trl":
        from datasets import Dataset
        from trl.experimental import gold as trl

        classes, data = (trl.GOLDConfig, trl.GOLDTrainer), Dataset.from_list(rows)
        options |= {"use_uld_loss": True, "uld_use_hybrid_loss": True}
    else:
        classes = GOLDConfig, GOLDTrainer
        options = {"objective": method, "defaults": "trl", **options}
    options = {"gradient_checkpointing": False, "max_length": 8192, "lmbda": 0.0, "bf16": False, **options}
    args = classes[0](teacher_tokenizer_name_or_path=tokenizers[1], **options)
    tokenizer = AutoTokenizer.from_pretrained(tokenizers[0])
    # TRL needs one.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    trainer = classes[1](*models, args, train_dataset=data, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    models[0].train()
    return trainer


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
        student, teacher = self.models
        # As `--bf16` loads it.
        teacher = copy.deepcopy(teacher).bfloat16() if options.get("bf16") else teacher
        options |= {"output_dir": self._folder.name, "use_cpu": True}
        return make_trainer(method, [student, teacher], self.tokenizers, rows, **options)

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
        # Last, since accelerate keeps one precision for the whole process.
        steps["gold `prefix`, `bf16`"] = partial(gold_step, self.trainer("prefix", rows, bf16=True), rows)
        self._report(f"lengths {lengths}", steps, repeats)

    def two_teachers(self, second: str, lengths: list[int], repeats: int) -> None:
        """Against the student's step and each teacher's pass over its rows, with gold's own products."""
        models = {"a": self.models[1], "b": AutoModelForCausalLM.from_pretrained(second, dtype=torch.float32)}
        rows = make_rows(self.tokenizer, lengths)
        routed = [row | {"teacher_id": "ab"[number % 2]} for number, row in enumerate(rows)]
        args = GOLDConfig(
            self._folder.name,
            defaults="trl",
            use_cpu=True,
            gradient_checkpointing=False,
            lmbda=0.0,
            bf16=False,
        )
        trainer = GOLDTrainer(self.models[0].train(), models, args, train_dataset=rows)

        def plain(batch: dict[str, torch.Tensor], own: dict[str, dict[str, torch.Tensor]]) -> None:
            with torch_optimizations(args):
                with torch.no_grad():
                    completion_logits(models["b"], own["b"], "teacher_")
                plain_step(
                    self.models,
                    own["a"] | {key: batch[key] for key in ("input_ids", "attention_mask", "labels")},
                )

        for title, chosen in {"every row from both": rows, "each row from one": routed}.items():
            pairs = dict(zip(models, trainer._run.parts.collators, strict=True))
            own = {id: pairs[id]([row for row in chosen if row.get("teacher_id", id) == id]) for id in models}
            steps: dict[str, Step] = {
                "plain step": partial(plain, trainer.data_collator(chosen), own),
                "gold": partial(gold_step, trainer, chosen),
            }
            self._report(f"and {second}, {title}", steps, repeats)

    def on_policy(
        self, lengths: list[int], repeats: int, objectives: Sequence[str] = OBJECTIVES, bf16: bool = False
    ) -> None:
        """Whole steps through `train`, in which the rows generate so many tokens."""
        texts = (row["completion"] for row in make_rows(self.tokenizer, [24] * len(lengths)))
        prompts = [{"prompt": text, "completion": text} for text in texts]
        options = {
            "lmbda": 1.0,
            "max_completion_length": max(lengths),
            "per_device_train_batch_size": len(lengths),
        }
        options |= {"max_steps": 1, "save_strategy": "no", "disable_tqdm": True, "bf16": bf16}
        methods = {"TRL hybrid": "trl"} if self.with_trl else {}
        methods |= {f"gold `{name}`": name for name in objectives}
        steps = {label: self.trainer(name, prompts, **options).train for label, name in methods.items()}
        with stopping_after(self.models[0], self.tokenizer, [row["prompt"] for row in prompts], lengths):
            self._report(f"on-policy, completions of {lengths} tokens" + ", `bf16`" * bf16, steps, repeats)

    def _report(self, setting: str, steps: dict[str, Step], repeats: int) -> None:
        medians = median_seconds(steps, repeats, before=self.models[0].zero_grad)
        first = next(iter(medians))
        table = [[name, f"{time:.2f}", f"{time / medians[first]:.2f}"] for name, time in medians.items()]
        print_table(f"{self.title}, {setting}", ["step", "seconds", f"× {first}"], table)
