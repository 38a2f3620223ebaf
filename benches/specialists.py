"""Does a student learn on-policy from two specialists as much as from each alone?

All three are small models with their own tokenizers, which read numbers one, two and three digits at a time.
"""

import argparse
import random
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import arithmetic
import methods
from common import print_table
from sweep import Scores, remembered
from transformers import PrinterCallback

from gold import Aligner, GOLDCollator, GOLDConfig, GOLDTrainer

# The factor that each specialist knows, and the digits in its tokens.
TASKS = {"times three": (3, 2), "times two": (2, 3)}
SEEDS, RATE, STEPS, TEACHER_STEPS = (0, 1, 2), 2e-3, 600, 3000


def make_problems(task: str) -> dict[str, list[dict[str, str]]]:
    factor = TASKS[task][0]
    numbers = iter(random.Random(factor).sample(range(10_000, 33_334), sum(arithmetic.SIZES.values())))
    rows = ({"prompt": f"{n}*{factor}=", "completion": str(n * factor), "teacher_id": task} for n in numbers)
    return {name: [next(rows) for _ in range(size)] for name, size in arithmetic.SIZES.items()}


def score(model: Any, tokenizer: Any) -> Scores:
    return {task: arithmetic.accuracy(model, tokenizer, make_problems(task))["test"] for task in TASKS}


def train_specialist(task: str, folder: Path) -> Scores:
    tokenizer = arithmetic.make_tokenizer(TASKS[task][1])
    model, collator = arithmetic.make_model(tokenizer, 100), GOLDCollator(Aligner(tokenizer, tokenizer))
    schedule = arithmetic.schedule(3e-3, 100, TEACHER_STEPS)
    methods.train("fine-tuning", model, None, collator, make_problems(task)["train"], schedule, {})
    for part in (model, tokenizer):
        part.save_pretrained(folder / task)
    return score(model, tokenizer)


def distil(tasks: list[str], seed: int, folder: Path) -> Scores:
    """From prompts alone. Each task has as many rows in a step, on average, as it has alone."""
    tokenizer = arithmetic.make_tokenizer(1)
    rows = [{**row, "completion": None} for task in tasks for row in make_problems(task)["train"]]
    teachers = {task: str(folder / task) for task in tasks}
    args = GOLDConfig(
        str(folder / "student"),
        defaults="trl",
        teacher_model_name_or_path=teachers if len(tasks) > 1 else teachers[tasks[0]],
        lmbda=1.0,
        max_completion_length=arithmetic.MAX_ANSWER_TOKENS,
        **arithmetic.schedule(RATE, seed, STEPS)
        | {"per_device_train_batch_size": arithmetic.BATCH * len(tasks)},
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    student = arithmetic.make_model(tokenizer, seed)
    trainer = GOLDTrainer(student, args=args, train_dataset=rows, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return score(student, tokenizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=Path("runs/specialists"), help="Keeps what is finished."
    )
    folder, table = parser.parse_args().folder, []
    for task in TASKS:
        scores = remembered(folder / f"{task}.json", partial(train_specialist, task, folder))
        table.append([f"the specialist in {task}", *(f"{scores[name]:.1f}" for name in TASKS)])
    for tasks in [*([task] for task in TASKS), list(TASKS)]:
        label = " and ".join(tasks)
        runs = [
            remembered(
                folder / "students" / label / f"seed {seed}.json", partial(distil, tasks, seed, folder)
            )
            for seed in SEEDS
        ]
        by_task = ([run[task] for run in runs] for task in TASKS)
        table.append(
            [
                f"a student of {label}",
                *(f"{statistics.mean(s):.1f} ± {statistics.stdev(s):.1f}" for s in by_task),
            ]
        )
    print_table("% correct", ["model", *TASKS], table)


if __name__ == "__main__":
    main()
