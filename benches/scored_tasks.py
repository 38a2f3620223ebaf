"""Compares methods on tasks that are scored. Finished runs are kept, so it can be run in parts."""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import torch
from common import hardware, print_table
from scored.recipes import METHODS, RATES, VARIANTS
from scored.runs import Lesson
from scored.tasks import TASKS, load_task
from scored.teachers import tuned_teacher
from sweep import SEEDS, Scores

RECIPES = METHODS | VARIANTS


def run(lesson: Lesson, args: argparse.Namespace, name: str, rate: float, seed: int) -> Scores | None:
    """None for a run that is neither finished nor asked for."""
    if name in args.methods and seed in args.seeds:
        return lesson.run(name, RECIPES[name], rate, seed)
    path = lesson.path(name, rate, seed)
    return json.loads(path.read_text()) if path.exists() else None


def cell(lesson: Lesson, args: argparse.Namespace, name: str) -> tuple[str, list[float]]:
    """A table's cell and its test scores, at the rate that is best on the first seed's validation score."""
    result = partial(run, lesson, args)
    swept = {
        rate: result(name if name in METHODS else "prefix", rate, SEEDS[0]) for rate in RATES[lesson.student]
    }
    if not all(swept.values()):
        return "", []
    rate = max(swept, key=lambda rate: swept[rate]["validation"])
    scores = [scores["test"] for seed in SEEDS if (scores := result(name, rate, seed))]
    if not scores:
        return "", []
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.1f}{spread} ({rate:g})", scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--e2e", type=Path, required=True, help="holds e2e-train.jsonl and e2e-test.jsonl")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--students", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument(
        "--methods", nargs="*", choices=RECIPES, default=list(RECIPES), help="none: only print"
    )
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    parser.add_argument("--folder", type=Path, default=Path("runs/scored"), help="where results are kept")
    args = parser.parse_args()
    # The gradients of unlikely tokens underflow, which would slow the baselines down.
    torch.set_flush_denormal(True)
    print(hardware())
    tasks = {name: load_task(name, args.e2e) for name in args.tasks}
    lessons = [
        Lesson(args.folder / name, tasks[name], student) for name in tasks for student in args.students
    ]
    teachers = [100 * tuned_teacher(lesson.folder, lesson.task, "smollm2").score for lesson in lessons]
    table = [["teacher", *(f"{score:.1f}" for score in [*teachers, statistics.mean(teachers)])]]
    for name, recipe in RECIPES.items():
        cells, scores = zip(*(cell(lesson, args, name) for lesson in lessons), strict=True)
        mean = f"{statistics.mean(map(statistics.mean, scores)):.1f}" if all(scores) else ""
        table.append([recipe.label, *cells, mean])
    columns = [f"{lesson.folder.name}, {lesson.student}" for lesson in lessons]
    print_table("Test score in % (rate)", ["method", *columns, "mean"], table)


if __name__ == "__main__":
    main()
