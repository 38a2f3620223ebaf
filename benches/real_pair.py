"""Distils SmolLM2-135M-Instruct into pythia-70m on its answers to GSM8K questions, by bits per byte."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import methods
import torch
from common import STUDENT, TEACHER, memoise_body, print_table
from sweep import Scores, remembered, sweep
from transformers import AutoModelForCausalLM, AutoTokenizer

from gold import Aligner, GOLDCollator
from gold.tokens.chat import plain_template

SIZES = {"train": 240, "validation": 32, "test": 64}
MAX_QUESTION_CHARACTERS = 200
MAX_ANSWER_TOKENS = 80
RATES = (3e-6, 1e-5, 3e-5)


class SampleCollator(GOLDCollator):
    """Uses the teacher's own ids, so that an answer which was cut off is given no stop token."""

    def torch_call(self, rows: Any) -> dict[str, Any]:
        return self.with_completions(
            super().torch_call(rows), [row["ids"] for row in rows], sampled_by="teacher"
        )


def sample_answers(
    teacher: Any, questions_file: Path, count: int, path: Path, first: int = 0
) -> list[dict[str, Any]]:
    if not path.exists():
        tokenizer = AutoTokenizer.from_pretrained(TEACHER, padding_side="left")
        questions = [json.loads(line)["question"] for line in questions_file.read_text().splitlines()]
        chats = [
            [{"role": "user", "content": text}] for text in questions if len(text) <= MAX_QUESTION_CHARACTERS
        ]
        chats, rows = chats[first : first + count], []
        torch.manual_seed(0)
        for start in range(0, len(chats), 48):
            batch = chats[start : start + 48]
            prompts = tokenizer.apply_chat_template(
                batch, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            sampled = teacher.generate(
                **prompts, do_sample=True, temperature=0.9, top_k=50, max_new_tokens=MAX_ANSWER_TOKENS
            )
            for chat, ids in zip(batch, sampled[:, prompts["input_ids"].shape[1] :].tolist(), strict=True):
                answer = {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
                rows.append({"messages": [*chat, answer], "ids": ids})
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rows))
    return json.loads(path.read_text())


@torch.no_grad()
def bits_per_byte(model: Any, prefix: str, collator: GOLDCollator, rows: list[dict[str, Any]]) -> float:
    """In plain torch, so that gold does not mark its own work."""
    stop_ids = torch.tensor((collator.aligner.teacher if prefix else collator.aligner.student).stop_ids)
    nats = 0.0
    for row in rows:
        batch = collator([row])
        labels = batch[f"{prefix}labels"][0, 1:]
        (text,) = ((labels != -100) & ~torch.isin(labels, stop_ids)).nonzero(as_tuple=True)
        logits = model.eval()(
            batch[f"{prefix}input_ids"], batch[f"{prefix}attention_mask"], logits_to_keep=text
        ).logits
        nats += torch.nn.functional.cross_entropy(logits[0], labels[text], reduction="sum").item()
    return nats / math.log(2) / sum(len(row["messages"][-1]["content"].encode()) for row in rows)


def run(folder: Path, questions_file: Path, chosen: list[str]) -> None:
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    teacher, tokenizer = load(TEACHER), AutoTokenizer.from_pretrained(STUDENT)
    tokenizer.chat_template = plain_template(tokenizer)
    collator = SampleCollator(Aligner(tokenizer, TEACHER))
    samples = iter(sample_answers(teacher, questions_file, sum(SIZES.values()), folder / "samples.json"))
    splits = {name: [next(samples) for _ in range(size)] for name, size in SIZES.items()}
    memoise_body(teacher, {})

    def score(model: Any, prefix: str = "") -> Scores:
        return {name: bits_per_byte(model, prefix, collator, splits[name]) for name in ("validation", "test")}

    def train(method: str, rate: float, seed: int) -> Scores:
        student = load(STUDENT)
        schedule = {
            "learning_rate": rate,
            "seed": seed,
            "per_device_train_batch_size": 4,
            "num_train_epochs": 1,
        }
        methods.train(method, student, teacher, collator, splits["train"], schedule, {"lmbda": 0.0})
        return score(student)

    ceiling = remembered(folder / "teacher.json", lambda: score(teacher, "teacher_"))["test"]
    untrained = remembered(folder / "untrained.json", lambda: score(load(STUDENT)))["test"]
    table = [["teacher", "", f"{ceiling:.3f}", ""], ["untrained student", "", f"{untrained:.3f}", ""]]
    for method in chosen:
        outcome = sweep(folder / method, partial(train, method), RATES, min)
        table.append(
            [
                methods.LABELS[method],
                f"{outcome.rate:g}",
                outcome.summary(3),
                f"{untrained - outcome.mean():.3f}",
            ]
        )
    print_table("pythia-70m from SmolLM2-135M-Instruct", ["method", "rate", "bits per byte", "gain"], table)
