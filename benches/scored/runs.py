"""Trains and scores one student. Every finished run is kept, with what the student wrote."""

import json
from pathlib import Path
from typing import Any

import methods
import torch
from common import memoise_body
from sweep import Scores, remembered

from gold import Aligner, GOLDCollator
from scored.answers import answer, mean_score
from scored.projection import write_projection
from scored.recipes import BATCH, STEPS, Recipe
from scored.tasks import Task
from scored.teachers import TUNINGS, load, tuned_teacher


class Lesson:
    """One task and one student."""

    def __init__(self, folder: Path, task: Task, student: str) -> None:
        self.folder, self.task, self.student = folder, task, student

    def path(self, name: str, rate: float, seed: int) -> Path:
        return self.folder / "runs" / self.student / name / f"rate{rate}-seed{seed}.json"

    def run(self, name: str, recipe: Recipe, rate: float, seed: int) -> Scores:
        path = self.path(name, rate, seed)
        return remembered(path, lambda: self._score(*self._train(recipe, rate, seed), seed, path))

    def _train(self, recipe: Recipe, rate: float, seed: int) -> tuple[Any, Any]:
        teacher = tuned_teacher(self.folder, self.task, self.student if recipe.method == "jsd" else "smollm2")
        (student, tokenizer), (model, teacher_tokenizer) = map(
            load, (TUNINGS[self.student].model, teacher.folder)
        )
        aligner = Aligner(tokenizer, teacher_tokenizer, conversational=False)
        options = {"max_completion_length": self.task.max_tokens, **recipe.options}
        collator = GOLDCollator(aligner, max_completion_length=options["max_completion_length"])
        if recipe.method != "fine-tuning":
            _remember_states(model, collator, teacher.rows, teacher.folder / "states.pt")
        if recipe.method in methods.TRL_OPTIONS:
            options["teacher_tokenizer_name_or_path"] = str(teacher.folder)
            if "xtoken_loss_type" in methods.TRL_OPTIONS[recipe.method]:
                options["xtoken_projection_matrix_path"] = path = str(self.folder / f"{self.student}.pt")
                write_projection(aligner, Path(path))
        schedule = {
            "learning_rate": rate,
            "seed": seed,
            "max_steps": STEPS,
            "warmup_steps": 0.1,
            "per_device_train_batch_size": BATCH,
        }
        rows = teacher.rows[: recipe.prompts]
        methods.train(recipe.method, student, model, collator, rows, schedule, options, paired=True)
        return student, tokenizer

    def _score(self, student: Any, tokenizer: Any, seed: int, path: Path) -> Scores:
        # Only the first seed picks a rate.
        splits = ("test",) if seed else ("validation", "test")
        answers = {
            split: answer(student, tokenizer, self.task.splits[split], self.task.max_tokens)
            for split in splits
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".answers").write_text(json.dumps(answers["test"], indent=0))
        return {split: 100 * mean_score(self.task, split, texts) for split, texts in answers.items()}


@torch.no_grad()
def _remember_states(teacher: Any, collator: GOLDCollator, rows: list[Any], path: Path) -> None:
    known = torch.load(path) if path.exists() else {}
    memoise_body(teacher, known)
    if not known:
        rows = sorted(rows, key=lambda row: len(row["prompt"] + row["completion"]))
        for start in range(0, len(rows), 16):
            batch = collator(rows[start : start + 16])
            teacher.base_model(batch["teacher_input_ids"], batch["teacher_attention_mask"])
        torch.save(known, path)
