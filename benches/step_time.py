"""Times an off-policy step against a plain step on the same batch.

A plain step is the student's cross-entropy step plus the teacher's forward pass, with both heads on
completion positions only. Every step is float32, without gradient checkpointing or the optimizer.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from common import DEMO_DATA, STUDENT, TEACHER, hardware, print_table
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from gold import GOLDConfig, GOLDTrainer

OBJECTIVES = ("uld", "hybrid", "prefix")
Step = Callable[[], object]


def make_rows(tokenizer: Any, count: int, tokens: int) -> list[dict[str, str]]:
    lines = (DEMO_DATA / "train.jsonl").read_text().splitlines()
    text = " ".join(json.loads(line)["messages"][-1]["content"] for line in lines)
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    pieces = (tokenizer.decode(ids[row * tokens :][: tokens - 1]) for row in range(count))
    return [{"prompt": "Write down some facts.\n", "completion": piece} for piece in pieces]


def plain_step(student: Any, teacher: Any, batch: dict[str, torch.Tensor]) -> None:
    def logits(model: Any, prefix: str) -> torch.Tensor:
        body = model.base_model(
            batch[f"{prefix}input_ids"], batch[f"{prefix}attention_mask"], use_cache=False
        )
        supervised = batch[f"{prefix}labels"][:, 1:] != -100
        return model.get_output_embeddings()(body.last_hidden_state[:, :-1][supervised])

    with torch.no_grad():
        logits(teacher, "teacher_")
    labels = batch["labels"]
    torch.nn.functional.cross_entropy(logits(student, ""), labels[labels != -100]).backward()


def gold_step(trainer: GOLDTrainer, rows: list[dict[str, str]]) -> None:
    (batch,), counts = trainer.get_batch_samples(iter([trainer.data_collator(rows)]), 1, trainer.args.device)
    trainer.compute_loss(trainer.model, batch, num_items_in_batch=counts).backward()


def trl_step(settings: dict[str, Any], arguments: dict[str, Any]) -> Step:
    from trl.experimental import gold as trl

    args = trl.GOLDConfig(**settings, use_uld_loss=True, uld_use_hybrid_loss=True, bf16=False)
    trainer = trl.GOLDTrainer(args=args, **arguments)
    batch = trainer.data_collator(list(trainer.train_dataset))
    return lambda: trainer.compute_loss(trainer.model, dict(batch)).backward()


def compare(
    title: str, models: list[Any], tokenizers: list[str], shape: tuple[int, int], repeats: int
) -> None:
    student, teacher = models
    tokenizer = AutoTokenizer.from_pretrained(tokenizers[0])
    rows = make_rows(tokenizer, *shape)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "lmbda": 0.0,
            "use_cpu": True,
            "max_length": 2 * shape[1] + 200,
            "teacher_tokenizer_name_or_path": tokenizers[1],
        }
        arguments = {
            "model": student,
            "teacher_model": teacher,
            "processing_class": tokenizer,
            "train_dataset": Dataset.from_list(rows),
        }
        trainers = {
            name: GOLDTrainer(args=GOLDConfig(**settings, objective=name), **arguments) for name in OBJECTIVES
        }
        batch = trainers["uld"].data_collator(rows)
        steps: dict[str, Step] = {"plain step": lambda: plain_step(student, teacher, batch)}
        for name, trainer in trainers.items():
            steps[f"gold `{name}`"] = lambda trainer=trainer: gold_step(trainer, rows)
        if find_spec("trl"):
            steps["TRL hybrid"] = trl_step(settings, arguments)

    # Interleaved, so that a drift in the machine's speed falls on all alike. The first round warms up.
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    student.train()
    for _ in range(repeats + 1):
        for name, step in steps.items():
            student.zero_grad()
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    table = [
        [name, f"{median:.2f}", f"{median / medians['plain step']:.2f}"] for name, median in medians.items()
    ]
    print_table(f"{title}, {shape[0]} × {shape[1]} tokens", ["step", "seconds", "× plain"], table)


def two_layer_model(tokenizer: str) -> Any:
    config = LlamaConfig(
        vocab_size=len(AutoTokenizer.from_pretrained(tokenizer)),
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=32768,
    )
    return AutoModelForCausalLM.from_config(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--tokenizers",
        nargs=2,
        metavar=("STUDENT", "TEACHER"),
        help="also time two-layer, 256-wide models over these vocabularies",
    )
    args = parser.parse_args()
    torch.manual_seed(0)
    print(hardware())
    real = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (STUDENT, TEACHER)]
    compare("pythia-70m from SmolLM2-135M", real, [STUDENT, TEACHER], (4, 200), args.repeats)
    if args.tokenizers:
        small = [two_layer_model(name) for name in args.tokenizers]
        title = f"Two layers, 256 wide, {small[0].config.vocab_size:,} and {small[1].config.vocab_size:,} ids"
        compare(title, small, args.tokenizers, (1, 280), args.repeats)


if __name__ == "__main__":
    main()
