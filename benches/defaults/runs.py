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
from scored.tasks import Task
from scored.teachers import load
from sweep import Scores, remembered
from transformers import set_seed

from defaults.teachers import PROMPTS, as_chat, chat_answers, chat_teacher, fast_products
from gold import Aligner, GOLDCollator, save_student
from gold.cli import main

SHEETS = ("bare", "answers")
"""The prompts alone, or with their right answers."""
# What gold chooses for so many prompts, on each sheet. Each of its runs is checked against it.
STEPS = {PROMPTS: {"bare": 198, "answers": 132}, 32: {"bare": 224, "answers": 80}}
# Fine-tuning on ten times the prompts gets the steps that gold takes on a tenth.
STEPS[320] = STEPS[32]
USUAL_SEED = 42


class Case(NamedTuple):
    task: str
    student: str
    teacher: str
    rates: tuple[float, ...]
    """Those that fine-tuning tries."""
    lora: bool = False


class Runs:
    def __init__(self, folder: Path, name: str, case: Case, task: Task, seed: int, prompts: int) -> None:
        name += "" if prompts == PROMPTS else f"-{prompts}-prompts"
        self._folder = folder / "runs" / (name if seed == USUAL_SEED else f"{name}-seed-{seed}")
        self._steps = STEPS[prompts]
        self._case, self._task, self._seed = case, task, seed
        self._teachers = folder / case.task
        self._rows = [as_chat(row) for row in task.splits["train"][:prompts]]

    def path(self, sheet: str, rate: float | None) -> Path:
        """Of gold's result on that sheet, or with a `rate`, of fine-tuning's."""
        return self._folder / f"{sheet if rate is None else f'{sheet}-fine-tuning-{rate:g}'}.json"

    def run(self, sheet: str, rate: float | None) -> Scores:
        student = self.path(sheet, rate).with_suffix("")

        def train_and_score() -> Scores:
            self._folder.mkdir(parents=True, exist_ok=True)
            if rate is None:
                self._distil(sheet, student)
            else:
                self._fine_tune(sheet, rate, student)
            answers = chat_answers(student, self._task.splits["test"], self._task.max_tokens)
            Path(f"{student}.answers").write_text(json.dumps(answers, indent=0))
            shutil.rmtree(student)
            return {"test": 100 * mean_score(self._task, "test", answers)}

        return remembered(self.path(sheet, rate), train_and_score)

    def _teacher(self) -> Path:
        return chat_teacher(self._teachers, self._task, self._case.teacher)

    def _distil(self, sheet: str, student: Path) -> None:
        """Runs the command as a user types it, on a sheet with the heading `Prompt`."""
        with Path(f"{student}.csv").open("w", newline="", encoding="utf-8") as file:
            lines = [("Prompt", "Answer"), *((row["question"], row["answer"]) for row in self._rows)]
            csv.writer(file).writerows(line if sheet == "answers" else line[:1] for line in lines)
        command = [
            *("train", "--model_name_or_path", self._case.student),
            *("--teacher_model_name_or_path", str(self._teacher())),
            *("--dataset_name", f"{student}.csv", "--output_dir", str(student)),
            *(["--use_peft"] if self._case.lora else []),
            *(["--seed", str(self._seed)] if self._seed != USUAL_SEED else []),
        ]
        with Path(f"{student}.log").open("w") as log, contextlib.redirect_stdout(log):
            if main(command):
                raise RuntimeError(f"gold {' '.join(command)} failed")
        if not (student / f"checkpoint-{self._steps[sheet]}").exists():
            raise RuntimeError(
                f"gold no longer takes {self._steps[sheet]} steps, so fine-tuning has another budget"
            )

    def _fine_tune(self, sheet: str, rate: float, student: Path) -> None:
        """Cross-entropy on all the prompts, with gold's steps. Bare prompts get the teacher's answers."""
        rows = self._rows
        if sheet == "bare":
            written = json.loads((self._teacher() / "answers.json").read_text())["train"]
            rows = [{**row, "answer": text} for row, text in zip(rows, written[: len(rows)], strict=True)]
        model, tokenizer = load(self._case.student)
        if self._case.lora:
            set_seed(self._seed)
            model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        aligner = Aligner(tokenizer, tokenizer)
        schedule = {
            "learning_rate": rate,
            "max_steps": self._steps[sheet],
            "warmup_steps": self._steps[sheet] // 10,
            "per_device_train_batch_size": 8,
            "seed": self._seed,
        }
        with fast_products():
            methods.train("fine-tuning", model, None, GOLDCollator(aligner), rows, schedule, {})
        save_student(model.merge_and_unload() if self._case.lora else model, aligner, student)
