"""gold with no settings against fine-tuning, from a few prompts and a teacher that is unsure of its answers.

Every finished run is kept, with what its student wrote, and is not made again.
"""

import argparse
import itertools
import json
import shutil
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import methods
import torch
from common import STUDENT, TEACHER, hardware, print_table
from defaults.runs import Case, distil, write_sheet
from defaults.teachers import chat_answers, fast_products
from real_pair import MAX_ANSWER_TOKENS, SampleCollator, bits_per_byte, sample_answers
from scored.teachers import load
from sweep import Scores, remembered

from gold import Aligner, save_student
from gold.tokens.chat import plain_template

Rows = list[dict[str, Any]]
PROMPTS, FIRST_TEST_ROW, TEST_ROWS = (32, 320, 768), 320, 64
RATES, EPOCHS = (1e-5, 3e-5, 1e-4), (1, 3)
FLAGS = {
    "gold": [],
    "unvaried": ["--vary_prompts=0"],
    "states": ["--vary_prompts=0", "--hidden_state_weight=10"],
    "lowrate": ["--vary_prompts=0", "--learning_rate=3e-5"],
}


def question_of(row: dict[str, Any]) -> str:
    return row["messages"][0]["content"]


def repeated_share(text: str) -> float:
    """The share of an answer's runs of four words that it has had before."""
    words = text.split()
    runs = [tuple(words[at : at + 4]) for at in range(len(words) - 3)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def train_with_gold(flags: list[str], rows: Rows, student: Path) -> None:
    sheet = Path(f"{student}.csv")
    write_sheet(sheet, [{"question": question_of(row), "answer": ""} for row in rows], has_answers=False)
    length = f"--max_completion_length={MAX_ANSWER_TOKENS}"
    distil(Case("open-ended", STUDENT, TEACHER, RATES), Path(TEACHER), sheet, 0, student, length, *flags)


def fine_tune(rate: float, epochs: int, rows: Rows, student: Path) -> None:
    model, tokenizer = load(STUDENT)
    tokenizer.chat_template = plain_template(tokenizer)
    collator = SampleCollator(Aligner(tokenizer, TEACHER))
    schedule = {
        "learning_rate": rate,
        "num_train_epochs": epochs,
        "warmup_steps": 0.1,
        "per_device_train_batch_size": 8,
    }
    with fast_products():
        methods.train("fine-tuning", model, None, collator, rows, schedule, {})
    save_student(model, collator.aligner, student)


def train_and_score(train: Any, rows: Rows, test: Rows, student: Path) -> Scores:
    start = time.process_time()
    train(rows, student)
    seconds = time.process_time() - start
    model, tokenizer = load(student)
    bits = bits_per_byte(model, "", SampleCollator(Aligner(tokenizer, TEACHER)), test)
    answers = chat_answers(student, [{"prompt": question_of(row)} for row in test], MAX_ANSWER_TOKENS)
    Path(f"{student}.answers").write_text(json.dumps(answers, indent=0))
    shutil.rmtree(student)
    return {"bits": bits, "repeated": statistics.mean(map(repeated_share, answers)), "seconds": seconds}


@fast_products()
def sampled_rows(questions: Path, folder: Path) -> tuple[Rows, Rows]:
    """Returns the teacher's samples to train on, and those to test on."""
    sample, end = partial(sample_answers, load(TEACHER)[0], questions), FIRST_TEST_ROW + TEST_ROWS
    rows = sample(end, folder / "samples.json")
    more = sample(max(PROMPTS) - FIRST_TEST_ROW, folder / "more_samples.json", first=end)
    return rows[:FIRST_TEST_ROW] + more, rows[FIRST_TEST_ROW:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="GSM8K's training rows, as JSONL")
    parser.add_argument(
        "--methods", nargs="+", default=["gold", "unvaried", "fine-tuning"], choices=[*FLAGS, "fine-tuning"]
    )
    parser.add_argument("--prompts", nargs="+", type=int, default=PROMPTS, choices=PROMPTS)
    parser.add_argument("--rates", nargs="+", type=float, default=RATES, help="for fine-tuning")
    parser.add_argument("--epochs", nargs="+", type=int, default=EPOCHS, help="for fine-tuning")
    parser.add_argument("--folder", type=Path, default=Path("runs/open-ended"), help="where results are kept")
    args = parser.parse_args()
    # The gradients of unlikely tokens underflow, which would slow the baseline down.
    torch.set_flush_denormal(True)
    rows, test = sampled_rows(args.questions, args.folder)
    runs = [
        (name, prompts, partial(train_with_gold, flags))
        for prompts, (name, flags) in itertools.product(args.prompts, FLAGS.items())
    ]
    for prompts, rate, epochs in itertools.product(args.prompts, args.rates, args.epochs):
        runs.append((f"fine-tuning {epochs} x {rate:g}", prompts, partial(fine_tune, rate, epochs)))

    table = []
    for name, prompts, train in runs:
        if name.split()[0] in args.methods:
            student = args.folder / f"{name} on {prompts}".replace(" ", "-")
            run = partial(train_and_score, train, rows[:prompts], test, student)
            bits, repeated, seconds = remembered(Path(f"{student}.json"), run).values()
            table.append([name, str(prompts), f"{bits:.3f}", f"{repeated:.0%}", f"{seconds:,.0f}"])
    print_table(hardware(), ["method", "prompts", "bits per byte", "repeated", "CPU seconds"], table)


if __name__ == "__main__":
    main()
