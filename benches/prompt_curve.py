"""The score against the number of real prompts: gold with no settings, fine-tuning, and the fair rival.

Every finished run is added to benches/results/prompt_curve.jsonl, and is not made again. Several copies of
this script can share the work.
"""

import argparse
import itertools
import json
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from common import hardware, print_table
from datasets import load_dataset
from default_runs import CASES
from defaults.runs import distil, fine_tune, run_gold, write_sheet
from defaults.tasks import load, shifted
from defaults.teachers import as_chat, chat_answers, chat_teacher, fast_products
from scored.tasks import TASKS, Row

from gold.data.example import Example
from gold.training.variation import Variation

RESULTS = Path(__file__).parent / "results/prompt_curve.jsonl"
STUDENTS = ("distilgpt2", "pythia")
SCORED_CASES = [f"{task}-{student}" for task in TASKS for student in STUDENTS]
METHODS = {
    "gold": "gold",
    "unvaried": "gold, `--vary_prompts 0`",
    "unsharpened": "gold, `--sharpen_teacher false`",
    "own-samples": "gold, `--lmbda 0.5`",
    "fine-tuning": "fine-tuning",
    "rival": "fine-tuning on variations",
    "bf16": "gold, `--bf16`",
    "old-answers": "gold, with the originals' answers",
}
FLAGS = {
    "bf16": ["--bf16=true"],
    "unvaried": ["--vary_prompts=0"],
    "unsharpened": ["--sharpen_teacher=false"],
    "own-samples": ["--vary_prompts=0.75", "--lmbda=0.5", "--max_completion_length=96"],
}
# bfloat16 has other seeds than float32, and would seem to differ from it by that.
UNPLOTTED = ("bf16", "own-samples", "old-answers")
SWEPT = ("fine-tuning", "rival")
# About as many as the teacher answers in gold's run on 32 prompts.
RIVALS_VARIATIONS = 2700


class Run(NamedTuple):
    case: str
    prompts: int
    seed: int
    """It also picks the prompts."""
    method: str
    rate: float | None = None
    steps: int | None = None


def finished() -> list[dict[str, Any]]:
    return list(map(json.loads, RESULTS.read_text().splitlines())) if RESULTS.exists() else []


def train_and_score(run: Run, e2e: Path, folder: Path) -> dict[str, Any]:
    case = CASES[run.case]
    task = load(case.task, e2e)
    teacher, pool = chat_teacher(folder / case.task, task, case.teacher), task.splits["train"]
    rows = [pool[(run.seed * run.prompts + number) % len(pool)] for number in range(run.prompts)]
    student = folder / "curve" / "-".join(str(part) for part in run if part is not None)
    sheet, store = Path(f"{student}.csv"), Path(f"{student}-store")
    student.parent.mkdir(exist_ok=True)
    write_sheet(sheet, list(map(as_chat, rows)), has_answers=False)

    start, steps = time.process_time(), run.steps
    if run.method == "old-answers":
        with keeping_old_answers(rows, chat_answers(teacher, rows, task.max_tokens)):
            steps = distil(case, teacher, sheet, run.seed, student)
    elif run.method not in SWEPT:
        steps = distil(case, teacher, sheet, run.seed, student, *FLAGS.get(run.method, ()))
    else:
        if run.method == "rival":
            taught = answered_variations(teacher, sheet, store, run.seed)
        else:
            answers = chat_answers(teacher, rows, task.max_tokens)
            taught = [as_chat(row) | {"answer": answer} for row, answer in zip(rows, answers, strict=True)]
        fine_tune(case, taught, run.rate, run.steps, run.seed, student)
    result = {"steps_taken": steps, "seconds": round(time.process_time() - start)}

    tests = {"test": task.splits["test"]} | ({"shifted": shifted(task)} if case.task in TASKS else {})
    for name, test in tests.items():
        answers = chat_answers(student, test, task.max_tokens)
        Path(f"{student}.{name}").write_text(json.dumps(answers, indent=0))
        scores = [task.score(answer, row["completion"]) for answer, row in zip(answers, test, strict=True)]
        result[name] = round(100 * statistics.mean(scores), 2)
    for made in (student, store):
        shutil.rmtree(made, ignore_errors=True)
    return result


@contextmanager
def keeping_old_answers(rows: list[Row], answers: list[str]) -> Iterator[None]:
    """Has a varied prompt keep the teacher's answer to its original, which the teacher then only scores."""
    by_question = {as_chat(row)["question"]: answer for row, answer in zip(rows, answers, strict=True)}
    usual = Variation._varied

    def varied(variation: Variation, example: Example, generator: Any) -> Example:
        new = usual(variation, example, generator)
        return new if new is example else replace(new, completion=by_question[example.question])

    with patch.object(Variation, "_varied", varied):
        yield


def answered_variations(teacher: Path, sheet: Path, store: Path, seed: int) -> list[Row]:
    """The real prompts and gold's own variations of them, with the teacher's answers as text."""
    flags = f"--varied_prompts={RIVALS_VARIATIONS}", "--batch_size=64", "--max_completion_length=96"
    with fast_products():
        run_gold("generate", teacher, sheet, store, *flags, f"--seed={seed}")
    chats = [row["messages"] for split in load_dataset(str(store)).values() for row in split]
    return [{"question": asked["content"], "answer": answered["content"]} for asked, answered in chats]


def best_runs() -> dict[tuple[str, int, str], list[dict[str, Any]]]:
    """By case, prompts and method, each seed's run. Of a sweep, it is the one with the best test score."""
    tried = defaultdict(list)
    for result in finished():
        tried[result["case"], result["prompts"], result["method"], result["seed"]].append(result)
    best = defaultdict(list)
    for key, results in sorted(tried.items()):
        best[key[:3]].append(max(results, key=lambda result: result["test"]) | {"tried": len(results)})
    return best


def table_row(case: str, prompts: int, method: str, results: list[dict[str, Any]]) -> list[str]:
    def each_seed(name: str) -> str:
        return ", ".join(f"{result[name]:.1f}" for result in results if name in result)

    first = results[0]
    setting = f"{first['steps_taken']} steps"
    if method in SWEPT:
        setting += f" at {first['rate']:g}, best of {first['tried']}"
    seconds = statistics.mean(result["seconds"] for result in results)
    return [
        case,
        str(prompts),
        METHODS[method],
        each_seed("test"),
        each_seed("shifted"),
        f"{seconds:,.0f}",
        setting,
    ]


def plot(path: Path) -> None:
    from matplotlib import pyplot

    best = best_runs()
    figure, panels = pyplot.subplots(
        len(STUDENTS), len(TASKS), figsize=(10, 5.5), sharex=True, layout="constrained"
    )
    for case, panel in zip(SCORED_CASES, panels.T.flat, strict=True):
        for colour, (method, label) in enumerate(METHODS.items()):
            sizes = [prompts for name, prompts, own in best if (name, own) == (case, method)]
            means = [statistics.mean(run["test"] for run in best[case, size, method]) for size in sizes]
            if sizes and method not in UNPLOTTED:
                panel.plot(sizes, means, "o-", color=f"C{colour}", label=label.replace("`", ""))
        panel.set(title=case.replace("-", ", "), xscale="log")
        measured = sorted({prompts for _, prompts, _ in best})
        # The labels of 320 and 384 would run together.
        panel.set_xticks(measured, ["" if size == 320 else str(size) for size in measured])
        panel.minorticks_off()
    figure.supxlabel("real prompts")
    figure.supylabel("test score in %")
    figure.legend(*panels[-1, -1].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--e2e", type=Path, required=True, help="holds e2e-train.jsonl and e2e-test.jsonl")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=SCORED_CASES)
    parser.add_argument("--prompts", nargs="+", type=int, default=[16, 32, 128, 384])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument(
        "--methods", nargs="*", choices=METHODS, default=["gold", *SWEPT], help="none: only print"
    )
    parser.add_argument(
        "--rates", nargs="+", type=float, help="for fine-tuning, in place of the student's three"
    )
    parser.add_argument("--steps", nargs="+", type=int, default=[96, 224], help="for fine-tuning")
    parser.add_argument("--folder", type=Path, default=Path("runs/defaults"), help="for teachers and answers")
    parser.add_argument("--plot", type=Path, help="a picture to write, with matplotlib")
    args = parser.parse_args()
    # The gradients of unlikely tokens underflow, which would slow the baseline down.
    torch.set_flush_denormal(True)
    for cell in itertools.product(args.cases, args.prompts, args.seeds, args.methods):
        sweep = itertools.product(args.rates or CASES[cell[0]].rates, args.steps)
        for run in [Run(*cell, *setting) for setting in sweep] if cell[-1] in SWEPT else [Run(*cell)]:
            if not any(run._asdict().items() <= result.items() for result in finished()):
                result = (
                    run._asdict() | train_and_score(run, args.e2e, args.folder) | {"hardware": hardware()}
                )
                with RESULTS.open("a") as file:
                    print(json.dumps(result), file=file)
    header = ["case", "prompts", "method", "test", "shifted", "CPU seconds", "setting"]
    print_table(
        "Scores in %, for each seed", header, [table_row(*key, runs) for key, runs in best_runs().items()]
    )
    if args.plot:
        plot(args.plot)


if __name__ == "__main__":
    main()
