"""Tunes each task's teachers once, and keeps them with their answers to the students' prompts."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import methods
import torch
from common import STUDENT, TEACHER
from transformers import AutoModelForCausalLM, AutoTokenizer

from gold import Aligner, GOLDCollator
from scored.answers import answer, mean_score
from scored.tasks import TASKS, Row, Task


class Tuning(NamedTuple):
    model: str
    rows: dict[str, int]
    """For each task."""
    rate: float


# A student's ceiling is taught by that same model, tuned on enough rows to be as good as the teacher.
TUNINGS = {
    "smollm2": Tuning(TEACHER, dict.fromkeys(TASKS, 800), 3e-4),
    "distilgpt2": Tuning("distilbert/distilgpt2", {"json": 2400, "numbers": 1200, "code": 1200}, 3e-4),
    "pythia-70m": Tuning(STUDENT, {"json": 3200, "numbers": 1600, "code": 1600}, 1e-4),
}


class Teacher(NamedTuple):
    folder: Path
    rows: list[Row]
    """The students' prompts, with this teacher's greedy answers."""
    score: float


def load(source: str | Path) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(source)


def tuned_teacher(folder: Path, task: Task, name: str) -> Teacher:
    folder = folder / name
    if not (folder / "answers.json").exists():
        tuning = TUNINGS[name]
        model, tokenizer = load(tuning.model)
        collator = GOLDCollator(Aligner(tokenizer, tokenizer, conversational=False))
        schedule = {
            "learning_rate": tuning.rate,
            "warmup_steps": 0.1,
            "per_device_train_batch_size": 8,
            "num_train_epochs": 1,
        }
        rows = task.splits["teacher"][: tuning.rows[task.name]]
        methods.train("fine-tuning", model, None, collator, rows, schedule, {})
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        answers = {
            split: answer(model, tokenizer, task.splits[split], task.max_tokens)
            for split in ("train", "test")
        }
        (folder / "answers.json").write_text(json.dumps(answers, indent=0))
    answers = json.loads((folder / "answers.json").read_text())
    pairs = zip(task.splits["train"], answers["train"], strict=True)
    rows = [{**row, "completion": text} for row, text in pairs]
    return Teacher(folder, rows, mean_score(task, "test", answers["test"]))
