"""Does a reward take a student past a teacher that is wrong on a known part of the task?

The task is that of `arithmetic`. Where the number ends in 1, 3 or 7, most of the teacher's training answers
were one too high.
"""

import argparse
import random
import statistics
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import arithmetic
import methods
from common import print_table
from sweep import SEEDS, Scores, remembered
from transformers import PrinterCallback, TrainerCallback

from gold import Aligner, GOLDCollator, GOLDConfig, GOLDTrainer

MISLED, MISLED_SHARE = "137", 0.7
WEIGHTS = {"distillation alone": 1.0, "reward alone": 0.0, "distillation and reward": 0.5}
STEPS, ROWS, GENERATIONS, RATE, EVERY = 800, 128, 4, 2e-3, 40


def right_digits(completions: list[str], solution: list[str], **_: Any) -> list[float]:
    """Half for the whole answer and half for its digits, so that a student has a way in without a teacher."""
    return [
        ((written == right) + statistics.mean(a == b for a, b in zip_longest(written, right))) / 2
        for written, right in zip(completions, solution, strict=True)
    ]


def train_teacher(folder: Path) -> Scores:
    generator, problems, tokenizer = (
        random.Random(0),
        arithmetic.make_problems(),
        arithmetic.make_tokenizer(2),
    )
    rows = [
        {
            **row,
            "completion": str(
                int(row["completion"]) + (row["prompt"][4] in MISLED and generator.random() < MISLED_SHARE)
            ),
        }
        for row in problems["train"]
    ]
    model, collator = arithmetic.make_model(tokenizer, 100), GOLDCollator(Aligner(tokenizer, tokenizer))
    methods.train("fine-tuning", model, None, collator, rows, arithmetic.schedule(3e-3, 100, 2500), {})
    for part in (model, tokenizer):
        part.save_pretrained(folder / "teacher")
    return arithmetic.accuracy(model, tokenizer, problems)


def train_student(weight: float, seed: int, folder: Path) -> Scores:
    """The test score after each number of samples."""
    problems, tokenizer, curve = arithmetic.make_problems(), arithmetic.make_tokenizer(1), {}

    class Scoring(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            if state.global_step % EVERY == 0:
                curve[str(state.global_step * ROWS)] = arithmetic.accuracy(model, tokenizer, problems)["test"]

    args = GOLDConfig(
        str(folder / "student"),
        defaults="trl",
        teacher_model_name_or_path=str(folder / "teacher") if weight else None,
        distillation_weight=weight,
        lmbda=1.0,
        num_generations=GENERATIONS,
        temperature=1.0,
        top_p=1.0,
        max_completion_length=arithmetic.MAX_ANSWER_TOKENS,
        **arithmetic.schedule(RATE, seed, STEPS) | {"per_device_train_batch_size": ROWS},
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = GOLDTrainer(
        arithmetic.make_model(tokenizer, seed),
        args=args,
        train_dataset=[{"prompt": row["prompt"], "solution": row["completion"]} for row in problems["train"]],
        processing_class=tokenizer,
        callbacks=[Scoring()],
        reward_funcs=right_digits,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/rewards"), help="Keeps what is finished.")
    folder = parser.parse_args().folder
    teacher = remembered(folder / "teacher.json", partial(train_teacher, folder))["test"]
    curves = {
        (label, seed): remembered(
            folder / label / f"{seed}.json", partial(train_student, weight, seed, folder)
        )
        for seed in SEEDS
        for label, weight in reversed(WEIGHTS.items())
    }
    table = [["teacher", f"{teacher:.1f}", ""]]
    for label in WEIGHTS:
        own = [curves[label, seed] for seed in SEEDS]
        last = [curve[str(STEPS * ROWS)] for curve in own]
        first = (
            next((f"{int(n):,}" for n, score in curve.items() if score >= teacher), "never") for curve in own
        )
        table.append([label, f"{statistics.mean(last):.1f} ± {statistics.stdev(last):.1f}", "; ".join(first)])
    print_table(
        "Five-digit numbers times three", ["method", "% correct", "samples to match the teacher"], table
    )


if __name__ == "__main__":
    main()
