"""Trains and scores the students of one case. Every finished run is kept, with what its student wrote."""

import contextlib
import csv
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import methods
from peft import LoraConfig, get_peft_model
from scored.answers import mean_score
from scored.tasks import Row, Task
from scored.teachers import load
from sweep import Scores, remembered
from transformers import set_seed

from defaults.teachers import PROMPTS, as_chat, chat_answers, chat_teacher, fast_products
from gold import Aligner, GOLDCollator, save_student
from gold.cli import main

SHEETS = ("bare", "answers")
"""The prompts alone, or with their right answers."""
# What gold chooses for 192 prompts, on each sheet. Fine-tuning gets as many.
STEPS = {"bare": 198, "answers": 132}
USUAL_SEED = 42


class Case(NamedTuple):
    task: str
    student: str
    teacher: str
    rates: tuple[float, ...]
    """Those that fine-tuning tries."""
    lora: bool = False


def write_sheet(path: Path, rows: list[Row], has_answers: bool) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        lines = [("Prompt", "Answer"), *((row["question"], row["answer"]) for row in rows)]
        csv.writer(file).writerows(line if has_answers else line[:1] for line in lines)


def run_gold(command: str, teacher: Path, sheet: Path, folder: Path, *flags: str) -> None:
    """Runs a command as a user types it. What it prints goes to a log beside `folder`."""
    words = [command, f"--teacher_model_name_or_path={teacher}", f"--dataset_name={sheet}"]
    words += [f"--output_dir={folder}", *flags]
    with Path(f"{folder}.log").open("w") as log, contextlib.redirect_stdout(log):
        if main(words):
            raise RuntimeError(f"gold {' '.join(words)} failed")


def distil(case: Case, teacher: Path, sheet: Path, seed: int, folder: Path, *flags: str) -> int:
    """Trains a student with no settings but the `flags`. Returns the steps that gold took."""
    # gold's own choice depends on the processor, and the baselines are in float32.
    flags = ("--bf16=false", *flags)
    flags += (f"--model_name_or_path={case.student}", f"--seed={seed}", *["--use_peft"] * case.lora)
    run_gold("train", teacher, sheet, folder, *flags)
    return max(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint-*"))


def fine_tune(case: Case, rows: list[Row], rate: float, steps: int, seed: int, folder: Path) -> None:
    """Cross-entropy on all the `rows`, with gold's batch and schedule."""
    model, tokenizer = load(case.student)
    if case.lora:
        set_seed(seed)
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    aligner = Aligner(tokenizer, tokenizer)
    schedule = {
        "learning_rate": rate,
        "max_steps": steps,
        "warmup_steps": steps // 10,
        "per_device_train_batch_size": 8,
        "seed": seed,
    }
    with fast_products():
        methods.train("fine-tuning", model, None, GOLDCollator(aligner), rows, schedule, {})
    save_student(model.merge_and_unload() if case.lora else model, aligner, folder)


class Runs:
    def __init__(self, folder: Path, name: str, case: Case, task: Task, seed: int) -> None:
        self._folder = folder / "runs" / (name if seed == USUAL_SEED else f"{name}-seed-{seed}")
        self._case, self._task, self._seed = case, task, seed
        self._teachers = folder / case.task
        self._rows = [as_chat(row) for row in task.splits["train"][:PROMPTS]]

    def path(self, sheet: str, rate: float | None) -> Path:
        """Of gold's result on that sheet, or with a `rate`, of fine-tuning's."""
        return self._folder / f"{sheet if rate is None else f'{sheet}-fine-tuning-{rate:g}'}.json"

    def run(self, sheet: str, rate: float | None) -> Scores:
        student = self.path(sheet, rate).with_suffix("")
        return remembered(self.path(sheet, rate), lambda: self._train_and_score(sheet, rate, student))

    def _train_and_score(self, sheet: str, rate: float | None, student: Path) -> Scores:
        self._folder.mkdir(parents=True, exist_ok=True)
        teacher, rows = chat_teacher(self._teachers, self._task, self._case.teacher), self._rows
        if rate is None:
            write_sheet(Path(f"{student}.csv"), rows, sheet == "answers")
            steps = distil(self._case, teacher, Path(f"{student}.csv"), self._seed, student)
        else:
            if sheet == "bare":
                written = json.loads((teacher / "answers.json").read_text())["train"]
                rows = [{**row, "answer": text} for row, text in zip(rows, written, strict=False)]
            steps = STEPS[sheet]
            fine_tune(self._case, rows, rate, steps, self._seed, student)
        answers = chat_answers(student, self._task.splits["test"], self._task.max_tokens)
        Path(f"{student}.answers").write_text(json.dumps(answers, indent=0))
        shutil.rmtree(student)
        return {"test": 100 * mean_score(self._task, "test", answers), "steps": steps}
